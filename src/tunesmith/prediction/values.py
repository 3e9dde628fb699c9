"""A value as its own file held it, in the form that another type of file can hold."""

import base64
import datetime
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from tunesmith.data.readers.json_files import JsonNumber
from tunesmith.data.readers.records import Spelled, Unreadable
from tunesmith.data.readers.tables import Cell
from tunesmith.vision.decoding import as_data_url

_PADDED = re.compile(r"0\d[\d -]*")  # as a format shows a postcode or a phone number


def is_arrow(value: object) -> bool:
    """Whether a value is an Arrow array, which holds one cell of a Parquet or Arrow file."""
    return hasattr(value, "to_pylist")


def typed(value: object) -> Any:
    """The Python value that a cell stands for, unless that would lose how it was written.

    YAML takes `01234` for 668 and `NO` for False, so such values stay text.
    """
    if isinstance(value, Cell):
        is_padded = isinstance(value.value, int) and _PADDED.fullmatch(value)
        return str(value) if is_padded else value.value
    if isinstance(value, Spelled):
        is_plain = isinstance(value, JsonNumber) or json.dumps(value.value) == value
        return value.value if is_plain else str(value)
    if is_arrow(value):
        from tunesmith.data.readers.columnar import values_of

        (value,) = values_of(value, keeps_nulls=True)
        if isinstance(value, float) and math.isnan(value):  # a missing number, which JSON lacks
            return None
    return None if isinstance(value, Unreadable) else value


def as_json(value: object) -> str:
    """A value as JSON, in which a number that came from JSON keeps all of its digits."""
    if isinstance(value, JsonNumber):
        return str(value)
    value = typed(value)
    if isinstance(value, Mapping):
        fields = (f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items())
        return f"{{{', '.join(fields)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    return json.dumps(value, ensure_ascii=False, default=as_text)


def as_text(value: object) -> str:
    """A value as it was spelled. Lists and objects are JSON, dates ISO 8601, and bytes base64."""
    if isinstance(value, str) and not isinstance(value, Cell):
        return str(value)
    plain = typed(value)
    if plain is None:
        return ""
    if isinstance(plain, bytes):
        return as_data_url(plain) or base64.b64encode(plain).decode()
    if isinstance(plain, datetime.date):
        return plain.isoformat()
    return as_json(plain) if isinstance(plain, Mapping | list | bool) else str(plain)
