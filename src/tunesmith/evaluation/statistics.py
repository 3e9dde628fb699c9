"""Confidence intervals and paired tests. All are at 95%, and give the same figures every time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

LEVEL = 0.05
_Z = 1.959964
_RESAMPLES, _SUBSETS = 2000, 4000
_VALUES_AT_ONCE = 2**20
_ROUNDING = 1e-9

Interval = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Difference:
    """How much higher the second model scores than the first, on the same rows."""

    change: float
    low: float
    high: float
    p: float  # two-sided: the chance of so large a change if the two were alike
    rows: int

    @classmethod
    def from_json(cls, values: Mapping[str, Any] | None) -> Self | None:
        return cls(**values) if values else None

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
        return central(np.concatenate([x[draw].mean(1) for draw in resamples(n)]))
    mean, pull = float(x.mean()), _Z**2 / n
    half = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    low, high = ((mean + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1))
    return max(0.0, min(low, mean)), min(1.0, max(high, mean))


def paired(
    first: Sequence[float], second: Sequence[float], sizes: Sequence[float] | None = None
) -> Difference:
    """Compare two models' scores of the same rows. With `sizes`, each is a sum over that many.

    The test flips the signs of the rows' differences. For right and wrong it is exact McNemar.
    The interval comes from the same test, and so leaves zero out only if that is significant.
    """
    changes = np.array(second, float) - np.array(first, float)
    weights = np.ones(len(changes)) if sizes is None else np.array(sizes, float)
    is_scored = ~np.isnan(changes)  # a reward may leave a reply unscored
    changes, weights = changes[is_scored], weights[is_scored]
    if not len(changes):
        return Difference(0.0, 0.0, 0.0, 1.0, 0)
    change = float(changes.sum() / weights.sum())
    means, moved = _subset_means(changes, weights), changes[changes != 0]
    if len(np.unique(abs(moved))) <= 1:
        p = _sign_test(moved)
    else:
        beyond = _SUBSETS - int((means * np.sign(change) > _ROUNDING * abs(change)).sum())
        p = min(1.0, max(2 * (beyond + 1) / (_SUBSETS + 1), 2.0 ** (1 - len(moved))))
    low, high = central(means[~np.isnan(means)])
    # At zero itself the p-value decides, which is exact where the quantiles are only sampled.
    if p >= LEVEL:
        low, high = min(low, 0.0), max(high, 0.0)
    elif change > 0:
        low = max(low, float(means[means > 0].min()))
    else:
        high = min(high, float(means[means < 0].max()))
    return Difference(change, min(low, change), max(high, change), p, len(changes))


def resamples(rows: int, count: int = _RESAMPLES) -> Iterator[NDArray[np.int64]]:
    """Bootstrap draws of row numbers, as [draws, rows], some at a time."""
    random, at_once = np.random.default_rng(0), max(1, _VALUES_AT_ONCE // rows)
    for done in range(0, count, at_once):
        yield random.integers(rows, size=(min(at_once, count - done), rows))


def central(values: Sequence[float] | NDArray[np.float64]) -> Interval:
    """The range of the middle 95% of `values`."""
    low, high = np.quantile(values, [LEVEL / 2, 1 - LEVEL / 2])
    return float(low), float(high)


def _subset_means(sums: NDArray[np.float64], sizes: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mean of each of many random subsets of the rows, which is NaN for an empty one.

    Flipping a subset's signs raises the total exactly when that subset's mean is negative. So these
    give both the test and, by their quantiles, every change that it would not reject (Hartigan,
    1969).
    """
    random, at_once, means = np.random.default_rng(0), max(1, _VALUES_AT_ONCE // len(sums)), []
    for done in range(0, _SUBSETS, at_once):
        flips = random.integers(2, size=(min(at_once, _SUBSETS - done), len(sums))).astype(float)
        with np.errstate(invalid="ignore"):
            means.append(flips @ sums / (flips @ sizes))
    return np.concatenate(means)


def _sign_test(changes: NDArray[np.float64]) -> float:
    """The exact p-value for changes that all have one size, from the binomial distribution."""
    n, fewer = len(changes), min(int((changes > 0).sum()), int((changes < 0).sum()))
    ways = total = 1
    for k in range(fewer):
        ways = ways * (n - k) // (k + 1)
        total += ways
    return min(1.0, 2 * total / (1 << n))
