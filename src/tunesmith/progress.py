"""Progress of long tasks, sent as log records so that no layer needs to know what displays it."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_is_hidden = ContextVar("is_hidden", default=False)


class ProgressTask:
    """The state of one progress bar. `total` is None if it is not known."""

    def __init__(self, name: str, total: int | None, done: int = 0, batch: int = 1) -> None:
        self.name, self.total, self.done = name, total, done
        self.detail, self.finished = "", False
        self._batch = batch  # units that are worked on together, so that fewer show no pace
        self._initial_done, self._start_time = done, time.monotonic()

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
        if self.total is None or self.done < self._initial_done + self._batch:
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
def task(
    name: str, total: int | None = None, done: int = 0, batch: int = 1
) -> Iterator[ProgressTask]:
    """Show a progress bar during the block, starting from `done`."""
    running = ProgressTask(name, total, done, batch)
    _show(running)
    try:
        yield running
    finally:
        running.finish()


def track(name: str, items: Collection[T]) -> Iterator[T]:
    """Yield the items, under a progress bar that counts them."""
    with task(name, len(items)) as running:
        for item in items:
            yield item
            running.advance()


@contextmanager
def hidden() -> Iterator[None]:
    """Show no progress bars for this thread during the block."""
    token = _is_hidden.set(True)
    try:
        yield
    finally:
        _is_hidden.reset(token)


def _show(running: ProgressTask) -> None:
    if not _is_hidden.get():
        log.debug(running)
