"""Reading a record's fields as text, flags or structure, however they were typed and stored."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tunesmith.data.formats.content import BrokenRowError, SkippedRowError
from tunesmith.data.readers import json_files
from tunesmith.data.readers.records import LimitError, Unreadable, as_json

Fields = dict[str, Any]  # a record's values, under the `key_of` their names

_SURROGATE = re.compile("[\ud800-\udfff]")
_OPENS_STRUCTURE = re.compile(r"""\s*(\[\s*([\[({'"\]]|array\(|list\()|\{\s*['"]|array\(\[)""")
_FLAGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
_LONGEST_REPR = 2**20
_REPR_TOKEN = re.compile(
    r"""(?P<numpy>,\s*dtype=(?:\w+|'[^']*')\s*(?=\))|(?:array|list|np\.\w+)(?=\())"""
    r"""|(?P<value>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+)"""
    r"""|\S""",
    re.DOTALL,
)


@lru_cache(maxsize=4096)
def key_of(name: object) -> str:
    """A field's name in lower case, trimmed, with underscores for spaces and hyphens."""
    plain = unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "")
    return re.sub(r"[\s-]+", "_", plain.strip().lower())


def fields_of(value: object, where: str = "it") -> Fields:
    """An object's fields. Two different values under one key make that field unreadable."""
    if isinstance(value, Unreadable):
        raise (BrokenRowError if value.is_broken else SkippedRowError)(value.reason)
    if not isinstance(value, Mapping):
        raise BrokenRowError(f"{where} is {kind_of(value)}, not an object with named fields")
    fields = {key_of(name): item for name, item in value.items()}
    if len(fields) < len(value):
        for name, item in value.items():
            key = key_of(name)
            if is_blank(fields[key]) and not is_blank(item):
                fields[key] = item
            elif fields[key] != item and not is_blank(item):
                fields[key] = Unreadable(f"two fields are named `{key}`")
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


def list_of(value: object, where: str) -> list[Any]:
    """The list that a field must hold, parsed if it was stored as a string."""
    items = structure_of(value, where)
    if not isinstance(items, list):
        raise BrokenRowError(f"`{where}` is {kind_of(items)}, not a list")
    return items


def as_list(value: object) -> list[Any]:
    """A list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def unpacked(value: object) -> Any:
    """The list or object that a string spells as JSON or as a Python repr, or else the value."""
    if not (isinstance(value, str) and _OPENS_STRUCTURE.match(value)):
        return value
    parsed = json_files.parse(value)
    parsed = parse_repr(value) if isinstance(parsed, Unreadable) else parsed
    return value if parsed is None else parsed


def parse_repr(text: str) -> object:
    """The list or dict in a Python or numpy repr, as pandas writes, or None. No code is run."""
    if len(text) > _LONGEST_REPR:
        return None
    tokens, after_value = [], False
    for match in _REPR_TOKEN.finditer(text):
        token, is_value = match[0], match.lastgroup == "value"
        if token in ("'", '"', "..."):  # a string never closes, or numpy left items out
            return None
        if match.lastgroup == "numpy":
            continue
        if after_value and (is_value or token in "[{("):
            tokens.append(",")  # which numpy omits
        tokens.append("None" if token == "nan" else token)
        after_value = is_value or token in "]})"
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes in strings
            value = ast.literal_eval("".join(tokens))
        return as_json(value) if isinstance(value, list | dict) else None
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, LimitError):
        return None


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


def json_text(value: object) -> str:
    return json.dumps(as_json(value), ensure_ascii=False)


def kind_of(value: object) -> str:
    """A value's type, in the words of an error message."""
    names = {dict: "an object", list: "a list", bool: "true or false", type(None): "null"}
    return names.get(type(value), "a plain value")
