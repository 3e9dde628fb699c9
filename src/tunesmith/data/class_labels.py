"""Hugging Face datasets store a `ClassLabel` as a number. A model should learn its name."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

Namer = Callable[[Any], Any]
"""Takes a row, and returns it with the name of each class in place of its number."""


@lru_cache(maxsize=8)
def _from_metadata(text: bytes) -> Namer | None:
    try:
        return _namer(json.loads(text)["info"]["features"])
    except (ValueError, LookupError, TypeError, RecursionError):  # not what `datasets` writes
        return None


def for_schema(schema: Any) -> Namer:
    """The Namer for an Arrow schema, in whose metadata `datasets` records the features."""
    return _from_metadata((schema.metadata or {}).get(b"huggingface", b"")) or _unchanged


def for_features(features: Any) -> Namer:
    """The Namer for a dataset's `features`, which a stream may not have."""
    return for_schema(features.arrow_schema) if features else _unchanged


def _namer(feature: object) -> Namer | None:
    """The Namer for the values of one feature, or None if it has no ClassLabel at any depth."""
    if isinstance(feature, list):  # how older releases wrote a list
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, Mapping):
        return None
    if feature.get("_type") == "ClassLabel":
        names = dict(enumerate(feature["names"])) | {-1: None}  # -1 marks an unlabelled row
        return lambda value: names.get(value, value) if type(value) is int else value
    if isinstance(feature.get("_type"), str):
        inner = _namer(feature.get("feature"))
        return inner and (lambda value: _each(inner, value))
    fields = {key: inner for key, field in feature.items() if (inner := _namer(field))}
    return (lambda row: _fields(fields, row)) if fields else None


def _each(namer: Namer, items: object) -> object:
    return [namer(item) for item in items] if isinstance(items, list) else items


def _fields(namers: Mapping[str, Namer], row: object) -> object:
    if not isinstance(row, dict):
        return row
    return {key: namers.get(key, _unchanged)(value) for key, value in row.items()}


def _unchanged(value: object) -> object:
    return value
