"""A run's `report.html`: live while the run trains, and then final, with the run's verdict."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tunesmith import progress, shell, storage
from tunesmith.data import validation
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError
from tunesmith.evaluation import metrics
from tunesmith.evaluation.record import RunRecord
from tunesmith.evaluation.result import Answered, Evaluation
from tunesmith.evaluation.verdict import judge
from tunesmith.models.targets import find_target
from tunesmith.reports import charts, outcome, pages, terminal
from tunesmith.runs import rollouts
from tunesmith.runs.answers import Kind, When
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.metrics import Tail, rows_through
from tunesmith.runs.metrics import before as rows_before
from tunesmith.runs.summary import Summary
from tunesmith.setup import answer_schema, defaults
from tunesmith.setup.preprocessing import chat_format
from tunesmith.setup.run_spec import RunSpec

log = logging.getLogger(__name__)

REFRESH_SECONDS = 5
_UNFINISHED = '<meta name="tunesmith-unfinished">'  # marks the live page
_MOST_ROWS = 2000  # that are kept for the charts, besides those with an evaluation
_RECENT_STEPS = 20  # whose mean time gives the time that is left


def conclude(folder: RunFolder, summary: Summary, own_metric: metrics.Metric | None) -> Summary:
    """Judge a finished run, write its report and show its outcome. A verdict is given only once.

    Workers only store replies. They are scored here, so that the user's metric need not travel.
    """
    is_new = not folder.report.exists() or storage.has_mark(folder.report, _UNFINISHED)
    if is_new and folder.train_tokens.exists():
        summary = _judge_and_report(folder, summary, own_metric)
    elif is_new:
        folder.report.unlink(missing_ok=True)
        log.warning(f"{folder.name} has lost its tokens, and so gets no verdict and no report.")
    if is_new or folder.has_unsent:
        folder.send_and_wait()
    path = folder.path if folder.is_remote else Path(folder.name)
    terminal.outcome_log.info(outcome.describe(summary, path))
    return summary


def _judge_and_report(
    folder: RunFolder, summary: Summary, metric: metrics.Metric | None
) -> Summary:
    settings, result = folder.read_settings(), find_target(str(folder.weights()))
    name = settings.evaluation.metric
    chat = chat_format(result)
    metric = metric or metrics.users_own(name) or metrics.built_in(name, chat)
    usual_rate = settings.optimizer.learning_rate
    if not settings.model.from_scratch:
        usual_rate = defaults.learning_rate(settings, result.base)
    run = RunRecord.read(folder, summary, metric, usual_rate, chat)
    try:
        before, after = run.evaluation("before"), run.evaluation("after")
        summary = replace(summary, verdict=judge(before, after, run))
    except ConfigError as error:  # from the user's own metric
        then = f"The result is saved, and `{folder.resume_command}` gives its verdict."
        raise ConfigError(error.problem, f"{error.remedy} {then}") from error
    if after.metrics:
        if not summary.metric_change:  # then any metrics are from an earlier verdict
            summary = replace(summary, metrics={}, metrics_before={})
        summary = replace(
            summary,
            metrics_before=summary.metrics_before | before.metrics,
            metrics=summary.metrics | after.metrics,
            intervals=summary.intervals | {name: [*ends] for name, ends in after.intervals.items()},
        )
    folder.write_summary(summary)
    answer_schema.save(folder, chat_format(result))
    _write_page(replace(run, summary=summary), before, after)
    return summary


def _write_page(run: RunRecord, before: Evaluation, after: Evaluation) -> None:
    folder, settings, summary, tokens = run.folder, run.settings, run.summary, run.tokens
    warnings = validation.warnings_of(tokens)
    if folder.eval_tokens.exists():
        held_out = TokenStore(folder.eval_tokens)
        warnings += validation.warnings_of(held_out) + validation.mismatches(tokens, held_out)
    steps = [{"step": 0, **summary.scores_before}, *rows_through(folder.path, summary.steps)]
    # Data that came from Python is in no config, so the command has a placeholder for it.
    data = [] if settings.data.sources else [settings.model.name or "MODEL", "DATA"]
    again = ["train", *data, "--config", str(folder.config), "-o", f"{folder.path}-again"]
    pages.write(
        folder.report,
        "run",
        name=folder.path.name,
        settings=settings,
        summary=summary,
        changes=list(outcome.changes(summary)),
        charts=charts.of_run(steps, summary.steps),
        asked=_marked(run, before, after),
        groups=rollouts.read(folder.rollouts),
        confusions=after.confusions,
        tokens=tokens,
        total=tokens.total,
        warnings=warnings,
        duplicates=validation.duplicates(tokens),
        thumbnails=pages.Thumbnails(),
        command=f"tunesmith {shell.join(again)}",
    )


def _marked(run: RunRecord, before: Evaluation, after: Evaluation) -> dict[Kind, list[Any]]:
    """The answers of each kind, with the CSS class of the reply before and after training."""

    def by_recall(kind: Kind, when: When, stated: str, missed: str) -> list[str]:
        answers = [Answered.of(one, one.reply(when)) for one in run.asked[kind]]
        return [stated if answer.right else missed for answer in answers]

    marks = {
        "held_out": (_by_score(before), _by_score(after)),
        "trained": ([], _by_score(run.on_training_rows())),
        "question": [by_recall("question", when, "good", "bad") for when in ("before", "after")],
        "other": [by_recall("other", when, "bad", "") for when in ("before", "after")],
    }
    rows = {
        kind: list(zip_longest(asked, *marks.get(kind, ([], [])), fillvalue=""))
        for kind, asked in run.asked.items()
    }
    rows["held_out"].sort(key=lambda row: row[2] == "good")
    return rows


def _by_score(result: Evaluation) -> list[str]:
    """Right or wrong. The user's own metric has no such thing, unless it gives only 0 and 1."""
    if result.metric not in metrics.TITLES and not set(result.row_scores) <= {0, 1}:
        return []
    return ["good" if score == 1 else "bad" for score in result.row_scores]


