"""Progress of long tasks, sent as log records so that no layer needs to know what displays it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

log = logging.getLogger(__name__)

_is_hidden = ContextVar("is_hidden", default=False)


@dataclass(slots=True, eq=False)
class Task:
    """The state of one progress bar. `total` is None if it is not known."""

    name: str
    total: int | None
    done: int = 0
    batch: int = 1  # units that are worked on together, so that fewer show no pace
    detail: str = ""
    finished: bool = False
    _initial_done: int = field(init=False)
    _start_time: float = field(init=False, default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self._initial_done = self.done

    def advance(self, amount: int = 1, detail: str = "") -> None:
        """Count `amount` more units as done, and show `detail` beside the bar."""
        self.done += amount
        self.detail = detail
        _show(self)

    def finish(self) -> None:
        """Take the bar away."""
        self.finished = True
        _show(self)

    @property
    def seconds_left(self) -> float | None:
        """The estimated time to completion, or None until there is a pace to go by."""
        if self.total is None or self.done < self._initial_done + self.batch:
            return None
        pace = (time.monotonic() - self._start_time) / (self.done - self._initial_done)
        return pace * (self.total - self.done)


def rough(seconds: float) -> str:
    """A duration as text, with no more digits than an estimate deserves."""
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.{0 if seconds >= 10 else 1}f} seconds"


@contextmanager
def task(name: str, total: int | None = None, done: int = 0, batch: int = 1) -> Iterator[Task]:
    """A context that reports a task's progress, starting from `done`, and marks it finished."""
    running = Task(name, total, done, batch)
    _show(running)
    try:
        yield running
    finally:
        running.finish()


@contextmanager
def hidden() -> Iterator[None]:
    """A context in which this thread's tasks report no progress, for work in the background."""
    token = _is_hidden.set(True)
    try:
        yield
    finally:
        _is_hidden.reset(token)


def _show(running: Task) -> None:
    if not _is_hidden.get():
        log.debug(running)
