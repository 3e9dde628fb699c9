"""`metrics.jsonl`, and the same figures as TensorBoard events."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tunesmith import storage

MetricsRow = Mapping[str, float | None]
"""One line of `metrics.jsonl`: a step's number and its figures."""
Figures = dict[str, float]
"""Values by name in `metrics.jsonl`, as `eval_loss`, `eval_loss/SET`, `tasks/TASK/METRIC`."""


class Metrics:
    """Writes a run's metrics. Each write is flushed in this thread, so a full disk is noticed."""

    def __init__(self, lines: BinaryIO, events: BinaryIO) -> None:
        self._lines, self._events = lines, RecordWriter(events)
        self._emit(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, row: MetricsRow) -> None:
        """Append a step's row. A value that is not finite is written as null."""
        finite = _finite(row)
        self._lines.write(json.dumps(finite).encode() + b"\n")
        self._lines.flush()
        self.plot(finite)

    def plot(self, row: MetricsRow) -> None:
        """Write a row for TensorBoard alone."""
        values = [
            Summary.Value(tag=tag(name), simple_value=value)
            for name, value in row.items()
            if name != "step" and value is not None
        ]
        self._emit(Event(wall_time=time.time(), step=row["step"], summary=Summary(value=values)))

    def sync(self) -> None:
        """Put the rows on the disk before a checkpoint, which must never be ahead of them."""
        os.fsync(self._lines.fileno())

    def _emit(self, event: Event) -> None:
        self._events.write(event.SerializeToString())
        self._events.flush()


@contextmanager
def recording(run: Path, step: int, first: MetricsRow) -> Iterator[Metrics]:
    """Open the metrics, rewound to `step`. `first` is step 0's row, which has a file of its own."""
    path, board = run / "metrics.jsonl", run / "tensorboard"
    first, rows = _finite(first), list(rows_through(run, step))
    storage.write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    storage.write_text(run / "before.jsonl", json.dumps(first) + "\n" if len(first) > 1 else "")
    storage.remove(board)
    board.mkdir()
    events_path = board / f"events.out.tfevents.{int(time.time())}.tunesmith"
    with path.open("ab") as lines, events_path.open("wb") as events:
        metrics = Metrics(lines, events)
        for row in [first, *rows]:
            metrics.plot(row)
        yield metrics


def before(run: Path) -> list[MetricsRow]:
    """The held-out figures from before training, as a row of step 0, if there are any yet."""
    with suppress(OSError, ValueError):
        return [json.loads((run / "before.jsonl").read_bytes())]
    return []


def rows_through(run: Path, step: int) -> Iterator[MetricsRow]:
    """The rows of a run's `metrics.jsonl`, up to and including `step`."""
    return (row for row in Tail().new_rows(run) if (row["step"] or 0) <= step)


class Tail:
    """Reads the rows that are added to a run's `metrics.jsonl`. After a rewind, all come again."""

    def __init__(self) -> None:
        self._read, self._last_line = 0, b""

    def new_rows(self, run: Path) -> Iterator[MetricsRow]:
        """The whole rows that have been written since the last call."""
        with suppress(OSError), (run / "metrics.jsonl").open("rb") as file:
            file.seek(self._read - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._read, self._last_line = file.seek(0), b""
            for line in file:
                if not line.endswith(b"\n"):  # it is being written, or its writer was killed
                    break
                self._read, self._last_line = self._read + len(line), line
                with suppress(ValueError):
                    yield json.loads(line)


def named_losses(figures: Figures) -> dict[str, float]:
    """The loss of each named held-out set."""
    return {key.partition("/")[2]: v for key, v in figures.items() if key.startswith("eval_loss/")}


def task_scores(figures: Figures) -> dict[str, dict[str, float]]:
    """The metrics of each benchmark task."""
    scores: dict[str, dict[str, float]] = {}
    for key, value in figures.items():
        if key.startswith("tasks/"):
            _, task, metric = key.split("/", 2)
            scores.setdefault(task, {})[metric] = value
    return scores


def tag(name: str) -> str:
    """A figure's name in a dashboard, which groups them by what precedes the slash."""
    if name.startswith("eval_"):
        return f"eval/{name.removeprefix('eval_')}"
    return name if "/" in name else f"train/{name}"


def _finite(row: MetricsRow) -> MetricsRow:
    return {k: v if v is not None and math.isfinite(v) else None for k, v in row.items()}
