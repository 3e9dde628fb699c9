"""Applies a spreadsheet's number format code (ECMA-376, 18.8.31) to a value, in English.

openpyxl hands over these codes but does not apply them. One that cannot be applied for certain
raises ValueError, so that the caller can warn.
"""

import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

_TOKEN = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^-\]]*)[^\]]*\]|(?P<pad>_.)|\*.'
    r"|\[(?P<test>[<>]=?|<>|=)(?P<bound>[^\]]+)\]"
    r"|(?P<code>general|am/pm|a/p|e[-+]|\[(?:h+|m+|s+)\]|y+|m+|d+|h+|s+|[0#?.,%/@;])"
    r"|(?P<unknown>aaa|[beg]|\[(?:dbnum|natnum|~))|\[[^\]]*\]|(?P<plain>.)",
    re.IGNORECASE | re.DOTALL,
)
_TESTS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_NO_DIGIT = {"0": "0", "?": " ", "#": ""}  # what a placeholder shows in place of an idle zero
_DATE_CODES = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_FRACTION = re.compile(r"(?:([0#?,]+)( +))?([0#?]+)/([0#?]+|[1-9]\d*)")


class _Token(NamedTuple):
    code: str  # in lower case, and empty for literal text
    text: str


class _Section(NamedTuple):
    tokens: list[_Token]
    condition: list[tuple[str, float]]  # one at most, such as (">=", 100)


def format_number(value: int | float, code: str, is_1904: bool = False) -> str:
    """The text for a number or a date's serial number, padded as in the sheet's CSV export."""
    tokens, is_signed = _section_for(value, code)
    codes = {token.code for token in tokens}
    number = abs(Decimal(general(value)))
    if any(code.strip("[")[:1] in tuple("ymdhs") for code in codes):
        if is_signed:
            raise ValueError("a negative date")
        return _date(number, tokens, is_1904)
    if codes & {"general", "@"}:
        text = "".join(
            general(abs(value)) if t.code in ("general", "@") else t.text for t in tokens
        )
    elif "/" in codes and codes & _NO_DIGIT.keys():
        text, number = _fraction(number, tokens)
    elif codes & {"e+", "e-"}:
        text = _scientific(number, tokens)
    else:
        text, number = _decimal(number, tokens)
    return "-" * (is_signed and number != 0) + text


def format_text(text: str, code: str) -> str:
    """The text as the code's section for text shows it, without the padding that it adds."""
    tokens = _sections(code)[-1].tokens
    if not any(token.code == "@" for token in tokens):
        return text
    return "".join("\0" if t.code == "@" else t.text for t in tokens).strip().replace("\0", text)


def general(value: int | float) -> str:
    """A number to the 15 digits that a spreadsheet keeps, as the General format spells it."""
    if isinstance(value, int):
        return str(value)
    digits = f"{value:.15G}"
    return f"{Decimal(digits):f}" if 1e-9 <= abs(value) < 1 else digits


@lru_cache(maxsize=1024)
def _sections(code: str) -> list[_Section]:
    sections = [_Section([], [])]
    for found in _TOKEN.finditer(code):
        tokens, condition = sections[-1]
        if found["unknown"]:
            raise ValueError("another calendar, or other numerals")
        if found["test"]:
            condition.append((found["test"], float(found["bound"])))
        elif found["code"] == ";":
            sections.append(_Section([], []))
        elif found["code"]:
            tokens.append(_Token(found["code"].lower(), found["code"]))
        elif found.lastgroup:  # colours and fills leave no text
            tokens.append(_Token("", " " if found["pad"] else found[found.lastgroup]))
    return sections


def _section_for(value: float, code: str) -> tuple[list[_Token], bool]:
    """The tokens of the section that takes a value, and whether a minus sign goes before them."""
    sections = _sections(code)[:3]
    if any(token.code == "@" for token in sections[-1].tokens):
        sections = sections[:-1] or [_Section([_Token("general", "")], [])]
    if not any(section.condition for section in sections):  # positive; negative; zero
        index = 1 if value < 0 else 2 if value == 0 else 0
        index = index if index < len(sections) else 0
        return sections[index].tokens, value < 0 and index == 0
    for index, (tokens, condition) in enumerate(sections):
        if not condition and index == 1 and len(sections) == 3:
            condition = [("<", 0)]
        if all(_TESTS[test](value, bound) for test, bound in condition):
            if value < 0 and not any(t in ("<", "<=") and b <= 0 for t, b in condition):
                break  # spreadsheets differ on whether the sign is shown
            return tokens, False
    raise ValueError("no section is sure to take the number")


