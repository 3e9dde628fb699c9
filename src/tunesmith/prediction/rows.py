"""Reading a file as rows that each hold a prompt, without keeping the rows in memory."""

import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tunesmith.config import DataOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats import layouts, media, metadata, prompts
from tunesmith.data.formats.content import BrokenRowError, Code, Prompt, SkippedRowError
from tunesmith.data.formats.fields import key_of
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.prompting import COULD_ENTER, TEXTS, ColumnSelection, Prompting, is_a_chat
from tunesmith.data.readers.json_files import JsonText, parsed
from tunesmith.data.readers.records import LimitError, Notice, Passage, Record, Unreadable
from tunesmith.data.readers.tables import BLANK
from tunesmith.data.sources.source import Source
from tunesmith.errors import DataError

READING = {"prompt_column", "system", "subset", "split", "encoding", "data_root"}  # of the options

log = logging.getLogger(__name__)

_UNREAD = "unread_row"  # the output column for a line that could not be split into columns


@dataclass(frozen=True, slots=True)
class InputRow:
    """One row of the data, as it was written."""

    file: "InputFile"
    where: str
    columns: Mapping[str, object]  # the values that a prompt is made of
    stored: Mapping[str, object]  # the values that are copied to the output
    flaw: SkippedRowError | None = None  # why the row could not be read
    is_blank: bool = False  # a blank row keeps its place, and gets no prediction


class InputFile:
    """The rows of one source, and the columns that their prompts are read from."""

    def __init__(
        self,
        source: Source,
        reading: DataOptions,
        trained: Prompting,
        chat: ChatFormat,
        as_is: bool,
    ) -> None:
        """`trained` says how rows became prompts when the model was trained."""
        if source.prepared:
            raise DataError(f"{source.name} is tokenised already.", "Name the original data.")
        self.source = self._copy = source
        self.left_out: list[str] = []  # columns that could enter a prompt, but did not in training
        self._trained, self._has_vision = trained, bool(chat.processor)
        self._reading, self._named = reading, reading.prompt_column
        self._selection = ColumnSelection(None, self._named)
        self._reader = cache(self._new_reader)
        self._formats = self._reader(self._named or trained.reading.get("prompt_column"))[1]
        self._hints = replace(
            self._formats.hints, is_header=self._is_header, as_is=as_is, verbatim=True
        )

    def copy_into(self, folder: Path) -> str:
        """Read from a copy from now on, so that edits cannot move rows. Returns its fingerprint."""
        source = self.source
        if source.path and not source.rows:
            folder.mkdir()
            copy = shutil.copyfile(source.path, folder / Path(source.path).name)
            self._copy = replace(source, path=str(copy))
        fingerprint = self._copy.fingerprint()
        if fingerprint != source.fingerprint():
            problem = f"{source.name} changed while it was read."
            raise DataError(problem, "Run the command again once it has been written.")
        return fingerprint

    def __iter__(self) -> Iterator[InputRow]:
        return (row for row in self._read() if isinstance(row, InputRow))

    def first_pass(self) -> Iterator[InputRow]:
        """Yield the rows, log the reader's warnings, and choose the prompt's columns on the way.

        The choice is revised whenever a row brings a new column. Raises at the end if the file's
        columns do not fit the run.
        """
        names: dict[str, None] = {}
        images: set[str] = set()
        for row in self._read():
            if isinstance(row, Notice):
                log.warning(f"{self.source.name}: {row}.")
                continue
            known = len(names) + len(images)
            names |= dict.fromkeys(row.columns)
            if self._has_vision:
                fields = {key_of(name): value for name, value in row.columns.items()}
                images.update(media.image_keys(fields))
            if len(names) + len(images) > known:
                self._selection = ColumnSelection(frozenset())
                with suppress(DataError):  # a later row may bring the run's columns
                    self._selection = self._select(names, images)
            yield row
        read = self._select(names, images).of(names) if names else {}
        self.left_out = [name for name in names if name not in read and key_of(name) in COULD_ENTER]
        if self.left_out:
            listed = ", ".join(self.left_out)
            log.info(f"{self.source.name}: as in training, the prompts leave out {listed}.")

    def prompt_of(self, row: InputRow) -> Prompt:
        """A row's prompt, without any answer. Raises SkippedRowError if the row has none."""
        if row.flaw:
            raise row.flaw
        columns, named = self._selection.of(row.columns), self._selection.named
        if not columns and is_a_chat(row.columns):
            columns, named = row.columns, self._named
        try:
            _, prompt, _ = prompts.read_prompt(columns, *self._reader(named))
        except LimitError as error:
            raise BrokenRowError(str(error)) from None
        own = prompt.chat
        chat = self._trained.completed(own.messages, own.tools or None, own.chat_template_kwargs)
        return replace(prompt, chat=chat)

    def _select(self, names: Iterable[str], images: set[str]) -> ColumnSelection:
        """The run's columns, plus the columns of images. An image needs no question."""
        if not (columns := self._trained.columns):
            return ColumnSelection(None, self._named)
        others = {*map(key_of, names)} - images - {*layouts.LABELS, *columns.answers}
        if images and not self._named and all(map(metadata.is_id, others)):
            return ColumnSelection(frozenset(images))
        selection = columns.select(names, self.source.name, self._named)
        return replace(selection, keys=selection.keys and selection.keys | images)

    def _new_reader(self, prompt_column: str | None) -> tuple[DataOptions, RowFormats]:
        reading = self._reading.replace(prompt_column=prompt_column)
        return reading, RowFormats(reading, self._has_vision)

    def _is_header(self, names: Iterable[str]) -> bool:
        row, columns = dict.fromkeys(map(key_of, names), "?"), self._trained.columns
        if self._named or not columns:
            return prompts.has_prompt(row, self._named)
        is_known = columns.has_layout(row) or not row.keys().isdisjoint(TEXTS)
        return is_known or prompts.has_prompt(row, None)

    def _read(self) -> Iterator[InputRow | Notice]:
        for record in self._copy.read(self._hints):
            if isinstance(record, Notice):
                yield record
            elif not isinstance(record.value, Passage) or record.value.is_first:
                yield self._row(record)

    def _row(self, record: Record) -> InputRow:
        where = ", ".join(filter(None, (self.source.name, record.where, f"row {record.row}")))
        value = parsed(record.value)
        if isinstance(value, Code):
            value = {"path": value.path, "text": value.text}
        elif isinstance(value, Passage):
            value = Unreadable("it is too long a document")
        try:
            columns = self._formats.as_record(value)
        except SkippedRowError as error:
            line = record.value.strip() if isinstance(record.value, JsonText) else None
            unread = line or (None if isinstance(value, Unreadable) else value)
            stored = record.stored or ({} if unread is None else {_UNREAD: unread})
            return InputRow(self, where, {}, stored, error, is_blank=value is BLANK)
        return InputRow(self, where, columns, record.stored or columns)
