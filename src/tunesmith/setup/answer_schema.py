"""The JSON Schema that a run's answers share. It names their keys and types, and no value."""

import json
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from itertools import chain, pairwise
from typing import Any

from tunesmith import storage
from tunesmith.config import SchemaOptions
from tunesmith.data import replies
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import Json
from tunesmith.data.references import References
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError
from tunesmith.runs.folder import RunFolder

_GLANCED_AT, _EXAMINED = 100, 5000  # answers
_NEARLY_ALL = 0.9
_MOST_NOVEL = 0.02  # of the objects may have a key that no other has
_MOST_KEYS, _DEEPEST = 100, 16
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def save(run: RunFolder, chat: ChatFormat) -> None:
    """Write the schema of a run's answers, if they are JSON. One that is there may be edited."""
    if not run.schema.exists() and (schema := _of_run(run, chat)):
        storage.write_json(run.schema, schema)


def known(run: RunFolder | None, chat: ChatFormat) -> str:
    """The JSON of a run's schema: the saved one, or until there is one, that of its answers."""
    if run and run.schema.exists():
        return str(SchemaOptions.parse({"schema": run.schema}).json_schema)
    if run and run.train_tokens.exists() and (schema := _of_run(run, chat)):
        return json.dumps(schema)
    problem = "This run's answers are not JSON" if run else "The model is not a run"
    raise ConfigError(f"{problem}, so no schema is known.", "Name one with --schema FILE.")


def _of_run(run: RunFolder, chat: ChatFormat) -> Json | None:
    """The schema of the answers, if nearly all are JSON objects or lists."""
    tokens = TokenStore(run.train_tokens)
    for count in (_GLANCED_AT, _EXAMINED):
        rows = References(chat).sample(Subset.whole(tokens), count) if tokens.has_chats else []
        found = (replies.as_structure(row.parsed.content) for row in rows)
        values = [value for value in found if value is not None]
        if len(values) <= _NEARLY_ALL * len(rows):
            return None
    return of_values(values)


def of_values(values: list[Any], depth: int = 0) -> Json:
    """A schema that allows each value, with its keys in the order in which they were written."""
    if depth > _DEEPEST or all(value is None for value in values):
        return {}
    kinds = {type(value) for value in values}
    kinds -= {int} if float in kinds else set()
    options: list[Json] = [{"type": name} for kind, name in _TYPES.items() if kind in kinds]
    if list in kinds:
        items = [item for value in values if isinstance(value, list) for item in value]
        options.append({"type": "array", "items": of_values(items, depth + 1)})
    if dict in kinds:
        options.append(_of_objects([one for one in values if isinstance(one, dict)], depth + 1))
    return options[0] if len(options) == 1 else {"anyOf": options}


def _of_objects(objects: list[Json], depth: int) -> Json:
    """A record with fixed keys, or where the keys are themselves data, a map that takes any."""
    counts = Counter(chain(*objects))
    required = [key for key, count in counts.items() if count == len(objects)]
    novel = sum(any(counts[key] == 1 for key in one) for one in objects)
    keys = required if len(required) == len(counts) else _in_order(objects)
    if not keys or len(keys) > _MOST_KEYS or novel > _MOST_NOVEL * len(objects):
        values = [value for one in objects for value in one.values()]
        return {"type": "object", "additionalProperties": of_values(values, depth)}
    named = {key: of_values([one[key] for one in objects if key in one], depth) for key in keys}
    return {"type": "object", "properties": named, "required": required}


def _in_order(objects: list[Json]) -> list[str]:
    """The keys in an order that every object follows, or none if there is no such order."""
    order = TopologicalSorter[str]({key: () for one in objects for key in one})
    for earlier, later in chain(*map(pairwise, objects)):
        order.add(later, earlier)
    try:
        return list(order.static_order())
    except CycleError:
        return []
