"""The text that a cell shows in its style, with a warning where that cannot be known."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format

from tunesmith.data.readers.format_codes import format_number, format_text, general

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
_LOCALE = re.compile(r"\[\$[^-\]]*-([^\]]+)\]")
_ENGLISH = re.compile(r"0*[0-9a-f]{0,2}09|en\b.*", re.IGNORECASE)
_WORDS = re.compile(r"mmm|ddd|am/pm", re.IGNORECASE)
# A locale id of over four digits also chooses a calendar and numerals.
_NOT_WESTERN = re.compile(r"0*[1-9a-f][0-9a-f]{4,}", re.IGNORECASE)
_SAVE_AS_CSV = "To keep what the sheet shows, save it as CSV"


class Shown(NamedTuple):
    """A cell's text, and a warning if the sheet may show something else."""

    text: str
    warning: str = ""


def shown_number(value: int | float, style: str | int, is_1904: bool) -> Shown:
    """Formats a number or a date's serial number. `style` is a format code or a built-in id."""
    code, warning = _resolve(style)
    if code.lower() in ("general", ""):  # Excel would round it to the column's width
        return Shown(general(value), warning)
    with suppress(ArithmeticError, ValueError):
        return Shown(format_number(value, code, is_1904), warning)
    if is_date_format(code):
        with suppress(ArithmeticError, ValueError):
            iso = f"{_ISO_DATE} {_ISO_TIME}" if value % 1 else _ISO_DATE
            return Shown(format_number(value, iso, is_1904), _cannot_apply(code))
    return Shown(general(value), _cannot_apply(code))


def shown_text(text: str, style: str | int) -> str:
    """Formats text, which only a format with a section for text changes."""
    code, _ = _resolve(style)
    if text and "@" in code:
        with suppress(ValueError):
            return format_text(text, code)
    return text


def code_of(style: str | int) -> str:
    """The format code that stands for a style in a new workbook."""
    if isinstance(style, str):
        return style
    return _BUILT_IN.get(style) or _REGIONAL_IDS.get(style, "General")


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
    foreign = [locale for locale in _LOCALE.findall(bare) if not _ENGLISH.fullmatch(locale)]
    if any(_WORDS.search(bare) or _NOT_WESTERN.fullmatch(locale) for locale in foreign):
        applied = f"the number format {code} is applied with English names, digits and dates"
        return code, f"{applied}. {_SAVE_AS_CSV}"
    return code, ""


def _cannot_apply(code: str) -> str:
    return f"the number format {code} cannot be applied, so the plain value is read. {_SAVE_AS_CSV}"
