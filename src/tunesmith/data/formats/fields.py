"""Reading a record's fields as text, flags or structure, however they were typed and stored."""

import math
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tunesmith.data.formats.content import BrokenRowError, SkippedRowError
from tunesmith.data.formats.reprs import parse_repr
from tunesmith.data.readers import json_files
from tunesmith.data.readers.records import Unreadable

Fields = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
_OPENS_STRUCTURE = re.compile(r"""\s*(\[\s*([\[({'"\]]|array\(|list\()|\{\s*['"]|array\(\[)""")
_FLAGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


@lru_cache(maxsize=4096)
def key_of(name: object) -> str:
    """A field's name in lower case, trimmed, with underscores for spaces and hyphens."""
    plain = unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "")
    return re.sub(r"[\s-]+", "_", plain.strip().lower())


def fields_of(value: object, where: str = "it") -> Fields:
    """An object's values by `key_of` their names."""
    if isinstance(value, Unreadable):
        raise (BrokenRowError if value.is_broken else SkippedRowError)(value.reason)
    if not isinstance(value, Mapping):
        raise BrokenRowError(f"{where} is {kind_of(value)}, not an object with named fields")
    fields = {key_of(name): item for name, item in value.items()}
    if len(fields) < len(value):
        for name, item in value.items():
            if not is_blank(item) and (other := fields[key := key_of(name)]) != item:
                twice = Unreadable(f"two fields are named `{key}`")
                fields[key] = item if is_blank(other) else twice
    return fields


def first_of(fields: Fields, *keys: str) -> Any:
    """The first value under these keys that is not blank, or None."""
    return next((fields[key] for key in keys if not is_blank(fields.get(key))), None)


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def text_of(value: object, where: str) -> str:
    """A string or a number as text. Any other value breaks the row."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise BrokenRowError(f"`{where}` holds half of a UTF-16 surrogate pair")
        return str.__str__(value)
    if is_blank(value):
        return ""
    if isinstance(value, Unreadable):
        raise BrokenRowError(value.reason)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise BrokenRowError(f"`{where}` is {kind_of(value)}, not text")


def structure_of(value: object, where: str) -> Any:
    """The list or object that a field must hold, parsed if it was stored as a string."""
    if isinstance(value, str):
        text, value = value, json_files.parse(value)
        if isinstance(value, str):  # encoded twice
            value = json_files.parse(value)
        if isinstance(value, Unreadable):
            problem = Unreadable(f"`{where}` is {value.reason}")
            value = problem if (parsed := parse_repr(text)) is None else parsed
    if isinstance(value, Unreadable):
        raise BrokenRowError(value.reason.replace(" is it ", " "))
    return value


def unpacked(value: object) -> Any:
    """The list or object that a string spells as JSON or as a Python repr, or else the value."""
    if not (isinstance(value, str) and _OPENS_STRUCTURE.match(value)):
        return value
    parsed = json_files.parse(value)
    parsed = parse_repr(value) if isinstance(parsed, Unreadable) else parsed
    return value if parsed is None else parsed


def flag_of(value: object) -> bool | None:
    """True or false, as JSON or a spreadsheet spells it. Any other value gives None."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def at_path(fields: Fields, path: str) -> Any:
    """The value at a dotted path such as `answers.text.0`. Raises LookupError if there is none."""
    value: Any = fields
    for step in path.split("."):
        value = unpacked(value)
        if isinstance(value, Mapping):
            value = fields_of(value)[step]
        elif isinstance(value, list) and step.isdecimal() and len(step) < 10:
            value = value[int(step)]
        else:
            raise LookupError(path)
    return value


def kind_of(value: object) -> str:
    """A value's type, in the words of an error message."""
    names = {dict: "an object", list: "a list", bool: "true or false", type(None): "null"}
    return names.get(type(value), "a plain value")
