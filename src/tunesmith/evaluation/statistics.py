"""Confidence intervals and paired tests. All are at 95%, and give the same figures every time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LEVEL = 0.05
_Z = 1.959964
_RESAMPLES = 2000
_VALUES_AT_ONCE = 2**20

Interval = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Difference:
    """How much higher the second model scores than the first, on the same rows."""

    change: float
    low: float
    high: float
    p: float  # two-sided: the chance of so large a change if the two were alike
    rows: int

    @property
    def is_higher(self) -> bool:
        return self.p < LEVEL and self.change > 0

    @property
    def is_lower(self) -> bool:
        return self.p < LEVEL and self.change < 0


def interval(values: Sequence[float]) -> Interval:
    """The interval of a mean: Wilson's for right and wrong, and otherwise by the bootstrap."""
    x, n = np.array(values, float), len(values)
    if not np.isin(x, (0, 1)).all():
        return _bootstrap(x, np.ones(n))
    mean, pull = float(x.mean()), _Z**2 / n
    half = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    low, high = ((mean + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1))
    return max(0.0, min(low, mean)), min(1.0, max(high, mean))


def paired(
    first: Sequence[float], second: Sequence[float], sizes: Sequence[float] | None = None
) -> Difference:
    """Compare two models' scores of the same rows. With `sizes`, each is a sum over that many.

    The test flips the signs of the rows' differences. For right and wrong it is exact McNemar.
    """
    changes = np.array(second, float) - np.array(first, float)
    weights = np.ones(len(changes)) if sizes is None else np.array(sizes, float)
    change = float(changes.sum() / weights.sum())
    return Difference(change, *_bootstrap(changes, weights), _sign_flips(changes), len(changes))


def resamples(rows: int, count: int = _RESAMPLES) -> Iterator[NDArray[np.int64]]:
    """Bootstrap draws of row numbers, as [draws, rows], some at a time."""
    random, at_once = np.random.default_rng(0), max(1, _VALUES_AT_ONCE // rows)
    for done in range(0, count, at_once):
        yield random.integers(rows, size=(min(at_once, count - done), rows))


def central(values: Sequence[float] | NDArray[np.float64]) -> Interval:
    """The range of the middle 95% of `values`."""
    low, high = np.quantile(values, [LEVEL / 2, 1 - LEVEL / 2])
    return float(low), float(high)


def _bootstrap(sums: NDArray[np.float64], sizes: NDArray[np.float64]) -> Interval:
    means = [sums[draw].sum(1) / sizes[draw].sum(1) for draw in resamples(len(sums))]
    return central(np.concatenate(means))


def _sign_flips(changes: NDArray[np.float64]) -> float:
    changes = changes[changes != 0]
    n = len(changes)
    if len(np.unique(abs(changes))) <= 1:
        fewer = min(int((changes > 0).sum()), int((changes < 0).sum()))
        ways = total = 1
        for k in range(fewer):
            ways = ways * (n - k) // (k + 1)
            total += ways
        return min(1.0, 2 * total / (1 << n))
    random, at_once, as_large = np.random.default_rng(0), max(1, _VALUES_AT_ONCE // n), 0
    for done in range(0, _RESAMPLES, at_once):
        signs = random.choice([-1.0, 1.0], (min(at_once, _RESAMPLES - done), n))
        as_large += int((abs(signs @ changes) >= abs(changes.sum()) * (1 - 1e-9)).sum())
    return max((as_large + 1) / (_RESAMPLES + 1), 2.0 ** (1 - n))
