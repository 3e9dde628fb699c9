"""JSON and JSONL. The content decides which of the two a file is. JSONL is read as a stream."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from tunesmith.data.readers import records
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Hints, LimitError, Record, Records, Spelled, Unreadable
from tunesmith.errors import DataError

# A file that is parsed whole may hold this many values, or one for every 8 bytes on disk.
MAX_WHOLE_VALUES = 4 * 10**6

# Between records: the byte-order marks of joined files, commas, comments and Markdown's fences.
_BETWEEN = re.compile(r"(?:[\s\ufeff,]+|(?://|#|```)[^\n]*)*+")
_OPENS_A_RECORD = re.compile(r'[\s\ufeff]*+"?(?:\[\s*+)?\{\s*+\\?"[^"\n]*"\s*:')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_FOR_EACH_ROW = {"context", "instruction", "instructions", "system", "system_prompt", "tools"}


class JsonText(str):
    """A record that is yet to be parsed, by whichever process takes it."""


class JsonNumber(Spelled):
    """A number with a fraction or an exponent, whose spelling is valid JSON."""

    __slots__ = ()


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object for the decoder, which would otherwise keep only a key's last value."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value and value == value:  # NaN differs from itself
                raise LimitError(f"`{key}` stands twice in one object, with different values")
    return fields


def _object_or_error(pairs: list[tuple[str, Any]]) -> object:
    try:
        return _object_of(pairs)
    except LimitError as error:
        return error  # `records.numbered` raises it for the one row that holds it


def _spelled(text: str) -> Spelled:
    return JsonNumber.of(text, float(text))


# With `strict` off, strings may hold raw tabs and line ends.
_ROW_DECODER = json.JSONDecoder(parse_float=_spelled, object_pairs_hook=_object_of, strict=False)
_FILE_DECODER = json.JSONDecoder(
    parse_float=_spelled, object_pairs_hook=_object_or_error, strict=False
)


def read_json(file: File, hints: Hints) -> Records:
    """Yield the rows of a JSONL file unparsed, or those of a JSON file parsed."""
    if _is_jsonl(file):
        for number, line in file.lines():
            if not _BETWEEN.fullmatch(line):
                yield Record(number, JsonText(line), len(line))
    else:
        yield from records.numbered(row for one in _documents(file) for row in rows_of(one, hints))


def splits_in(file: File, hints: Hints) -> list[str]:
    """Return the names of the lists of rows that a file wraps."""
    if file.start.startswith(b"[") or _is_jsonl(file):
        return []
    return list(splits_of(next(_documents(file), None), hints))


def looks_like_json(start: str) -> bool:
    """Return whether a text opens an object or a list of objects, even one encoded twice."""
    return bool(_OPENS_A_RECORD.match(start))


def parse(text: str) -> object:
    """Return the one value in a text, or an `Unreadable` that says why there is none."""
    text = text.strip().lstrip("\ufeff").removesuffix(",").strip()
    try:
        check_size(text, records.MAX_VALUES)
        value = _ROW_DECODER.decode(text)
        if text.count("[") + text.count("{") > records.MAX_DEPTH:
            records.record_of(0, value)  # which checks the depth
        return value
    except (LimitError, RecursionError, ValueError) as error:
        return Unreadable(_describe(error))


def parsed(value: object) -> object:
    """Return a record's value, parsing it if it came as text or was encoded twice."""
    if isinstance(value, JsonText):
        value = parse(value)
    while isinstance(value, str) and looks_like_json(value):
        inner = parse(value)
        if isinstance(inner, Unreadable) and not value.rstrip().endswith(("}", "]")):
            break  # prose that begins with some JSON
        value = inner
    return value


def check_size(text: str, limit: int) -> None:
    """Raise LimitError if the JSON holds over `limit` values, before they fill the memory."""
    if len(text) > limit and sum(map(text.count, ",[{")) > limit:
        without_strings = _STRING.sub("", text, count=2 * limit)
        if sum(map(without_strings.count, ",[{")) > limit:
            raise LimitError(f"it holds over {limit:,} values")


def rows_of(value: object, hints: Hints) -> list[Any]:
    """Return the rows of a list, of an object that wraps one, or of an object of columns."""
    if not isinstance(value, Mapping):
        return value if isinstance(value, list) else [value]
    if lists := splits_of(value, hints):
        known = [name for name, rows in lists.items() if hints.is_header(_first_object(rows))]
        wanted = hints.split or "train"
        names = [wanted] if wanted in lists else known or list(lists)
        if len(names) == 1:
            return list(_with_shared_fields(lists[names[0]], value))
        listed = ", ".join(map(str, names))
        return [Unreadable(f"it holds several lists of rows ({listed}); name one with --split")]
    columns = list(value.values())
    if not hints.is_header(value):
        if _are_objects(columns) and all(map(hints.is_header, columns)):  # rows by their ids
            return columns
        if _is_pandas_split(value):
            return [dict(zip(value["columns"], cells, strict=True)) for cells in value["data"]]
    if _are_pandas_columns(columns):
        # By label and not by position, so that a missing cell cannot shift the others.
        labels = dict.fromkeys(label for column in columns for label in column)
        if len(labels) * len(columns) <= 2 * sum(map(len, columns)):
            return [{name: cells.get(label) for name, cells in value.items()} for label in labels]
    are_lists = all(isinstance(cells, list) for cells in columns)
    has_objects = are_lists and any(isinstance(cell, Mapping) for cell in chain(*columns))
    if are_lists and not has_objects and len(set(map(len, columns))) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [value]


