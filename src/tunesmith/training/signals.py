"""Ctrl-C, SIGTERM and SIGHUP, put off until the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tunesmith.backends.world import SINGLE, World
from tunesmith.errors import Interrupted


@dataclass(frozen=True, slots=True)
class StopSignal:
    """A request to stop, and the places at which a run can honour it."""

    world: World = SINGLE
    event: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        """Raise Interrupted before a pack, if there is no other worker to wait for this one."""
        if self.world.size == 1 and self.event.is_set():
            raise Interrupted

    def check_together(self) -> None:
        """Raise Interrupted between two steps, on every worker, if any was asked to stop."""
        if self.world.size > 1 and self.world.any(self.event.is_set()):
            raise Interrupted


@contextmanager
def deferred(stop: threading.Event) -> Iterator[None]:
    """Within the block, a signal only sets `stop`. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        stop.set()

    previous = {number: signal.signal(number, note) for number in _signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():  # others may set no handlers
        return []
    hangup = getattr(signal, "SIGHUP", None)  # Windows has none, and `nohup` ignores it
    if hangup and signal.getsignal(hangup) == signal.SIG_IGN:
        hangup = None
    ctrl_break = getattr(signal, "SIGBREAK", None)  # how one Windows program stops another
    return [signal.SIGINT, signal.SIGTERM, *(number for number in (hangup, ctrl_break) if number)]
