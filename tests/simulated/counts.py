"""Counts of what the device is asked to do, by source line."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import tunesmith

_SOURCE = str(Path(tunesmith.__file__).parent)


class Site(NamedTuple):
    """An operation, and the innermost line of tunesmith that led to it."""

    line: str  # such as "ops/loss.py:20". Autograd's own nodes count at the call to `backward`.
    operation: str


@dataclass(slots=True)
class Counts:
    """What happened in one `counted` block. `counts.launches.total()` sums over the sites.

    A launch is a Triton kernel, a copy, or an ATen operation that is neither a view nor only an
    allocation. Its bytes are those of the tensors that it reads plus those that it writes.
    """

    launches: Counter[Site] = field(default_factory=Counter)
    elementwise_bytes: Counter[Site] = field(default_factory=Counter)
    matmul_bytes: Counter[Site] = field(default_factory=Counter)  # attention's too
    transferred_bytes: Counter[Site] = field(default_factory=Counter)  # to or from the host
    compute_stream_transfers: Counter[Site] = field(default_factory=Counter)  # of those bytes
    host_waits: Counter[Site] = field(default_factory=Counter)
    graphs: set[tuple] = field(default_factory=set)  # each operation with its inputs' shapes
    peak_bytes: int = 0  # allocated on the device
    peak_pinned_bytes: int = 0  # on the host, with each block rounded up to a power of two


active: list[Counts] = []


@contextmanager
def counted() -> Iterator[Counts]:
    """Count the device's work inside the block, on every thread."""
    active.append(Counts())
    try:
        yield active[-1]
    finally:
        active.pop()


def add(operation: str, **amounts: int) -> None:
    """Add to the named counters of every block that is open."""
    if active:
        site = Site(source_line(), operation)
        for counts in active:
            for name, amount in amounts.items():
                getattr(counts, name)[site] += amount


def source_line() -> str:
    """The innermost line of tunesmith on the stack."""
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_SOURCE):
        frame = frame.f_back
    if frame is None:
        return "outside tunesmith"
    return f"{frame.f_code.co_filename[len(_SOURCE) + 1 :]}:{frame.f_lineno}"
