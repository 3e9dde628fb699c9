"""The text that a spreadsheet shows for a value in a number format. xlfmt does the formatting."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

import xlfmt  # type: ignore[import-untyped]
from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format

_MAX_CODE = 255  # characters, as in Excel
_ISO_DATE, _ISO_TIME = "yyyy-mm-dd", "hh:mm:ss"
# The file holds only an id for these, and each computer shows them in its own region's way.
_REGIONAL_IDS = {
    **dict.fromkeys([14, *range(27, 32), 36, *range(50, 55), 57, 58], _ISO_DATE),
    **dict.fromkeys([*range(32, 36), 55, 56], _ISO_TIME),
    22: f"{_ISO_DATE} {_ISO_TIME}",
}
_REGIONAL_CODES = {
    re.compile(r"\[\$-(F800|x-sysdate)\]", re.IGNORECASE): _ISO_DATE,
    re.compile(r"\[\$-(F400|x-systime)\]", re.IGNORECASE): _ISO_TIME,
}
# openpyxl's table has no semicolons in the first, and no colon in the second.
_BUILT_IN = BUILTIN_FORMATS | {
    44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)',
    47: "mm:ss.0",
}
_LITERAL = re.compile(r'"[^"]*"|[\\_*].')
_CONDITION = re.compile(r"\[(?!<0\]|<=?-)[<>=]")  # that is not for negative numbers alone
# xlfmt drops the dots of dd.mm.yyyy unless they are escaped. One before 0 starts a fraction.
_LITERAL_OR_DOT = re.compile(rf"{_LITERAL.pattern}|\[[^\]]*\]|(\.)(?!0)")
_LOCALE = re.compile(r"\[\$[^-\]]*-([^\]]+)\]")
_ENGLISH = re.compile(r"0*[0-9a-f]{0,2}09|en\b.*", re.IGNORECASE)
_WORDS = re.compile(r"mmm|ddd|am/pm", re.IGNORECASE)
# Other numerals, calendars and eras, and East Asian names of days.
_NOT_WESTERN = re.compile(
    r"\[(DBNum|NatNum|~)|\[\$-0*[1-9a-f][0-9a-f]?[0-9a-f]{6}\]|aaa|\b(g+e+|e+|bb+)\b(?![+-])|上午",
    re.IGNORECASE,
)


class Shown(NamedTuple):
    """A cell's text, and a warning if the sheet may show something else."""

    text: str
    warning: str = ""


def shown_number(value: int | float, style: str | int, is_1904: bool) -> Shown:
    """Formats a number or a date's serial number. `style` is a format code or a built-in id."""
    code, warning = _resolve(style)
    plain = _general(value)
    if code.lower() in ("general", "@", ""):  # Excel would round it to the column's width
        return Shown(plain, warning)
    try:
        number = float(plain) if isinstance(value, float) else value
        text = str(xlfmt.format_value(number, code, date1904=is_1904))
    except (ArithmeticError, LookupError, ValueError):
        text = "#"
    if set(text) == {"#"}:  # as Excel shows a date that is out of range
        return Shown(plain, _cannot_apply(code))
    if value < 0 and _CONDITION.search(code) and not {"-", "("} & set(text):
        return Shown(plain, _cannot_apply(code))  # xlfmt drops the sign
    return Shown(text, warning)


def shown_text(text: str, style: str | int) -> str:
    """Formats text, which only a format with a section for text changes."""
    code, _ = _resolve(style)
    if code == "@" or not text or ("@" not in code and code.count(";") < 3):
        return text
    # Accounting formats pad text to line it up with numbers; that is layout, and not content.
    return text if re.search(r"(^|;)(_.)*@(_.)*$", code) else str(xlfmt.format_value(text, code))


def _general(value: int | float) -> str:
    """A number to the 15 digits that a spreadsheet keeps, as the General format spells it."""
    if isinstance(value, int):
        return str(value)
    digits = f"{value:.15G}"
    return f"{Decimal(digits):f}" if 1e-9 <= abs(value) < 1 else digits


@lru_cache(maxsize=1024)
def _resolve(style: str | int) -> tuple[str, str]:
    """The format code to apply for a style, and a warning if it is not quite the sheet's."""
    if isinstance(style, int):
        iso, code = _REGIONAL_IDS.get(style), _BUILT_IN.get(style)
    else:
        iso = next((iso for mark, iso in _REGIONAL_CODES.items() if mark.match(style)), None)
        code = style
    if iso:
        return iso, (
            f"shown in each computer's regional format, and read as {iso}. To choose, give such "
            "cells a custom number format"
        )
    if code is None or len(code) > _MAX_CODE:
        return "General", _cannot_apply(str(style)[:_MAX_CODE])
    bare = _LITERAL.sub(" ", code)
    if is_date_format(code):
        code = _LITERAL_OR_DOT.sub(lambda found: r"\." if found[1] else found[0], code)
    is_foreign = any(not _ENGLISH.fullmatch(locale) for locale in _LOCALE.findall(bare))
    if _NOT_WESTERN.search(bare) or (is_foreign and _WORDS.search(bare)):
        return code, (
            f"the number format {style} is applied with English names, digits and dates. To keep "
            "what the sheet shows, save it as CSV"
        )
    return code, ""


def _cannot_apply(code: str) -> str:
    return (
        f"the number format {code} cannot be applied, so the plain number is read. To keep what "
        "the sheet shows, save it as CSV"
    )
