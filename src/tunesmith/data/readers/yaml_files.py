"""YAML: a list of rows, or InstructLab's `qna.yaml`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from tunesmith.data.readers import qna, records
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Hints, LimitError, Notice, Records, Spelled
from tunesmith.errors import DataError, gist

MAX_CHARACTERS = 2**25  # it is read whole
_MOST_GROWTH = 100  # by aliases, of the file's size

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


def documents_in(file: File) -> list[object]:
    return _load(_text_of(file), file.name)


def _text_of(file: File) -> str:
    with file.text() as stream:
        text = stream.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise DataError(
            f"{file.name}: over {MAX_CHARACTERS:,} characters, the limit for YAML.",
            "Split it, or write it as JSONL, which has no limit.",
        )
    return text


def read_yaml(file: File, hints: Hints) -> Records:
    text = _text_of(file)
    room = _MOST_GROWTH * len(text) + 2**20
    documents = _load(text, file.name)
    yield from (Notice(remark) for document in documents for remark in qna.remarks(document))
    for row, (value, where) in enumerate(_entries(documents, hints), 1):
        try:
            record = records.record_of(row, value, where)
            if (room := room - record.size) < 0:
                raise LimitError(f"its aliases make the file over {_MOST_GROWTH} times as large")
        except LimitError as error:
            raise DataError(f"{file.name}, row {row}: {error}.", "Remove that row.") from None
        yield record


def _load(text: str, name: str) -> list[object]:
    text = _FENCES.sub(r"\n\1", text)
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):  # first, for the loader recurses without a guard
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > records.MAX_DEPTH:
                mark: Any = event.start_mark
                raise yaml.MarkedYAMLError(problem="nested too deeply", problem_mark=mark)
        return [value for value in yaml.load_all(text, _Loader) if value is not None]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        raise DataError(
            f"{name}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: "
            f"{problem or gist(error)}.",
            "Mend that line. Indent with spaces, and put quotes around text that holds `: `.",
        ) from None


def _entries(documents: list[object], hints: Hints) -> Iterator[tuple[object, str]]:
    for document in documents:
        if isinstance(document, Mapping) and qna.is_qna(document):
            yield from qna.entries(document)
        else:
            yield from ((row, "") for row in records.rows_of(document, hints))
