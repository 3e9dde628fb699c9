"""The three passes of `predict`: check the rows, answer them, and join them with the replies."""

import json
import logging
import math
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

from rich.text import Text

from tunesmith import distributed, progress, storage
from tunesmith.backends import HOST
from tunesmith.config import DataOptions, PredictOptions, RowOptions
from tunesmith.data.formats.content import BrokenRowError, SkippedRowError
from tunesmith.data.sources.find import Data
from tunesmith.data.sources.source import Source
from tunesmith.data.tokenize.preparing import permissions_for
from tunesmith.errors import DataError, Interrupted, StorageError
from tunesmith.inference import prompts
from tunesmith.inference.request import ContextError, Request
from tunesmith.ops.sequence import images_in
from tunesmith.prediction import writers
from tunesmith.prediction.answering import Answerer, Outcomes
from tunesmith.prediction.journal import Journal, Outcome, journal_for
from tunesmith.prediction.labels import choices_for
from tunesmith.prediction.rows import READING, InputFile, InputRow
from tunesmith.runs.folder import require_finished
from tunesmith.setup.saved_model import SavedModel

log = logging.getLogger(__name__)

_COLUMNS = (
    "prediction",
    "prediction_probability",
    "prediction_error",
    "prediction_cut",
    "prediction_reasoning",
)
_MAY_CHANGE_ON_RESUME = {"overwrite", "max_broken", "as_is", "data_root"}
# Any other option enters a job's hash only if it is set, so that a new one keeps old journals.
_ALWAYS_HASHED = {
    *("system", "max_new_tokens", "temperature", "top_p", "seed", "raw", "fetch_images"),
    *("subset", "split", "encoding", "prompt_column", "known_labels", "labels"),
}
_ROWS_AT_ONCE = 2048  # among these, rows that share a prefix are batched together
_ROWS_WITH_IMAGES = 128  # fewer, since their images are all in memory
_MOST_EMPTY = 0.5  # a larger share of empty prompts suggests that the wrong column is read
_MOST_WARNINGS = 5


@dataclass(frozen=True, slots=True)
class Predictions:
    """The file that `predict` wrote, and what became of the rows."""

    output: str
    rows: int
    failed: int  # rows that have a `prediction_error` in place of a prediction
    cut: int  # replies that reached `max_new_tokens`, which `prediction_cut` marks
    resumed: int  # rows that an earlier call had done
    seconds: float

    def __rich__(self) -> Text:
        failed = f", {self.failed:,} with a prediction_error" if self.failed else ""
        return Text(f"Wrote {self.output}: {self.rows:,} rows{failed}.")


