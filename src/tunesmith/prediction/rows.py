"""Reading data as rows that each hold a prompt. Each pass reads a copy of it; none holds it."""

import logging
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tunesmith.config import DataOptions, RowOptions
from tunesmith.data.formats import layouts, media, metadata, prompts
from tunesmith.data.formats.content import BrokenRowError, Code, Prompt, SkippedRowError
from tunesmith.data.formats.fields import key_of
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.prompting import (
    COULD_ENTER,
    TEXTS,
    ColumnSelection,
    PromptColumns,
    Prompting,
    is_a_chat,
)
from tunesmith.data.readers.json_values import JsonText, parsed
from tunesmith.data.readers.records import LimitError, Notice, Passage, Record, Unreadable
from tunesmith.data.readers.tables import BLANK
from tunesmith.data.sources.find import Data, Source, require_sources
from tunesmith.data.sources.reach import Reach
from tunesmith.errors import DataError

log = logging.getLogger(__name__)

_READING = {"prompt_column", "system", "subset", "split", "encoding", "data_root"}
_UNREAD = "unread_row"  # the column for a row that has no columns of its own


@dataclass(frozen=True, slots=True)
class Row:
    """A row as it was written, and where it is."""

    where: str
    columns: Mapping[str, object]  # as a prompt is made of them
    stored: Mapping[str, object]  # as they are written out again
    flaw: SkippedRowError | None = None  # if it could not even be read
    folder: Reach | None = None  # where the paths of its images count from
    is_blank: bool = False  # it only keeps its place
    source: int = 0  # the number of its file


class _Reader(NamedTuple):
    """How the rows of one file become prompts."""

    selection: ColumnSelection
    options: DataOptions
    formats: RowFormats


