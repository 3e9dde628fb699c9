"""A user's JSON Schema: reading it, and finding the slips that JSON Schema itself would ignore."""

import difflib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from tunesmith.errors import gist

_LONGEST_TYPED = 2**14  # characters. A longer schema was generated, and would be slow to search.
_EXAMPLE = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'
# The keywords that hold schemas by name, and those that hold one schema or a list of them.
_NAMING = ("properties", "patternProperties", "$defs", "definitions")
_HOLDING = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_DECIDING = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_BOUNDED = ("Length", "Items", "Properties", "Contains", "imum")
_KEYWORDS = {*_NAMING, *_HOLDING, *_DECIDING, "required", "pattern", "format", "multipleOf"}
_KEYWORDS |= {"exclusiveMinimum", "exclusiveMaximum", "additionalItems", "propertyNames"}
_KEYWORDS |= {end + what for end in ("min", "max") for what in _BOUNDED}
_KEYWORDS |= {"uniqueItems", "unevaluatedProperties", "dependentRequired", "contains"}
_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")


def schema_text(given: Any) -> str:
    """The JSON of a schema that is a file, JSON, a dict or a pydantic model. Raises ValueError."""
    try:
        if isinstance(given, str | os.PathLike):
            is_json = str(given).lstrip().startswith("{")
            given = json.loads(str(given) if is_json else Path(given).expanduser().read_bytes())
        elif _holds_a_model(given):
            given = TypeAdapter(given).json_schema()
        check(given)
        return json.dumps(dict(given))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it must be JSON, and at line {error.lineno} is not ({error.msg})"
        ) from None
    except OSError as error:
        raise ValueError(error.strerror) from None
    except (TypeError, RecursionError, PydanticUserError) as error:
        raise ValueError(gist(error)) from None


def check(schema: object) -> None:
    """Raise ValueError for a likely slip. Unknown keywords are ignored, and so allow anything."""
    if isinstance(schema, Mapping) and isinstance(schema.get("schema"), Mapping):
        raise ValueError('it wraps a JSON Schema, so give only what its "schema" holds')
    for place, part in parts(schema) if len(str(schema)) <= _LONGEST_TYPED else ():
        for keyword in part.keys() - _KEYWORDS:
            if meant := _nearest(keyword, _KEYWORDS):
                raise ValueError(f"{place} has {keyword!r}, which should be {meant!r}")
        if isinstance(kind := part.get("type"), str) and kind not in _TYPES:
            raise ValueError(f"the type of {place} is {kind!r}, and not one of {', '.join(_TYPES)}")
        required, listed = part.get("required", []), part.get("properties", {})
        for name in required if isinstance(required, list) else ():
            if name not in listed and (meant := _nearest(name, set(listed) - set(required))):
                raise ValueError(f"{place} requires {name!r}, but its property is {meant!r}")
    if not isinstance(schema, Mapping) or (schema and _DECIDING.isdisjoint(schema)):
        raise ValueError(f"it should be a JSON Schema and no example of a reply, as {_EXAMPLE}")


def parts(schema: object, place: str = "schema") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a schema and each schema inside it, with the path to it."""
    if isinstance(schema, list):
        for number, one in enumerate(schema):
            yield from parts(one, f"{place}/{number}")
    elif isinstance(schema, dict):
        yield place, schema
        for keyword in _HOLDING:
            yield from parts(schema.get(keyword), f"{place}/{keyword}")
        for keyword in _NAMING:
            for name, one in dict(schema.get(keyword, {})).items():
                yield from parts(one, f"{place}/{keyword}/{name}")


def _nearest(name: object, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(str(name), known, n=1, cutoff=0.8)), None)


def _holds_a_model(given: object) -> bool:
    """Whether it is a pydantic model, or a type such as a list of them."""
    inside = getattr(given, "__args__", ())
    return any(map(_holds_a_model, inside)) or (
        isinstance(given, type) and issubclass(given, BaseModel)
    )