class PredictJob:
    """One call of `predict`. Every refusal comes before the model's weights are loaded."""

    def __init__(
        self, model: SavedModel, data: Data, sources: list[Source], asked: PredictOptions
    ) -> None:
        require_finished(model.name)
        self._asked, options = asked, asked.select(RowOptions)
        self._model, self._chat, self._data = model, model.chat, data
        self._trained = model.prompting.with_system(options.system)
        self._options = options = options.replace(system=self._trained.system)
        self._choices = choices_for(options, model.chat, model.run, model.prompting.reasons)
        self._answerer = Answerer(model, model.schema_for(options), self._choices)
        reading = DataOptions.parse({name: options[name] for name in READING})
        self._files = [
            InputFile(source, reading, self._trained, model.chat, options.as_is)
            for source in sources
        ]
        self._columns: dict[str, None] = {}  # of the data, in order
        self._count = self._blank = 0  # the rows to answer, and the blank ones
        self._has_remarked = False

    def collect(self) -> Any:
        """The data with its predictions, in memory."""
        with self._checked(), closing(sqlite3.connect(":memory:")) as database:
            journal = Journal(database)
            self._answer(journal)
            added = self._added_columns(journal)
            return writers.in_memory(self._data, added, list(self._joined(journal, added)))

    def write(self, output: Path) -> Predictions:
        """Write the rows with their predictions. A stopped job goes on from its journal."""
        began = time.monotonic()
        with storage.explained(output, "then run the command again"):
            self._check_free(output)
            write = writers.WRITERS[output.suffix.lower()]
            with self._checked(write) as digest:
                output.parent.mkdir(parents=True, exist_ok=True)
                allowed = permissions_for([file.source for file in self._files], output)
                with journal_for(output, digest, self._options.overwrite, allowed) as journal:
                    try:
                        resumed = self._answer(journal)
                    except KeyboardInterrupt:
                        done = f"Stopped and saved after {len(journal):,} of {self._count:,} rows."
                        raise Interrupted(f"{done}\nThe same command goes on from there.") from None
                    self._write(output, journal, allowed)
                    failed, cut = journal.counts()
        rows = self._count + self._blank
        return Predictions(str(output), rows, failed, cut, resumed, time.monotonic() - began)

    def _check_free(self, output: Path) -> None:
        inputs = [file.source.path for file in self._files if file.source.path]
        if output.is_dir() or (output.exists() and any(map(output.samefile, inputs))):
            what = "a folder" if output.is_dir() else "the data itself"
            raise StorageError(f"{output} is {what}.", "Name another file with -o.")
        if output.exists() and not self._options.overwrite:
            raise StorageError(f"{output} already exists.", "Name another, or add --overwrite.")

    @contextmanager
    def _checked(self, write: writers.Writer | None = None) -> Iterator[str]:
        """Copy and check the data. Yields a hash of the model, the data and the options."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            with storage.explained(scratch, "or point TMPDIR at another folder"):
                data: list[object] = [
                    file.copy_into(Path(scratch, str(n))) for n, file in enumerate(self._files)
                ]
                self._check_rows()
                if write in writers.MAY_REFUSE:
                    write(Path(scratch, "trial"), list(self._columns), self._stored)
            if self._trained.columns:
                data += self._trained.tools
                data += [file.left_out for file in self._files if file.left_out]
            model = self._model.target.identity
            yield storage.digest(model, self._chat.source, data, self._hashed_options())

    def _hashed_options(self) -> dict[str, object]:
        schema, usual = self._answerer.schema, RowOptions.parse({}).flat()
        # As text, since the order of a schema's properties is that of the reply.
        options = self._options.replace(schema=schema and json.dumps(schema), known_schema=False)
        return {
            name: value
            for name, value in options.flat(exclude=_MAY_CHANGE_ON_RESUME).items()
            if name in _ALWAYS_HASHED or value != usual[name]
        }

    def _check_rows(self) -> None:
        """Count the rows and list their columns. Raises if too many have no usable prompt."""
        failures, name = _Failures(), self._files[0].source.name
        for row in chain.from_iterable(file.first_pass() for file in self._files):
            self._columns |= dict.fromkeys(row.stored)
            if row.is_blank:
                self._blank += 1
                continue
            try:
                # Images are downloaded only once, when their row is answered.
                if not (self._options.fetch_images and row.file.prompt_of(row).chat.images):
                    self._request(self._count, row)
            except (SkippedRowError, DataError) as error:
                failures.add(row, error)
            self._count += 1
        if not self._count:
            raise DataError(f"{name} has no rows.", "Give data with at least one row.")
        failures.check(self._count, self._options.max_broken)
        if taken := [column for column in _COLUMNS if column in self._columns]:
            problem = f"{name} has a column {taken[0]} already."
            raise DataError(problem, "Rename it, or name the original data.")

    def _answer(self, journal: Journal) -> int:
        """Record each row's outcome. Returns the number of rows that an earlier call had done."""
        if resumed := len(journal):
            log.info(f"Going on after {resumed:,} of {self._count:,} rows.")
        with progress.task("Predicting", self._count, resumed, HOST.most_rows) as task:

            def record(number: int, outcome: Outcome, images: str | None = None) -> None:
                nonlocal resumed
                if not (before := journal.get(number)):
                    task.advance()
                elif not (before.error and outcome.error):
                    resumed -= 1  # the earlier call's outcome is replaced
                journal.add(number, outcome, images)

            images: dict[int, str | None] = {}  # of each row that is being answered
            left = self._requests_left(journal, record, images)
            with closing(self._outcomes(left, self._count - resumed, journal.commit)) as outcomes:
                for number, outcome in outcomes:
                    if number in images:  # a worker that starts again repeats some rows
                        record(number, outcome, images.pop(number))
        _, cut = journal.counts()
        whole = (one for one in journal if not (one.error or one.is_cut))
        empty = sum(not (one.prediction or "").strip() for one in whole)
        if empty:
            remedy = "For a classifier, add --known-labels."
            log.warning(f"{empty:,} of {self._count:,} replies are empty. {remedy}")
        if cut:
            log.warning(
                f"{cut:,} replies were cut before the model stopped, as prediction_cut shows. "
                "For longer ones, raise --max-new-tokens."
            )
        return resumed

    def _outcomes(
        self, left: Iterator[tuple[int, Request]], count: int, between: Callable[[], None]
    ) -> Outcomes:
        """Answer about `count` rows, in batches of which every worker gets at least one."""
        workers = self._asked.devices or 1
        size = _ROWS_WITH_IMAGES if self._chat.processor else _ROWS_AT_ONCE
        size = min(size, max(1, math.ceil(count / workers))) if workers > 1 else size
        batches = iter(lambda: dict(islice(left, size)), {})
        if workers > 1 or distributed.uses_ray(self._asked.ray):
            return self._answerer.on_workers(batches, between, self._asked)
        return self._answerer.here(batches, between)

    def _requests_left(
        self,
        journal: Journal,
        record: Callable[[int, Outcome], None],
        images: dict[int, str | None],
    ) -> Iterator[tuple[int, Request]]:
        """Yield the rows that have no prediction yet, or whose images have been replaced since."""
        failures = _Failures()
        for number, row in enumerate(row for row in chain(*self._files) if not row.is_blank):
            before = journal.get(number)
            is_done = before is not None and before.error is None
            if is_done and not self._chat.processor:
                continue
            try:
                request = self._request(number, row)
            except (SkippedRowError, DataError) as error:
                reason = failures.add(row, error)
                record(number, Outcome(None, error=reason))
                if failures.count <= _MOST_WARNINGS:
                    log.warning(f"No prediction for {reason}")
                continue
            if not (is_done and journal.images_of(number) == _images_of(request)):
                images[number] = _images_of(request)
                yield number, request
        failures.check(self._count, self._options.max_broken)  # an image may have gone meanwhile

    def _request(self, number: int, row: InputRow) -> Request:
        prompt, options = row.file.prompt_of(row), prompts.for_row(self._options, number)
        if prompt.chat.messages[0].role != "system" and not self._has_remarked:
            self._has_remarked = True
            self._trained.remark_on_system("this model")
        folder = row.file.source.folder
        turns = prompts.with_pictures(prompt.chat, self._chat, folder, options.fetch_images)
        is_text = prompt.is_text and prompts.continues_text(self._chat, options)
        asked = turns.messages[-1].content if is_text and not self._choices else turns
        if self._choices:
            options = options.replace(max_new_tokens=options.max_new_tokens + self._choices.longest)
        return Request.of(self._chat, asked, options, self._model.target.base.context)

    def _stored(self) -> Iterator[Mapping[str, object]]:
        return (row.stored for row in chain(*self._files))

    def _added_columns(self, journal: Journal) -> list[str]:
        failed, cut = journal.counts()
        has_reasoning = any(outcome.reasoning for outcome in journal)
        return list(compress(_COLUMNS, (True, self._choices, failed, cut, has_reasoning)))

    def _joined(self, journal: Journal, added: list[str]) -> Iterator[Mapping[str, object]]:
        """Yield each row of the data with the `added` columns of its outcome."""
        outcomes = iter(journal)
        for row in chain(*self._files):
            outcome = Outcome(None) if row.is_blank else next(outcomes)
            values = dict(zip(_COLUMNS, outcome, strict=True))
            yield {**row.stored, **{name: values[name] for name in added}}

    def _write(self, output: Path, journal: Journal, allowed: int) -> None:
        write, added = writers.WRITERS[output.suffix.lower()], self._added_columns(journal)
        with storage.staged_files(output.parent, [output.name]) as folder:
            storage.restrict(folder, allowed)
            rows = partial(self._joined, journal, added)
            write(folder / output.name, [*self._columns, *added], rows)
            storage.restrict(folder, allowed)


