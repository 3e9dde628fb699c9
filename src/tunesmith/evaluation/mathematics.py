"""The result that a text ends on, and whether two results have the same value.

Numbers and fractions are compared here. Formulas go to math-verify, in a process of its own: its
timeouts are signals, which need a main thread and cannot stop sympy on a power like 9^{9^{9^9}}.
"""

import logging
import re
import threading
import unicodedata
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from tunesmith.data.replies import with_digits

_SECONDS = 5  # for one comparison of formulas, after which they count as different
_IDLE_SECONDS = 120  # after which the process ends, until it is needed again
_ONE_AT_A_TIME = threading.Lock()

_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        ("[\u2212\u2013\uff0d]", "-"),
        (r"\\(?:text|mathrm|mathbf|textbf)\{([^{}]*)\}", r" \1 "),
        (r"\\?[$€£¥%°]|\^\{?\\circ\}?|\\(?:left|right)\b|(?<!\\)\\[!,]|[\u2009\u202f]", ""),
        (r"(?<!\\)\\[()\[\]]", " "),
        (r"(?<=[(\[{]) +|(?<! ) ++(?=[)\]}])", ""),
        (r"\{,\}", ","),
        (r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)", lambda m: m[0].replace(",", "")),
        (r"(?<=\d) *(?:\\times|\\cdot|[*x\u00d7]) *10\^(?:\{(-?\d+)\}|(-?\d+))", r"e\1\2"),
        (r"[¼-¾⅐-⅞]", lambda m: " " + unicodedata.normalize("NFKC", m[0]).replace("\u2044", "/")),
        (r"(?<=\d)\\[dt]?frac(?=\{\d+\}\{\d+\})", r" \\frac"),
        (r"√(\d+)|(?:√|\bsqrt)\(([^()]*)\)", r"\\sqrt{\1\2}"),
        (r"π|(?<=[\d*/])pi\b|(?<![\w\\])pi(?=[*/^])", r"\\pi "),
    )
]
"""Ways to write the same thing, each with the one way that the patterns below know."""

_NUMBER = r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_TERM = rf"(?:{_NUMBER}|\\[a-zA-Z]+ ?|(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])|[(){{}}\[\]²³])++"
_JOIN = (
    r" *(?:\*\*|[-+*/^\u00d7÷·]) *|(?<=\d)[:.,](?=\d)| +(?=\\|\d+/\d)"
    r"|, *(?=(?:\\[a-zA-Z]+|[a-zA-Z]\b|[^a-zA-Z()\[\]\n]){1,99}+[)\]])"  # a comma within brackets
    r"|, *(?=[-\d., ]{1,99}\Z)"  # or in a list of numbers that ends the text
)
_EXPRESSION = re.compile(rf"(?:(?<![\w)])-)?{_TERM}(?:(?:{_JOIN})-?{_TERM})*")
_ONLY_LATEX = re.compile(
    r"(?:\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|[a-zA-Z](?![a-zA-Z])|[\d!-<>?\[-`{-~ ])++"
)
_SIMPLE_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.]+)\}\{(-?[\d.]+)\}")
_PLAIN = re.compile(rf"([-+]?)(?:(\d+) +(?=\d+/))?(-?{_NUMBER})(?: */ *(-?{_NUMBER}))?")
_ARITHMETIC = re.compile(r"[-+*/\u00d7÷·:.,()\[\]\d ]+")


def final_result(text: str) -> str | None:
    """What a text has in its last `\\boxed{}`, or else its last number, fraction or formula.

    A number that is spelled out counts only if there are no digits.
    """
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    if "\\boxed{" in text:
        return _within_braces(text.rpartition("\\boxed{")[2]).strip() or None
    if "\\" in text and _ONLY_LATEX.fullmatch(text.strip()):
        return text.strip().removesuffix(".")
    for spelling in (text, with_digits(text)):
        for found in reversed(_EXPRESSION.findall(spelling)):
            if re.search(r"[\d\\]", found):
                return _without_spare_brackets(found.strip())
    return None


def are_equal(wanted: str, given: str) -> bool:
    """Whether two results have exactly the same value."""
    if "".join(wanted.split()) == "".join(given.split()) and _value(wanted) == _value(given):
        return True
    if None not in (values := (_value(wanted), _value(given))):
        return values[0] == values[1]
    # "3 + 4" is the question and not its result, and a date or a time is no sum to work out.
    if _ARITHMETIC.fullmatch(wanted) and _ARITHMETIC.fullmatch(given):
        return False
    return _are_equal_formulas(wanted, given)


def _within_braces(text: str) -> str:
    """The text up to the brace that closes one which is already open."""
    depth = 1
    for at, mark in enumerate(text):
        depth += (mark == "{") - (mark == "}")
        if not depth:
            return text[:at]
    return ""


def _without_spare_brackets(found: str) -> str:
    """An expression without the brackets of the sentence around it."""
    opened, closed = (sum(map(found.count, marks)) for marks in ("([{", ")]}"))
    if opened > closed and found[0] in "([{":
        found = found[1:]
    elif opened < closed and found[-1] in ")]}":
        found = found[:-1]
    return inner if _value(inner := found.strip("()[]{}")) is not None else found


def _value(result: str) -> Fraction | None:
    """The value of a number, a fraction or a mixed number. None for anything else."""
    if found := _PLAIN.fullmatch(_SIMPLE_FRACTION.sub(r"\1/\2", result)):
        sign, whole, above, below = found.groups()
        with suppress(ValueError, ZeroDivisionError):
            size = int(whole or 0) + Fraction(above) / Fraction(below or 1)
            return -size if sign == "-" else size
    return None


@lru_cache(2**16)
def _are_equal_formulas(wanted: str, given: str) -> bool:
    with _ONE_AT_A_TIME:
        process = _process()
        process.submit(_verify, "x", "x").result()  # so that its imports are not timed
        try:
            return bool(process.submit(_verify, wanted, given).result(_SECONDS))
        except TimeoutError:
            process.shutdown(kill_workers=True)
            _process.cache_clear()
            return False


@cache
def _process() -> Any:
    import loky

    return loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS)


def _verify(wanted: str, given: str) -> bool:
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that it has no timeout
    latex = [math_verify.LatexExtractionConfig()]
    first, second = (
        math_verify.parse(f"${one}$", latex, parsing_timeout=None) for one in (wanted, given)
    )
    return bool(math_verify.verify(first, second, float_rounding=15, timeout_seconds=None))