def _decimal(number: Decimal, tokens: list[_Token]) -> tuple[str, Decimal]:
    """The text for a format of digit placeholders, and the number as it was scaled and rounded."""
    shape = "".join(token.code[:1] or " " for token in tokens)
    thousands = sum(map(len, re.findall(r"(?<=[0#?.]),+(?![,0#?])", shape)))
    is_grouped = bool(re.search(r"[0#?],+[0#?]", shape.partition(".")[0]))
    commas = {i for found in re.finditer(r"(?<=[0#?.]),+", shape) for i in range(*found.span())}
    texts = ["" if i in commas else token.text for i, token in enumerate(tokens)]
    point = len(shape.partition(".")[0])
    left = [i for i in range(point) if shape[i] in _NO_DIGIT]
    right = [i for i in range(point, len(shape)) if shape[i] in _NO_DIGIT]
    if not left and not right:
        return "".join(texts), number
    number = number.scaleb(2 * shape.count("%") - 3 * thousands + len(right))
    number = number.to_integral_value(ROUND_HALF_UP).scaleb(-len(right))
    whole, _, decimals = f"{number:f}".partition(".")
    digits = list(whole.lstrip("0"))
    if not left:
        texts[point] = "".join(digits) + "."
    places = 0
    for i in reversed(left):  # the first placeholder takes all the digits that remain
        texts[i] = ""
        for _ in range(max(len(digits), 1) if i == left[0] else 1):
            digit = digits.pop() if digits else _NO_DIGIT[shape[i]]
            starts_group = is_grouped and digit.isdigit() and places > 0 and places % 3 == 0
            texts[i] = digit + "," * starts_group + texts[i]
            places += digit.isdigit()
    decimals = decimals.rstrip("0")
    for place, i in enumerate(right):
        texts[i] = decimals[place : place + 1] or _NO_DIGIT[shape[i]]
    return "".join(texts), number


def _scientific(number: Decimal, tokens: list[_Token]) -> str:
    """The text for a format such as `0.00E+00`."""
    at = next(i for i, token in enumerate(tokens) if token.code in ("e+", "e-"))
    whole = "".join(token.code for token in tokens[:at]).partition(".")[0]
    step = sum(code in _NO_DIGIT for code in whole)  # ##0.0E+0 keeps to powers of a thousand
    if step != 1 and "#" not in whole:
        raise ValueError("spreadsheets differ on where the point goes")
    exponent = number.adjusted() // step * step if number else 0
    if _decimal(number.scaleb(-exponent), tokens[:at])[1] >= 10**step:  # 9.999 became 10.00
        exponent += step
    mantissa, _ = _decimal(number.scaleb(-exponent), tokens[:at])
    power, _ = _decimal(Decimal(abs(exponent)), tokens[at + 1 :])
    sign = "-" if exponent < 0 else tokens[at].code[1].strip("-")
    return mantissa + tokens[at].text[0] + sign + power


def _fraction(number: Decimal, tokens: list[_Token]) -> tuple[str, Decimal]:
    """The text for a format such as `# ?/?`, and the number as it was rounded."""
    code = "".join(token.text for token in tokens)
    found = _FRACTION.search(code)
    if not found or re.search("[0#?%]", code[: found.start()] + code[found.end() :]):
        raise ValueError("not a plain fraction")
    whole_code, gap, above, below = found.groups("")
    if below[0] in _NO_DIGIT:
        denominator = Fraction(number).limit_denominator(10 ** len(below) - 1).denominator
    else:
        denominator = int(below)
    numerator = int((number * denominator).to_integral_value(ROUND_HALF_UP))
    whole, rest = divmod(numerator, denominator) if whole_code else (0, numerator)
    part = f"{gap}{format_number(rest, above[:-1] + '0')}/{denominator:<{below.count('?')}}"
    if whole_code:
        units = format_number(whole, whole_code)
        part = units + part if rest else (units or "0") + " " * len(part)
    return code[: found.start()] + part + code[found.end() :], Decimal(numerator) / denominator


def _date(serial: Decimal, tokens: list[_Token], is_1904: bool) -> str:
    """The text for a date, a time or a duration. `m` beside hours or seconds means minutes."""
    codes = [token.code for token in tokens]
    decimals = codes.count("0")  # of a second
    ticks = int((serial * 86400).scaleb(decimals).to_integral_value(ROUND_HALF_UP))
    seconds, rest = divmod(ticks, 10**decimals)
    digits = iter(f"{rest:0{decimals}}")
    units = {
        i: code.strip("[")[:1] for i, code in enumerate(codes) if re.match(r"\[?[ymdhs]", code)
    }
    texts = []
    for i, (code, text) in enumerate(tokens):
        before = next((units[j] for j in reversed(units) if j < i), "")
        after = next((units[j] for j in units if j > i), "")
        if code.startswith("["):  # elapsed time
            text = f"{seconds // _SECONDS[code[1]]:0{len(code) - 2}}"
        elif code in ("h", "hh"):
            hour = seconds // 3600 % 24
            text = f"{(hour % 12 or 12) if {'am/pm', 'a/p'} & set(codes) else hour:0{len(code)}}"
        elif code in ("s", "ss") or (code in ("m", "mm") and (before == "h" or after == "s")):
            text = f"{seconds // _SECONDS[code[0]] % 60:0{len(code)}}"
        elif code in ("am/pm", "a/p"):
            text = (text if code == "a/p" else "AM/PM").split("/")[seconds // 43200 % 2]
        elif code == "0":
            text = next(digits)
        elif i in units:
            text = _calendar(seconds // 86400, code, is_1904)
        texts.append(text)
    return "".join(texts)


def _calendar(days: int, code: str, is_1904: bool) -> str:
    """The year, the month or the day of a date's serial number."""
    if days <= 60 and not is_1904:
        raise ValueError("spreadsheets differ on dates before March 1900")
    epoch = datetime.date(1904, 1, 1) if is_1904 else datetime.date(1899, 12, 30)
    date = epoch + datetime.timedelta(days)
    if code in ("m", "mm", "d", "dd"):
        return f"{date.month if code[0] == 'm' else date.day:0{len(code)}}"
    if code not in _DATE_CODES:
        raise ValueError(f"an unusual code, {code}")
    return date.strftime(_DATE_CODES[code])
