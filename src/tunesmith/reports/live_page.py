"""`report.html` while a run is unfinished, kept up to date from `metrics.jsonl` by a thread."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from tunesmith import progress, storage
from tunesmith.reports import charts, pages
from tunesmith.runs import metrics
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.run_spec import RunSpec

REFRESH_SECONDS = 5
_MOST_ROWS = 2000  # that are kept for the charts, besides those with an evaluation
_RECENT_STEPS = 20  # whose mean time gives the time that is left


def is_unfinished(report: Path) -> bool:
    """Whether a report is that of an unfinished run."""
    with report.open("rb") as file:
        return b'<meta name="tunesmith-unfinished">' in file.read(1024)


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
        self._tail, self._stride = metrics.Tail(), 1 + self._steps // _MOST_ROWS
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
            charts=charts.of_run(metrics.before(run) + self._rows, self._steps),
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
