"""YAML: a list of rows, or InstructLab's `qna.yaml`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from tunesmith.data.readers import qna, records
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Doubt, Hints, LimitError, Notice, Records, Spelled
from tunesmith.errors import DataError, gist

MAX_CHARACTERS = 2**25  # it is read whole
MAX_VALUES = 15 * 10**5

_MOST_GROWTH = 100  # by aliases, of the file's size
_VALUE_SIZE = 8  # in characters, so that aliases of empty values count too
_MOST_LISTED = 10
_USE_JSONL = "Split it, or write it as JSONL, which has no limit."
_FENCES = re.compile(r"\A\s*```.*\n((?s:.*)\n)```\s*\Z")
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):  # type: ignore[misc]
    """Keeps how each value was written: an answer of `no` or `007` is not False or 7."""

    def construct_spelled(self, node: yaml.ScalarNode) -> str:
        try:
            value = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        except (ValueError, LookupError):
            return str(node.value)
        return Spelled.of(node.value, value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in seen:  # a missing dash, which would lose a row
                    problem = f"`{key.value}` stands twice in one entry"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_spelled)
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)


def read_yaml(file: File, hints: Hints) -> Records:
    """Yield the rows of each document in a YAML file."""
    text = _text_of(file)
    documents, cut_lines = _load(text, file.name)
    if cut_lines:
        more = " and more" * (len(cut_lines) > _MOST_LISTED)
        yield Doubt(
            f"line {', '.join(map(str, cut_lines[:_MOST_LISTED]))}{more}: YAML takes ` #` for the "
            "start of a comment, so the text ends there. To keep the rest, put the whole text in "
            "quotes; if it is a comment, put two spaces before the `#` and one after it"
        )
    for document in documents:
        yield from map(Notice, qna.remarks(document))
    for row, (value, where) in enumerate(_entries(documents, hints), 1):
        try:
            yield records.record_of(row, value, where)
        except LimitError as error:
            raise DataError(f"{file.name}, row {row}: {error}.", "Remove that row.") from None


def documents_in(file: File) -> list[object]:
    """Return the YAML documents in a file, apart from empty ones."""
    return _load(_text_of(file), file.name)[0]


def splits_in(file: File, hints: Hints) -> list[str]:
    """Return the names of the lists of rows that a file wraps."""
    return [name for document in documents_in(file) for name in records.splits_of(document, hints)]


def _text_of(file: File) -> str:
    with file.text() as stream:
        text = stream.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise DataError(
            f"{file.name}: over {MAX_CHARACTERS:,} characters, the limit for YAML.", _USE_JSONL
        )
    return _FENCES.sub(r"\n\1", text)


def _load(text: str, name: str) -> tuple[list[object], list[int]]:
    """Return the documents, and the lines on which a comment seems to cut a text short."""
    try:
        cut_lines = [
            event.end_mark.line + 1
            for event in _checked_events(text, name)
            if event.end_mark
            and isinstance(event, yaml.ScalarEvent)
            and _is_cut_by_a_comment(event, text)
        ]
        return [value for value in yaml.load_all(text, _Loader) if value is not None], cut_lines
    except yaml.YAMLError as error:
        mark: Any = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None)
        raise DataError(
            f"{name}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: "
            f"{problem or gist(error)}.",
            "Mend that line. Indent with spaces, and put quotes around text that holds `: `.",
        ) from None


def _checked_events(text: str, name: str) -> Iterator[Any]:
    """Yield the parser's events, and enforce the limits, of which the loader itself has none."""
    size, values, room = 0, 0, _MOST_GROWTH * len(text) + 2**20
    anchored: dict[str | None, int] = {}  # the size of each anchor's value, aliases expanded
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and `size` before it
    event: Any
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = size - before
            continue
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = _VALUE_SIZE + len(event.value)
            size += anchored[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size += _VALUE_SIZE
        elif isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor, 0)
        mark: Any = event.start_mark
        if len(opened) > records.MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem="nested too deeply", problem_mark=mark)
        if (values := values + 1) > MAX_VALUES:
            problem = f"over {MAX_VALUES:,} keys and values, the limit for YAML"
            raise DataError(f"{name}: {problem}.", _USE_JSONL)
        if size > room:
            raise DataError(
                f"{name}, line {mark.line + 1}: its aliases make the file over "
                f"{_MOST_GROWTH} times as large.",
                "Remove the aliases, or write the rows out as JSONL.",
            )
        yield event


def _is_cut_by_a_comment(scalar: Any, text: str) -> bool:
    """Return whether unquoted text runs into a `#` that is not set off as comments are."""
    end = scalar.end_mark.index
    if scalar.style or not scalar.value or text[end : end + 2] != " #":
        return False
    return " " in scalar.value or bool(text[end + 2 : end + 3].strip())


def _entries(documents: list[object], hints: Hints) -> Iterator[tuple[object, str]]:
    for document in documents:
        if isinstance(document, Mapping) and qna.is_qna(document):
            yield from qna.entries(document)
        else:
            yield from ((row, "") for row in records.rows_of(document, hints))