def splits_of(value: object, hints: Hints) -> dict[str, list[Any]]:
    """Return the lists of rows that an object wraps, by name. A row's own lists do not count."""
    if not isinstance(value, Mapping) or hints.is_header(value):
        return {}
    lists = {k: item for k, item in value.items() if type(item) is list and _first_object(item)}
    if len(lists) > 1:
        lists.pop("tools", None)  # which the rows share
    for name, items in lists.items():
        keys = _first_object(items).keys()
        is_a_chat = keys & {"role", "from"} and keys & {"content", "value", "parts"}
        if is_a_chat or (name == "segments" and keys == {"label", "text"}):
            return {}
    return lists


def _is_jsonl(file: File) -> bool:
    """Return whether a file has a record on each line. The first line may be a broken one."""
    with file.text() as text:
        starts = iter(lambda: text.readline(records.MAX_CHARACTERS), "")
        lines = islice((line for line in starts if not _BETWEEN.fullmatch(line)), 8)
        first = next(lines, "")
        if len(first) >= records.MAX_CHARACTERS or not (second := next(lines, "")):
            return False
        first = first.strip()
        if isinstance(parsed(JsonText(first)), list if first.startswith("[") else dict):
            return True
        if first.startswith("[") or first.endswith(tuple("{[,:")):  # a value of many lines
            return False
        last = [second, *lines][-1]
        return any(isinstance(parsed(JsonText(line)), dict) for line in (second, last))


def _documents(file: File) -> Iterator[object]:
    """Yield the value in a JSON file, or each of several that follow one another."""
    text = file.whole_text("compressed JSON", file.max_unpacked)
    end = 0
    try:
        check_size(text, max(MAX_WHOLE_VALUES, file.size // 8))
        while (start := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            value, end = _FILE_DECODER.raw_decode(text, start)
            yield parsed(value)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{file.name}, line {error.lineno}: {_describe(error)}.",
            "Mend that line. A file holds one array of records, or one to a line.",
        ) from None
    except (LimitError, RecursionError, ValueError) as error:
        raise DataError(
            f"{file.name}: {_describe(error)}.",
            "Write one row to a line, as JSONL, and shorten any row that is itself past the limit.",
        ) from None


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        problem = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
        return f"not valid JSON: {problem} at column {error.colno}"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return str(error) if type(error) is LimitError else "it holds a number with thousands of digits"


def _with_shared_fields(rows: list[Any], wrapper: Mapping[Any, object]) -> Iterable[object]:
    """Give each row the fields beside its list that are meant for every row, if it lacks them."""
    shared = {
        name: item
        for name, item in wrapper.items()
        if item and item is not rows and str(name).lower() in _FOR_EACH_ROW
    }
    for row in rows:
        if shared and isinstance(row, Mapping):
            own = {str(name).lower() for name, item in row.items() if item}
            first_turns = [_first_object(turns) for turns in row.values() if type(turns) is list]
            if any("system" in (turn.get("role"), turn.get("from")) for turn in first_turns):
                own |= {"system", "system_prompt"}
            row = {**row, **{k: item for k, item in shared.items() if str(k).lower() not in own}}
        yield row


def _is_pandas_split(value: Mapping[Any, Any]) -> bool:
    """Return whether this is a table as `to_json(orient="split")` writes it."""
    names, rows = value.get("columns"), value.get("data")
    return (
        isinstance(names, list)
        and isinstance(rows, list)
        and all(isinstance(name, str) for name in names)
        and len(set(names)) == len(names)
        and all(isinstance(cells, list) and len(cells) == len(names) for cells in rows)
    )


def _are_pandas_columns(columns: list[Any]) -> bool:
    """Return whether each of these columns maps the index to its cells, as pandas writes them."""
    if not _are_objects(columns):
        return False
    index = columns[0].keys()
    is_shared = min(len(columns), len(index) - 1) > 1 and all(c.keys() == index for c in columns)
    return is_shared or all(str(label).isdigit() for column in columns for label in column)


def _first_object(items: list[Any]) -> Mapping[Any, Any]:
    return next((item for item in items if isinstance(item, Mapping)), {})


def _are_objects(items: object) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(i, Mapping) for i in items)
