"""Progress of long tasks. It travels as log records, so no layer needs to know who is watching."""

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
    name: str
    total: int | None
    done: int = 0
    detail: str = ""
    finished: bool = False
    _head_start: int = field(init=False)
    _began: float = field(init=False, default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self._head_start = self.done

    def advance(self, amount: int = 1, detail: str = "") -> None:
        self.done += amount
        self.detail = detail
        _show(self)

    @property
    def seconds_left(self) -> float | None:
        if self.total is None or self.done == self._head_start:
            return None
        pace = (time.monotonic() - self._began) / (self.done - self._head_start)
        return pace * (self.total - self.done)


def rough(seconds: float) -> str:
    """A duration with no more digits than an estimate deserves."""
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.{0 if seconds >= 10 else 1}f} seconds"


@contextmanager
def task(name: str, total: int | None = None, done: int = 0) -> Iterator[Task]:
    running = Task(name, total, done)
    _show(running)
    try:
        yield running
    finally:
        running.finished = True
        _show(running)


@contextmanager
def hidden() -> Iterator[None]:
    """For a thread that works in the background."""
    token = _is_hidden.set(True)
    try:
        yield
    finally:
        _is_hidden.reset(token)


def _show(running: Task) -> None:
    if not _is_hidden.get():
        log.debug(running)
