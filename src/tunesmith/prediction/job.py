"""The passes of `predict`: check the rows, answer those that are left, and write them all."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from rich.text import Text

from tunesmith import progress, storage
from tunesmith.config import RowOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import SkippedRowError
from tunesmith.data.tokenize.preparing import permissions_for
from tunesmith.errors import ConfigError, DataError, Interrupted, StorageError
from tunesmith.inference import batched, prompts
from tunesmith.inference.engine import Engine
from tunesmith.inference.generate import Request
from tunesmith.inference.sampling import Choices
from tunesmith.memory.workload import MOST_ROWS
from tunesmith.models.targets import Target
from tunesmith.ops.sequence import images_in
from tunesmith.prediction.failures import Failure, Failures, described
from tunesmith.prediction.journal import Journal, Outcome, journal_for
from tunesmith.prediction.rows import PromptRows, Row
from tunesmith.prediction.writers import MAY_REFUSE, WRITERS

log = logging.getLogger(__name__)

_COLUMNS = ("prediction", "prediction_probability", "prediction_error", "prediction_cut")
# Options that change no prediction which has been made
_NOT_DECISIVE = {"overwrite", "max_broken", "as_is", "data_root"}
_ROWS_AT_ONCE = 2048  # among which those that share a prefix are batched together
_ROWS_WITH_IMAGES = 128  # whose files are all in memory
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
        failed = f", {self.failed:,} with a prediction_error" * bool(self.failed)
        return Text(f"Wrote {self.output}: {self.rows:,} rows{failed}.")


@dataclass(frozen=True, slots=True)
class PredictJob:
    """A model's replies to some rows."""

    target: Target
    chat: ChatFormat
    rows: PromptRows
    options: RowOptions
    choices: Choices | None

    def run(self, engine: Callable[[], Engine], output: Path) -> Predictions:
        """Write `output`. All that can be refused is refused before `engine` is called."""
        began = time.monotonic()
        with (
            storage.explained(output, "then run the command again"),
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        ):
            self._check_free(output)
            with storage.explained(scratch, "or point TMPDIR at another folder"):
                data = [*self.rows.copy_into(Path(scratch)), *self.rows.choose_columns()]
                count, blank, columns = self._survey()
                if (write := WRITERS[output.suffix.lower()]) in MAY_REFUSE:
                    write(Path(scratch, "trial"), columns, lambda: (r.stored for r in self.rows))
            output.parent.mkdir(parents=True, exist_ok=True)
            allowed = permissions_for(self.rows.sources, output)
            with journal_for(
                output, self._digest(data), self.options.overwrite, allowed
            ) as journal:
                try:
                    resumed = self._answer(engine, journal, count)
                except KeyboardInterrupt:
                    done = f"Stopped and saved after {len(journal):,} of {count:,} rows."
                    raise Interrupted(f"{done}\nThe same command goes on from there.") from None
                failed, cut = self._write(output, columns, journal, allowed)
                empty = sum(not one.error and not (one.prediction or "").strip() for one in journal)
        if empty:
            log.warning(
                f"{empty:,} of {count:,} replies are empty. For a classifier, add --known-labels."
            )
        if cut:
            log.warning(
                f"{cut:,} replies were cut before the model stopped, as prediction_cut shows. "
                "For longer ones, raise --max-new-tokens."
            )
        return Predictions(
            str(output), count + blank, failed, cut, resumed, time.monotonic() - began
        )

    def _check_free(self, output: Path) -> None:
        if output.suffix.lower() not in WRITERS:
            remedy = f"End its name in one of {', '.join(WRITERS)}."
            raise ConfigError(f"{output}: its type is not one that can be written.", remedy)
        inputs = [source.path for source in self.rows.sources if source.path]
        if output.is_dir() or (output.exists() and any(map(output.samefile, inputs))):
            what = "a folder" if output.is_dir() else "the data itself"
            raise StorageError(f"{output} is {what}.", "Name another file with -o.")
        if output.exists() and not self.options.overwrite:
            raise StorageError(f"{output} already exists.", "Name another, or add --overwrite.")

    def _digest(self, data: list[object]) -> str:
        """A hash of all that decides the predictions, but for the images that rows name."""
        options = self.options.model_dump(exclude=_NOT_DECISIVE)
        return storage.digest(self.target.identity, self.chat.source, data, options)

    def _survey(self) -> tuple[int, int, list[str]]:
        """The numbers of filled and of blank rows, and the columns. Raises if too many fail."""
        count, blank, failures, name = 0, 0, Failures(), self.rows.sources[0].name
        columns: dict[str, None] = {}
        for row in self.rows.with_warnings():
            columns |= dict.fromkeys(row.stored)
            if row.is_blank:
                blank += 1
                continue
            try:
                if not (self.options.fetch_images and self.rows.prompt_of(row).chat.images):
                    self._request(count, row)  # images are downloaded only once, to be answered
            except (SkippedRowError, DataError) as error:
                failures.add(row, error)
            count += 1
        if not count:
            raise DataError(f"{name} has no rows.", "Name another file.")
        failures.check(count, self.options.max_broken)
        if taken := [column for column in _COLUMNS if column in columns]:
            problem = f"{name} has a column {taken[0]} already."
            raise DataError(problem, "Rename it, or name the original data.")
        return count, blank, list(columns)

    def _answer(self, engine: Callable[[], Engine], journal: Journal, count: int) -> int:
        """Give each row its outcome. Returns the number that an earlier call had done."""
        if resumed := len(journal):
            log.info(f"Going on after {resumed:,} of {count:,} rows.")
        failures, at_once = Failures(), _ROWS_WITH_IMAGES if self.chat.processor else _ROWS_AT_ONCE
        with progress.task("Predicting", count, resumed, MOST_ROWS["cpu"]) as task:

            def record(number: int, outcome: Outcome, images: str | None = None) -> None:
                nonlocal resumed
                if before := journal.get(number):
                    resumed -= not (before.error and outcome.error)
                else:
                    task.advance()
                journal.add(number, outcome, images)

            def fail(number: int, row: Row, failure: Failure) -> None:
                failures.add(row, failure)
                record(number, Outcome(None, error=described(row, failure)))
                if failures.count <= _MOST_WARNINGS:
                    log.warning(f"No prediction for {described(row, failure)}")

            left = self._requests_left(journal, fail)
            while some := list(islice(left, at_once)):
                asked = [request for _, request in some]
                found = batched.as_finished(engine(), self.chat.tokenizer, asked, journal.commit)
                for index, reply in found:
                    number, request = some[index]
                    outcome = Outcome(reply.text, reply.probability, is_cut=not reply.stopped)
                    record(number, outcome, _images_of(request))
        failures.check(count, self.options.max_broken)  # an image may have gone since the survey
        return resumed

    def _requests_left(
        self, journal: Journal, fail: Callable[[int, Row, Failure], None]
    ) -> Iterator[tuple[int, Request]]:
        """Yield the rows that have no prediction, or one for images that have been replaced."""
        for number, row in enumerate(row for row in self.rows if not row.is_blank):
            before = journal.get(number)
            is_done = before is not None and before.error is None
            if is_done and not self.chat.processor:
                continue
            try:
                request = self._request(number, row)
            except (SkippedRowError, DataError) as error:
                fail(number, row, error)
                continue
            if not (is_done and journal.images_of(number) == _images_of(request)):
                yield number, request

    def _request(self, number: int, row: Row) -> Request:
        prompt, options = self.rows.prompt_of(row), prompts.for_row(self.options, number)
        is_text = prompt.is_text and prompts.continues_text(self.chat, options)
        turns = prompts.with_pictures(prompt.chat, self.chat, row.folder, options.fetch_images)
        asked = turns.messages[-1].content if is_text and not self.choices else turns
        if self.choices:
            options = options.model_copy(update={"max_new_tokens": self.choices.longest})
        request = Request.of(self.chat, asked, options, self.target.base.context)
        return replace(request, choices=self.choices)

    def _write(
        self, output: Path, columns: list[str], journal: Journal, allowed: int
    ) -> tuple[int, int]:
        """Write the rows with their outcomes. Returns the numbers that failed and were cut."""
        failed = sum(outcome.error is not None for outcome in journal)
        cut = sum(outcome.is_cut for outcome in journal)
        is_added = dict(zip(_COLUMNS, (True, self.choices, failed, cut), strict=True))

        def rows() -> Iterator[Mapping[str, object]]:
            outcomes = iter(journal)
            for row in self.rows:
                added = zip(
                    _COLUMNS, Outcome(None) if row.is_blank else next(outcomes), strict=True
                )
                yield {**row.stored, **{name: value for name, value in added if is_added[name]}}

        with storage.staged_files(output.parent, [output.name]) as folder:
            storage.restrict(folder, allowed)
            columns = columns + [name for name in _COLUMNS if is_added[name]]
            WRITERS[output.suffix.lower()](folder / output.name, columns, rows)
            storage.restrict(folder, allowed)
        return failed, cut


def _images_of(request: Request) -> str | None:
    """A hash of a prompt's images, if it has any. Their ids spell a hash of each file."""
    return storage.digest(images_in(request.ids)) if request.images else None
