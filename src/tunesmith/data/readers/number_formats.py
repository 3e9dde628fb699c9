"""A spreadsheet's common number formats (ECMA-376, 18.8.31), which openpyxl does not apply.

Digits, percentages, currencies, dates and times are applied, in English. Any other format raises
ValueError, so that the caller can warn.
"""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal
from functools import lru_cache

Moment = datetime.datetime | datetime.time | datetime.timedelta
Section = list[tuple[str, str]]  # each piece's code in lower case (empty for a literal), and text

_PIECE = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^-\]]*)[^\]]*\]|(?P<pad>_.)|\*.'
    r"|\[(?:black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]"
    r"|(?P<code>general|am/pm|\[h+\]|y+|m+|d+|h+|s+|[#0][#0,.]*(?:e\+00)?|\.[#0]+|\?+|[%@;\[beg])"
    r"|(?P<plain>.)",
    re.IGNORECASE | re.DOTALL,
)
_DIGITS = re.compile(r"(?P<whole>[#0]*(,[#0]+)*)(?P<point>\.(?P<fixed>0*)#*)?")
_STRFTIME = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}


def general(value: float) -> str:
    """Return a number to the 15 digits that a spreadsheet keeps, as General spells it."""
    if isinstance(value, int):
        return str(value)
    digits = f"{value:.15G}"
    return f"{Decimal(digits):f}" if 1e-9 <= abs(value) < 1 else digits


def format_text(text: str, code: str) -> str:
    """Return a text with whatever the format puts around it, apart from padding."""
    template = "".join("\0" if kind == "@" else part for kind, part in _sections(code)[-1])
    return template.strip().replace("\0", text) if "\0" in template else text


def format_number(value: float, code: str) -> str:
    """Return the text for a number, padded as in the sheet's CSV export."""
    sections = _sections(code)  # for positive numbers, negative numbers, zero and text
    if any(kind == "[" for section in sections for kind, _ in section):
        raise ValueError("a condition, or other numerals")
    index = 1 if value < 0 else 2 if value == 0 else 0
    if index >= len(sections) or ("@", "@") in sections[index]:
        index = 0
    section = sections[index]
    number = abs(Decimal(general(value))).scaleb(2 * section.count(("%", "%")))
    kinds = [kind for kind, _ in section if kind not in ("", "%")]
    if len(kinds) > 1:
        raise ValueError("a fraction, or digits in several places")
    digits = general(abs(value))
    if kinds and kinds[0] not in ("general", "@"):
        digits = _digits(number, kinds[0])
    is_signed = value < 0 and index == 0 and bool(digits.strip("0.,"))
    return "-" * is_signed + "".join(digits if kind in kinds else text for kind, text in section)


def format_moment(value: Moment, code: str) -> str:
    """Return the text for a date, a time or a duration, to the nearest second."""
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value)
    elif isinstance(value, datetime.timedelta):
        value = datetime.datetime.min + value
    moment = value + datetime.timedelta(milliseconds=500)
    section = _sections(code)[0]
    kinds = [kind for kind, _ in section if kind]
    hour = (moment.hour % 12 or 12) if "am/pm" in kinds else moment.hour
    numbers = {"m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    texts = []
    for index, kind in enumerate(kinds):
        follows_hours = index > 0 and "h" in kinds[index - 1]
        precedes_seconds = kinds[index + 1 : index + 2] in (["s"], ["ss"])
        if kind in ("m", "mm") and (follows_hours or precedes_seconds):
            texts.append(f"{moment.minute:0{len(kind)}}")
        elif kind in ("[h]", "[hh]"):
            hours = (moment - datetime.datetime.min) // datetime.timedelta(hours=1)
            texts.append(f"{hours:0{len(kind) - 2}}")
        elif kind == "am/pm":
            texts.append("AM" if moment.hour < 12 else "PM")
        elif kind[0] in "ymd" and moment.year < 1900:
            raise ValueError("no date")
        elif kind in _STRFTIME:
            texts.append(moment.strftime(_STRFTIME[kind]))
        elif kind[0] in numbers and len(kind) <= 2:
            texts.append(f"{numbers[kind[0]]:0{len(kind)}}")
        else:
            raise ValueError(f"an unusual code, {kind}")
    return "".join(texts.pop(0) if kind else text for kind, text in section)


@lru_cache(maxsize=1024)
def _sections(code: str) -> list[Section]:
    sections: list[Section] = [[]]
    for found in _PIECE.finditer(code):
        if found["code"] == ";":
            sections.append([])
        elif found["code"]:
            sections[-1].append((found["code"].lower(), found["code"]))
        elif found.lastgroup:  # colours and fills leave no text
            sections[-1].append(("", " " if found["pad"] else found[found.lastgroup]))
    return sections


def _digits(number: Decimal, code: str) -> str:
    """Return a number in one run of placeholders, such as `#,##0.00`."""
    if code == "0.00e+00":
        return f"{float(number):.2E}"
    if code.startswith("?") and not number:  # as accounting formats pad their dash
        return " " * len(code)
    if not (shape := _DIGITS.fullmatch(code)):
        raise ValueError(f"an unusual code, {code}")
    places = len(shape["point"] or ".") - 1
    rounded = number.scaleb(places).to_integral_value(ROUND_HALF_UP).scaleb(-places)
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(shape["whole"].count("0"))
    if "," in shape["whole"]:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    if not shape["point"]:
        return whole
    return f"{whole}.{decimals.rstrip('0').ljust(len(shape['fixed']), '0')}"
