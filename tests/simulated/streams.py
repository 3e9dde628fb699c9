"""CUDA's streams and events, as vector clocks.

Simulated work is done at once. The clocks record what a real device would guarantee to be finished,
so that `memory.Block` can refuse an access whose result would depend on timing.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from tests.simulated import counts

Clock = dict["Stream", int]  # for each stream, how many of its launches are known to be finished

_WAIT_MESSAGE = "called a synchronizing CUDA operation"

host_clock: Clock = {}
_streams: list["Stream"] = []


class CaptureError(RuntimeError):
    """Something that CUDA does not permit while a graph is captured."""


class SyncDebugMode:
    """`torch.cuda.set_sync_debug_mode`, which holds for every thread."""

    level = 0

    @classmethod
    def set(cls, mode: int | str) -> None:
        cls.level = mode if isinstance(mode, int) else ["default", "warn", "error"].index(mode)


def _advance(clock: Clock, other: Clock) -> None:
    for stream, launches in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), launches)


class Stream:
    """`torch.cuda.Stream`."""

    def __init__(self, device=None, priority=0):
        self.device = device
        self.clock: Clock = {self: 0}
        self.capture = None  # the `graphs.CUDAGraph` that takes this stream's launches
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
    for stream in _streams:
        if stream.capture and (stream is current_stream() or stream.capture.mode == "global"):
            refuse_capture(f"the host waits for {reason}", stream)
    if SyncDebugMode.level and reason not in ("synchronize", "Event.synchronize"):  # as in torch
        if SyncDebugMode.level == 2:
            raise RuntimeError(_WAIT_MESSAGE)
        warnings.warn(_WAIT_MESSAGE, stacklevel=2)
    counts.add(reason, host_waits=1)
    _advance(host_clock, current_stream().clock if clock is None else clock)


def refuse_capture(reason: str, stream: Stream | None = None) -> None:
    """Raise, and break the stream's capture for good."""
    (stream or current_stream()).capture.fault = fault = f"{reason} at {counts.source_line()}"
    raise CaptureError(f"Not permitted while a stream is capturing: {fault}.")


def synchronize(device=None) -> None:
    """`torch.cuda.synchronize`."""
    host_waits("synchronize", {stream: stream.clock[stream] for stream in _streams})
