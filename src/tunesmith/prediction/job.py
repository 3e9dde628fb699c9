"""The passes of `predict`: check the rows, answer those that are left, and write them all."""

import logging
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
from tunesmith.errors import ConfigError, DataError, Interrupted, StorageError
from tunesmith.inference import batched, prompting
from tunesmith.inference.choices import Choices
from tunesmith.inference.engine import Engine
from tunesmith.inference.generate import Request
from tunesmith.memory.workload import MOST_ROWS
from tunesmith.models.targets import Target
from tunesmith.prediction.journal import Journal, Outcome, journal_for
from tunesmith.prediction.rows import PromptRows, Row
from tunesmith.prediction.writers import WRITERS

log = logging.getLogger(__name__)

_COLUMNS = ("prediction", "prediction_probability", "prediction_error")
_ROWS_AT_ONCE = 2048  # among which those that share a prefix are batched together
_ROWS_WITH_IMAGES = 128  # whose files are all in memory
_MOST_WARNINGS = 5


@dataclass(frozen=True, slots=True)
class Predictions:
    """The file that `predict` wrote, and what became of the rows."""

    output: str
    rows: int
    failed: int  # rows that have a `prediction_error` in place of a prediction
    cut: int  # replies that reached `max_new_tokens`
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
        with storage.explained(output, "then run the command again"):
            self._check_free(output)
            count, columns = self.rows.survey()
            if taken := [name for name in _COLUMNS if name in columns]:
                problem = f"{self.rows.sources[0].name} has a column {taken[0]} already."
                raise DataError(problem, "Rename it, or name the original data.")
            output.parent.mkdir(parents=True, exist_ok=True)
            with journal_for(output, self._digest(), self.options.overwrite) as journal:
                if resumed := len(journal):
                    log.info(f"Going on after {resumed:,} of {count:,} rows.")
                try:
                    self._answer(engine, journal, count)
                except KeyboardInterrupt:
                    done = f"Stopped and saved after {len(journal):,} of {count:,} rows."
                    raise Interrupted(f"{done}\nThe same command goes on from there.") from None
                failed, cut = self._write(output, columns, journal)
        if cut:
            log.warning(f"{cut:,} replies were cut before the model stopped; see --max-new-tokens.")
        return Predictions(str(output), count, failed, cut, resumed, time.monotonic() - began)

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

    def _digest(self) -> str:
        """A hash of all that decides the predictions."""
        data = [source.fingerprint() for source in self.rows.sources]
        options = self.options.model_dump(exclude={"overwrite", "max_broken"})
        return storage.digest(self.target.identity, self.chat.source, data, options)

    def _answer(self, engine: Callable[[], Engine], journal: Journal, count: int) -> None:
        left = (pair for pair in enumerate(self.rows) if pair[0] not in journal)
        failures, at_once = 0, _ROWS_WITH_IMAGES if self.chat.processor else _ROWS_AT_ONCE
        with progress.task("Predicting", count, len(journal), MOST_ROWS["cpu"]) as task:
            while some := list(islice(left, at_once)):
                requests = {}
                for number, row in some:
                    try:
                        requests[number] = self._request(number, row)
                    except (SkippedRowError, DataError) as error:
                        reason = getattr(error, "problem", str(error)).rstrip(".")
                        journal.add(number, Outcome(None, error=f"{row.where}: {reason}."))
                        if (failures := failures + 1) <= _MOST_WARNINGS:
                            log.warning(f"No prediction for {row.where}: {reason}.")
                        task.advance()
                numbers, asked = list(requests), list(requests.values())
                found = batched.as_finished(engine(), self.chat.tokenizer, asked, journal.commit)
                for index, reply in found:
                    outcome = Outcome(reply.text, reply.probability, is_cut=not reply.stopped)
                    journal.add(numbers[index], outcome)
                    task.advance()

    def _request(self, number: int, row: Row) -> Request:
        prompt, options = self.rows.prompt_of(row), prompting.for_row(self.options, number)
        is_text = prompt.is_text and prompting.continues_text(self.chat, options)
        turns = prompting.with_pictures(prompt.chat, self.chat, row.folder, options.fetch_images)
        asked = turns.messages[-1].content if is_text and not self.choices else turns
        if self.choices:
            options = options.model_copy(update={"max_new_tokens": self.choices.longest})
        request = Request.of(self.chat, asked, options, self.target.base.context)
        return replace(request, choices=self.choices)

    def _write(self, output: Path, columns: list[str], journal: Journal) -> tuple[int, int]:
        """Write the rows with their outcomes. Returns the numbers that failed and were cut."""
        failed = sum(outcome.error is not None for outcome in journal)
        is_added = dict(zip(_COLUMNS, (True, self.choices, failed), strict=True))

        def rows() -> Iterator[Mapping[str, object]]:
            for row, outcome in zip(self.rows, journal, strict=True):
                added = zip(_COLUMNS, outcome, strict=False)
                yield {**row.columns, **{name: value for name, value in added if is_added[name]}}

        with storage.staged_files(output.parent, [output.name]) as folder:
            columns = columns + [name for name in _COLUMNS if is_added[name]]
            WRITERS[output.suffix.lower()](folder / output.name, columns, rows)
        return failed, sum(outcome.is_cut for outcome in journal)
