"""CUDA's streams and events, as vector clocks.

Simulated work is done at once. The clocks record what a real device would guarantee to be finished,
so that `memory.Block` can refuse an access whose result would depend on timing.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from tests.simulated import counts

Clock = dict["Stream", int]  # for each stream, how many of its launches are known to be finished

host_clock: Clock = {}
_streams: list["Stream"] = []


def _advance(clock: Clock, other: Clock) -> None:
    for stream, launches in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), launches)


class Stream:
    """`torch.cuda.Stream`."""

    def __init__(self, device=None, priority=0):
        self.clock: Clock = {self: 0}
        _streams.append(self)

    def follows(self, other: "Stream", launch: int) -> bool:
        """Whether work queued here now would start after that launch on `other` has finished."""
        return launch <= max(self.clock.get(other, 0), host_clock.get(other, 0))

    def wait_stream(self, other):
        _advance(self.clock, other.clock)

    def wait_event(self, event):
        _advance(self.clock, event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        host_waits("Stream.synchronize", self.clock)


class Event:
    """`torch.cuda.Event`. Its times are the host's."""

    def __init__(self, enable_timing=False, blocking=False, device=None):
        self.clock: Clock = {}

    def record(self, stream=None):
        self.clock, self.time = dict((stream or current_stream()).clock), perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """True only when the host has waited for it: the device is as far behind as it may be."""
        return all(n <= host_clock.get(stream, 0) for stream, n in self.clock.items())

    def synchronize(self):
        host_waits("Event.synchronize", self.clock)

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


COMPUTE_STREAM = Stream()


class _Current(threading.local):
    stream = COMPUTE_STREAM


_current = _Current()


def current_stream(device=None) -> Stream:
    return _current.stream


@contextmanager
def use_stream(stream: Stream | None) -> Iterator[None]:
    """`torch.cuda.stream`."""
    before = _current.stream
    _current.stream = stream or before
    try:
        yield
    finally:
        _current.stream = before


def host_waits(reason: str, clock: Clock | None = None) -> None:
    """Block the host until `clock`, or until the current stream is idle."""
    counts.add(reason, host_waits=1)
    _advance(host_clock, current_stream().clock if clock is None else clock)


def synchronize(device=None) -> None:
    """`torch.cuda.synchronize`."""
    host_waits("synchronize", {stream: stream.clock[stream] for stream in _streams})
