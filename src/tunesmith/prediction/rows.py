"""Reading data as rows that each hold a prompt. It is read again for each pass, never held."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tunesmith.config import DataOptions, RowOptions
from tunesmith.data.formats import prompts
from tunesmith.data.formats.content import BrokenRowError, Code, Prompt, SkippedRowError
from tunesmith.data.formats.fields import key_of
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers.json_values import parsed
from tunesmith.data.readers.records import LimitError, Notice, Passage, Unreadable
from tunesmith.data.sources.find import Data, require_sources
from tunesmith.errors import DataError

log = logging.getLogger(__name__)

_READING = {"prompt_column", "system", "subset", "split", "encoding"}


@dataclass(frozen=True, slots=True)
class Row:
    """A row as it was written, and where it is."""

    where: str
    columns: Mapping[str, object]
    flaw: SkippedRowError | None = None  # if it could not even be read
    folder: Path = Path()  # where the paths of its images count from


class PromptRows:
    """The rows of DATA, in their order."""

    def __init__(
        self, data: Data, options: RowOptions, runs_column: str | None, reads_images: bool
    ) -> None:
        """`runs_column` is the prompt's column in training, which is taken if a row has it."""
        reading = DataOptions.parse(options.model_dump(include=_READING))
        self.sources, self._max_broken = require_sources(data, reading), options.max_broken
        if prepared := next((source for source in self.sources if source.prepared), None):
            raise DataError(f"{prepared.name} is tokenised already.", "Name the original data.")
        self._readings = [reading]
        if runs_column and not reading.prompt_column:
            self._readings.insert(0, reading.model_copy(update={"prompt_column": runs_column}))
        self._formats = RowFormats(self._readings[0], reads_images)
        self._hints = replace(self._formats.hints, is_header=self._is_header)

    def __iter__(self) -> Iterator[Row]:
        return (row for row in self._read() if isinstance(row, Row))

    def prompt_of(self, row: Row) -> Prompt:
        """A row's prompt, without any answer. Raises SkippedRowError if it has none."""
        if row.flaw:
            raise row.flaw
        fitting = (r for r in self._readings if prompts.has_prompt(row.columns, r.prompt_column))
        reading = next(fitting, self._readings[-1])
        try:
            return prompts.read_prompt(row.columns, reading, self._formats)[1]
        except LimitError as error:
            raise BrokenRowError(str(error)) from None

    def survey(self) -> tuple[int, list[str]]:
        """The number of rows, and all their columns. Raises if too many rows have no prompt."""
        count, broken, first = 0, 0, None
        columns: dict[str, None] = {}
        for row in self._read():
            if isinstance(row, str):
                log.warning(row)
                continue
            count += 1
            columns |= dict.fromkeys(row.columns)
            try:
                self.prompt_of(row)
            except SkippedRowError as error:
                broken += isinstance(error, BrokenRowError)
                first = first or (row.where, error)
        if not count:
            raise DataError(f"{self.sources[0].name} has no rows.", "Name another file.")
        if first and broken > max(count > 1, self._max_broken * count):
            where, flaw = first
            others = " With --max-broken 1 the others are answered." * (broken < count)
            raise DataError(
                f"{broken:,} of {count:,} rows have no prompt that can be read. {where}: {flaw}.",
                f"{flaw.remedy or 'Correct them.'}{others}",
            )
        return count, list(columns)

    def _is_header(self, names: Iterable[str]) -> bool:
        row = dict.fromkeys(map(key_of, names), "?")
        return any(prompts.has_prompt(row, reading.prompt_column) for reading in self._readings)

    def _read(self) -> Iterator[Row | str]:
        for source in self.sources:
            folder = source.folder
            for record in source.read(self._hints):
                if isinstance(record, Notice):
                    yield f"{source.name}: {record}."
                elif not isinstance(record.value, Passage) or record.value.is_first:
                    row = self._row(f"{source.name}, row {record.row}", parsed(record.value))
                    yield replace(row, folder=folder)

    def _row(self, where: str, value: object) -> Row:
        if isinstance(value, Code):
            return Row(where, {"path": value.path, "text": value.text})
        if isinstance(value, Unreadable | Passage):
            reason = value.reason if isinstance(value, Unreadable) else "it is too long a document"
            return Row(where, {}, BrokenRowError(reason))
        try:
            return Row(where, self._formats.as_record(value))
        except SkippedRowError as error:
            return Row(where, {}, error)