class _Failures:
    """Counts the rows that have no usable prompt, and keeps the first of each kind to quote."""

    def __init__(self) -> None:
        self.count = self._broken = 0  # a row that is not broken is merely empty
        self._first: dict[bool, tuple[str, str]] = {}  # reason and remedy, by whether it is broken

    def add(self, row: InputRow, error: SkippedRowError | DataError) -> str:
        """Count a row. Returns its place and its problem, as text that UTF-8 can hold."""
        problem = getattr(error, "problem", str(error)).rstrip(".")
        reason = f"{row.where}: {problem}.".encode(errors="backslashreplace").decode()
        remedy = "" if isinstance(error, ContextError) else error.remedy  # that one is for a chat
        is_broken = isinstance(error, BrokenRowError | DataError)
        self.count += 1
        self._broken += is_broken
        self._first.setdefault(is_broken, (reason, remedy or "Correct them."))
        return reason

    def check(self, rows: int, max_broken: float) -> None:
        """Raise if too many of `rows` have failed. One row is too many only if it is all."""
        is_broken = self._broken > max(1, max_broken * rows)
        is_empty = self.count > max(1, max_broken * rows, _MOST_EMPTY * rows)
        if is_broken or is_empty or self.count == rows:
            reason, remedy = self._first[is_broken or self._broken == self.count]
            if self.count < rows:
                remedy += " With --max-broken 1 the others are answered."
            problem = f"{self.count:,} of {rows:,} rows have no prompt that can be used. {reason}"
            raise DataError(problem, remedy)


def _images_of(request: Request) -> str | None:
    """A hash of a prompt's images, if it has any. An image's token ids spell its file's hash."""
    return storage.digest(images_in(request.ids)) if request.images else None
