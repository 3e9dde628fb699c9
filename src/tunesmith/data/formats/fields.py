"""A record's fields, and their values as text, however they were typed and stored."""

import ast
import math
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tunesmith.data.formats.content import BrokenRowError, SkippedRowError
from tunesmith.data.readers import json_files, records
from tunesmith.data.readers.records import Unreadable

Fields = dict[str, Any]

_LONGEST_REPR = 2**20
_SURROGATE = re.compile("[\ud800-\udfff]")


@lru_cache(maxsize=4096)
def key_of(name: object) -> str:
    """Whatever its letter case, and the spaces in and around it."""
    plain = unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "")
    return re.sub(r"[\s-]+", "_", plain.strip().lower())


def fields_of(value: object, where: str = "it") -> Fields:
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
    return next((fields[key] for key in keys if not is_blank(fields.get(key))), None)


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def text_of(value: object, where: str) -> str:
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
    """A list or an object, which may have been stored as a string, as a spreadsheet must."""
    if isinstance(value, str):
        text, value = value, json_files.parse(value)
        if isinstance(value, str):  # encoded twice
            value = json_files.parse(value)
        if isinstance(value, Unreadable):
            value = _as_pandas_writes(text) or Unreadable(f"`{where}` is {value.reason}")
    if isinstance(value, Unreadable):
        raise BrokenRowError(value.reason.replace(" is it ", " "))
    return value


def kind_of(value: object) -> str:
    names = {dict: "an object", list: "a list", bool: "true or false", type(None): "null"}
    return names.get(type(value), "a plain value")


def _as_pandas_writes(text: str) -> object:
    if text.startswith("[{'") and len(text) < _LONGEST_REPR:
        try:
            return records.as_json(ast.literal_eval(text))
        except (
            SyntaxError,
            ValueError,
            TypeError,
            MemoryError,
            RecursionError,
            records.LimitError,
        ):
            pass
    return None