class PromptRows:
    """The rows of DATA, in their order."""

    def __init__(
        self, data: Data, options: RowOptions, trained: Prompting, reads_images: bool
    ) -> None:
        """`trained` says how rows became prompts when the model was trained."""
        self._reading = reading = DataOptions.parse(options.model_dump(include=_READING))
        self.sources = self._copies = require_sources(data, reading)
        if prepared := next((source for source in self.sources if source.prepared), None):
            raise DataError(f"{prepared.name} is tokenised already.", "Name the original data.")
        self._trained, self._reads_images, self._has_remarked = trained, reads_images, False
        named = reading.prompt_column or trained.reading.get("prompt_column")
        self._formats = self._reader(ColumnSelection(None, named)).formats
        self._by_name = self._reader(ColumnSelection(None, reading.prompt_column))
        self._readers = [self._by_name] * len(self.sources)
        self._hints = replace(
            self._formats.hints, is_header=self._is_header, as_is=options.as_is, verbatim=True
        )

    def __iter__(self) -> Iterator[Row]:
        return (row for row in self._read() if isinstance(row, Row))

    def copy_into(self, folder: Path) -> list[str]:
        """Read from copies from now on, which no edit can reach. Returns their fingerprints."""
        self._copies = [_copied(source, folder / str(n)) for n, source in enumerate(self.sources)]
        fingerprints = [copy.fingerprint() for copy in self._copies]
        for source, fingerprint in zip(self.sources, fingerprints, strict=True):
            if source.fingerprint() != fingerprint:
                problem = f"{source.name} changed while it was read."
                raise DataError(problem, "Run the command again once it has been written.")
        return fingerprints

    def choose_columns(self) -> list[object]:
        """Settle which columns of each file make its prompts. Raises if one does not fit the run.

        Returns what the run's record changes about the prompts: tools, and columns kept out.
        """
        if not (columns := self._trained.columns):
            return []
        names: list[dict[str, None]] = [{} for _ in self.sources]
        images: list[set[str]] = [set() for _ in self.sources]
        for row in self:
            names[row.source] |= dict.fromkeys(row.columns)
            if self._reads_images:
                fields = {key_of(name): value for name, value in row.columns.items()}
                images[row.source].update(media.image_keys(fields))
        changes: list[object] = [*self._trained.tools]
        for number, (source, own) in enumerate(zip(self.sources, names, strict=True)):
            if own:
                selection = self._selection(columns, own, images[number], source.name)
                self._readers[number], read = self._reader(selection), selection.of(own)
                if left := [n for n in own if n not in read and key_of(n) in COULD_ENTER]:
                    log.info(
                        f"{source.name}: as in training, the prompts leave out {', '.join(left)}."
                    )
                    changes.append(left)
        return changes

    def _selection(
        self, columns: PromptColumns, names: Collection[str], images: set[str], source: str
    ) -> ColumnSelection:
        """The run's columns and those of images, which may also be asked no question."""
        others = {*map(key_of, names)} - images - {*layouts.LABELS, *columns.answers}
        if images and not self._reading.prompt_column and all(map(metadata.is_id, others)):
            return ColumnSelection(frozenset(images))
        selection = columns.select(names, source, self._reading.prompt_column)
        return replace(selection, keys=selection.keys and selection.keys | images)

    def with_warnings(self) -> Iterator[Row]:
        """Yield the rows, and log what the readers have to say about them."""
        for row in self._read():
            if isinstance(row, Row):
                yield row
            else:
                log.warning(row)

    def prompt_of(self, row: Row) -> Prompt:
        """A row's prompt, without any answer. Raises SkippedRowError if it has none."""
        if row.flaw:
            raise row.flaw
        selection, reading, formats = self._readers[row.source]
        if not selection.of(row.columns) and is_a_chat(row.columns):
            selection, reading, formats = self._by_name
        try:
            prompt = prompts.read_prompt(selection.of(row.columns), reading, formats)[1]
        except LimitError as error:
            raise BrokenRowError(str(error)) from None
        chat = self._trained.completed(prompt.chat.messages, prompt.chat.tools or None)
        if chat.messages[0].role != "system" and not self._has_remarked:
            self._has_remarked = True
            self._trained.remark_on_system("this model")
        return replace(prompt, chat=chat)

    def _reader(self, selection: ColumnSelection) -> _Reader:
        reading = self._reading.model_copy(update={"prompt_column": selection.named})
        return _Reader(selection, reading, RowFormats(reading, self._reads_images))

    def _is_header(self, names: Iterable[str]) -> bool:
        row, columns = dict.fromkeys(map(key_of, names), "?"), self._trained.columns
        if self._reading.prompt_column or not columns:
            return prompts.has_prompt(row, self._reading.prompt_column)
        is_known = columns.has_layout(row) or not row.keys().isdisjoint(TEXTS)
        return is_known or prompts.has_prompt(row, None)

    def _read(self) -> Iterator[Row | str]:
        for number, (source, copy) in enumerate(zip(self.sources, self._copies, strict=True)):
            folder = source.folder
            for record in copy.read(self._hints):
                if isinstance(record, Notice):
                    yield f"{source.name}: {record}."
                elif not isinstance(record.value, Passage) or record.value.is_first:
                    where = filter(None, (source.name, record.where, f"row {record.row}"))
                    yield replace(self._row(", ".join(where), record), folder=folder, source=number)

    def _row(self, where: str, record: Record) -> Row:
        value = parsed(record.value)
        if isinstance(value, Code):
            value = {"path": value.path, "text": value.text}
        elif isinstance(value, Passage):
            value = Unreadable("it is too long a document")
        line = record.value.strip() if isinstance(record.value, JsonText) else None
        try:
            columns = self._formats.as_record(value)
        except SkippedRowError as error:
            unread = line or (None if isinstance(value, Unreadable) else value)
            stored = record.stored or ({} if unread is None else {_UNREAD: unread})
            return Row(where, {}, stored, error, is_blank=value is BLANK)
        if line and any(isinstance(field, Unreadable) for field in columns.values()):
            return Row(where, columns, {**columns, _UNREAD: line})
        return Row(where, columns, record.stored or columns)


def _copied(source: Source, folder: Path) -> Source:
    """The source, reading from a copy of its file. Rows that are in no file need none."""
    if source.rows or not source.path:
        return source
    folder.mkdir()
    return replace(source, path=str(shutil.copyfile(source.path, folder / Path(source.path).name)))