@contextmanager
def kept_up(folder: RunFolder, spec: RunSpec) -> Iterator[None]:
    """Write the page at the start of the block, every few seconds within it, and at its end."""
    page, ended = _LivePage(folder, spec), threading.Event()

    def keep_up() -> None:
        while not ended.wait(REFRESH_SECONDS):
            page.write("Training")

    page.write("Training")
    thread = threading.Thread(target=keep_up, daemon=True)
    thread.start()
    state = "Stopped"
    try:
        yield
        state = "Judging the result"
    finally:
        ended.set()
        thread.join()
        page.write(state)


class _LivePage:
    def __init__(self, folder: RunFolder, spec: RunSpec) -> None:
        self._folder, self._settings, self._steps = folder, spec.settings, spec.batches.steps
        self._name, self._resume = folder.report.name, folder.resume_command
        self._tail, self._stride = Tail(), 1 + self._steps // _MOST_ROWS
        self._rows: list[Mapping[str, float | None]] = []
        self._step, self._step_seconds = 0, 0.0

    def write(self, state: str) -> None:
        run = self._folder.last_seen
        self._read_new_rows(run)
        left = self._step_seconds * (self._steps - self._step)
        page = pages.render(
            "live",
            name=run.name,
            state=state,
            settings=self._settings,
            step=self._step,
            steps=self._steps,
            left=state == "Training" and left and progress.rough(left),
            charts=charts.of_run(rows_before(run) + self._rows, self._steps),
            resume=self._resume,
            refresh=REFRESH_SECONDS,
            written=int(time.time()),
        )
        with suppress(OSError):  # a moved folder or a full disk is the trainer's to report
            storage.write_text(run / self._name, page)

    def _read_new_rows(self, run: Path) -> None:
        for row in self._tail.new_rows(run):
            if (step := int(row["step"] or 0)) <= self._step:  # the run has been rewound
                self._rows = []
            seconds = (row.get("tokens") or 0) / (row.get("tokens_per_second") or 1)
            self._step = step
            self._step_seconds += (seconds - self._step_seconds) / min(step, _RECENT_STEPS)
            if step % self._stride == 0 or any(key.startswith("eval_") for key in row):
                self._rows.append(row)
