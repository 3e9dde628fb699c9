"""YAML: a list of rows, or InstructLab's `qna.yaml`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from tunesmith import yaml_text
from tunesmith.data.readers import json_files, qna, records
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Doubt, Hints, LimitError, Notice, Records, Spelled
from tunesmith.errors import DataError, first_few, gist

MAX_CHARACTERS = 2**25
MAX_VALUES = 15 * 10**5

_MOST_GROWTH = 100  # by aliases, of the file's size
_MOST_LISTED = 10
_FENCES = re.compile(r"\A\s*```.*\n((?s:.*)\n)```\s*\Z")


class _Loader(yaml_text.FastLoader):  # type: ignore[misc]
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
    documents, cut_lines = _load(file)
    if cut_lines:
        yield Doubt(
            f"line {first_few(cut_lines, _MOST_LISTED)}: YAML takes ` #` for the "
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
    return _load(file)[0]


def splits_in(file: File, hints: Hints) -> list[str]:
    """Return the names of the lists of rows that a file wraps."""
    return [name for one in documents_in(file) for name in json_files.splits_of(one, hints)]


def _load(file: File) -> tuple[list[object], list[int]]:
    """Return the documents, and the lines on which a comment seems to cut a text short."""
    text = _FENCES.sub(r"\n\1", file.whole_text("YAML", MAX_CHARACTERS))
    events = yaml_text.bounded_events(text, _MOST_GROWTH * len(text) + 2**20, value_size=8)
    values, cut_lines = 0, []
    try:
        for event in events:
            values += not isinstance(event, yaml.CollectionEndEvent)
            file.check_limit(values, MAX_VALUES, "keys and values", "YAML")
            if type(event) is yaml.ScalarEvent and _is_cut_by_a_comment(event, text):
                cut_lines.append(event.end_mark.line + 1)  # type: ignore[union-attr]
        return [value for value in yaml.load_all(text, _Loader) if value is not None], cut_lines
    except yaml.YAMLError as error:
        mark: Any = getattr(error, "problem_mark", None)
        where = f"{file.name}, line {mark.line + 1}" if mark else file.name
        if isinstance(error, yaml_text.YamlTooLargeError):
            problem = f"{where}: its aliases make the file over {_MOST_GROWTH} times as large."
            raise DataError(problem, "Remove the aliases, or save the rows as JSONL.") from None
        raise DataError(
            f"{where}: not valid YAML: {getattr(error, 'problem', None) or gist(error)}.",
            "Mend that line. Indent with spaces, and put quotes around text that holds `: `.",
        ) from None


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
            yield from ((row, "") for row in json_files.rows_of(document, hints))
