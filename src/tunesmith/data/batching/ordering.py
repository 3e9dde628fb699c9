"""The train/eval split, dataset mixing and shuffling, as pure functions of the seed."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunesmith.data.code.languages import is_code
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.examples import Example
from tunesmith.errors import ConfigError

log = logging.getLogger(__name__)

Numbers = NDArray[np.int64]

FEWEST_HELD_OUT = 8  # for a verdict. Of six rows, all would have to improve to pass a paired test.

_MOST_REPEATS = 10_000
_HELD_OUT_OF_A_CLASS = 5
_known_classes: WeakKeyDictionary[TokenStore, NDArray[np.uint64]] = WeakKeyDictionary()
_warned: WeakKeyDictionary[TokenStore, set[str]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Subset:
    """Some of a store's examples."""

    store: TokenStore
    numbers: Numbers

    @classmethod
    def whole(cls, store: TokenStore) -> "Subset":
        return cls(store, np.arange(len(store)))

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def tokens(self) -> int:
        return int(self.store.column("tokens")[self.numbers].sum())

    @property
    def longest(self) -> int:
        """The length of the longest sequence."""
        if not len(self):
            return 0
        firsts = np.concatenate([[0], self.store.column("end")[:-1]])
        return int(np.maximum.reduceat(self.store.lengths, firsts)[self.numbers].max())

    def by_label(self) -> dict[str, "Subset"]:
        """Return the examples of each named evaluation set, and the others under ""."""
        labels = np.array([report.label for report in self.store.files])
        of_each = labels[self.store.column("file")[self.numbers]]
        names = dict.fromkeys(of_each.tolist())
        return {name: Subset(self.store, self.numbers[of_each == name]) for name in names}

    def capped(self, most: int, seed: int) -> "Subset":
        """Return a random sample of at most `most` examples from each named set."""
        sets = self.by_label().values()
        drawn = [one.numbers[shuffled(len(one), seed)[:most]] for one in sets]
        return Subset(self.store, np.sort(np.concatenate([self.numbers[:0], *drawn])))

    def take(self, places: Numbers | slice) -> list[Example]:
        return [self.store[number] for number in self.numbers[places].tolist()]


def split(
    store: TokenStore, fraction: float, seed: int, stratify: bool = False, seen: ArrayLike = ()
) -> tuple[Subset, Subset]:
    """Return the examples to train on and those to hold out. Duplicates stay on one side.

    An example whose `content` is among `seen` is never held out.
    """
    wanted = max(1, round(fraction * len(store))) if fraction else 0
    content, group = store.column("content"), store.column("group")
    held = np.zeros(len(store), bool)
    if wanted:
        are_files = store.is_code and len(np.unique(group)) > 1
        held = _whole_files(store, wanted, seed) if are_files else _whole_rows(group, wanted, seed)
        if stratify:
            held = np.isin(group, group[_from_each_class(store, wanted, seed)])
        elif held.sum() < wanted / 2 and not are_files:
            # The rows are too large, as a lone document is: take the tail of the largest.
            names, sizes = np.unique(group, return_counts=True)
            largest = np.flatnonzero(group == names[sizes.argmax()])
            tokens = store.examples["tokens"][largest]
            ends_in_a_stub = len(largest) > 2 and tokens[-1] < tokens[0] / 4
            held[largest[-max(wanted - held.sum(), 1 + ends_in_a_stub) :]] = True
        held = np.isin(content, content[held]) & ~np.isin(content, seen)
    if wanted and held.all():
        held = content != content[0]
        outcome = f"{held.sum():,} of {len(held):,} are" if held.any() else "none is"
        _warn_once(
            store, f"eval_fraction would leave no example to train on, so {outcome} held out."
        )
    return Subset(store, np.flatnonzero(~held)), Subset(store, np.flatnonzero(held))


def class_sizes(store: TokenStore) -> list[int]:
    """For each distinct answer, the number of distinct examples that have it."""
    firsts = np.unique(store.column("content"), return_index=True)[1]
    return list(np.unique(_classes(store)[firsts], return_counts=True)[1].tolist())


def one_of_each_class(store: TokenStore) -> Subset:
    """The first example with each distinct answer."""
    return Subset(store, np.sort(np.unique(_classes(store), return_index=True)[1]))


def least_held_out(class_size: Any) -> Any:
    """How many of a class to hold out at least: five, or a quarter of a smaller class."""
    return np.minimum(_HELD_OUT_OF_A_CLASS, class_size // 4)


def mix(examples: Subset, weights: Sequence[float], seed: int) -> Subset:
    """Mix datasets in the ratio of `weights` by upsampling, so that no example is left out."""
    parts = np.array([report.part for report in examples.store.files])
    of_part = parts[examples.store.column("file")[examples.numbers]]
    groups = [examples.numbers[of_part == part] for part in range(len(weights))]
    scale = max(len(group) / weight for group, weight in zip(groups, weights, strict=True))
    mixed, places = [], []
    for part, (group, weight) in enumerate(zip(groups, weights, strict=True), 1):
        if not len(group):
            problem = f"DATA {part} has no example left to train on, so its weight does nothing."
            _warn_once(examples.store, problem)
            continue
        if not weight * scale <= _MOST_REPEATS * len(group) + 0.5:  # it may be infinite, or NaN
            raise ConfigError(
                f"These weights would repeat {len(group):,} examples more than "
                f"{_MOST_REPEATS:,} times in each epoch.",
                f"Give DATA {part} a smaller weight, or the others larger ones.",
            )
        wanted = max(len(group), round(weight * scale))
        whole, rest = divmod(wanted, len(group))
        extra = _scramble(group.astype(np.uint64), seed).argsort(kind="stable")[:rest]
        mixed += [*[group] * whole, group[np.sort(extra)]]
        places.append((np.arange(wanted) + 0.5) / wanted)  # so that file order mixes them too
    order = np.concatenate(places).argsort(kind="stable")
    return Subset(examples.store, np.concatenate(mixed)[order])


def steps_per_epoch(examples: int, batch_size: int) -> int:
    return math.ceil(examples / batch_size)


def places_in_step(step: int, examples: int, batch_size: int, seed: int | None) -> Numbers:
    """Return the indices of a step's batch. Steps count from 1, and no seed means file order."""
    epoch, index = divmod(step - 1, steps_per_epoch(examples, batch_size))
    return _order(examples, seed, epoch)[index * batch_size : (index + 1) * batch_size]


def shuffled(count: int, seed: int | None, draw: int = 0) -> Numbers:
    """Return a permutation that is independent of every epoch's."""
    return _order.__wrapped__(count, seed, 2**32 + draw)  # without evicting the epoch's order


@lru_cache(maxsize=1)
def _order(examples: int, seed: int | None, epoch: int) -> Numbers:
    if seed is None:
        return np.arange(examples)
    return _scramble(np.arange(examples, dtype=np.uint64), seed, epoch).argsort(kind="stable")


def _warn_once(store: TokenStore, message: str) -> None:
    """Log a warning about a store once, though a command divides it several times."""
    if message not in (messages := _warned.setdefault(store, set())):
        messages.add(message)
        log.warning(message)


def _whole_rows(group: NDArray[np.uint64], wanted: int, seed: int) -> NDArray[np.bool_]:
    """Hold out random rows, each with all its examples, up to `wanted` examples."""
    names, sizes = np.unique(group, return_counts=True)
    chosen = []
    for index in _scramble(names, seed).argsort(kind="stable"):
        if sizes[index] <= wanted:
            chosen.append(index)
            wanted -= sizes[index]
        if not wanted:
            break
    return np.isin(group, names[chosen])


def _classes(store: TokenStore) -> NDArray[np.uint64]:
    """For each example, a hash of its trained tokens."""
    if store not in _known_classes:
        hashes = [np.empty(0, np.uint64)]
        for ids, trained, _, examples, _ in store.blocks():
            starts, counted = np.cumsum(examples["tokens"]) - examples["tokens"], np.cumsum(trained)
            places = counted - np.repeat(counted[starts], examples["tokens"])
            tokens = _scramble(ids.astype(np.uint64) << np.uint64(32) | places.astype(np.uint64), 0)
            hashes.append(np.add.reduceat(tokens * trained, starts))
        _known_classes[store] = np.concatenate(hashes)
    return _known_classes[store]


def _from_each_class(store: TokenStore, wanted: int, seed: int) -> Numbers:
    """A stratified sample: a few of every class, and then more of the larger ones."""
    contents, firsts = np.unique(store.column("content"), return_index=True)
    _, classes, sizes = np.unique(_classes(store)[firsts], return_inverse=True, return_counts=True)
    draws = _scramble(contents, seed)
    order = np.lexsort((draws, classes))
    size = sizes[classes[order]]
    rank = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[classes[order]]
    urgency = np.where(rank < least_held_out(size), rank - _HELD_OUT_OF_A_CLASS, (rank + 1) / size)
    return firsts[order][np.lexsort((draws[order], urgency))[:wanted]]


def _whole_files(store: TokenStore, wanted: int, seed: int) -> NDArray[np.bool_]:
    """Hold out whole source files, never a README or a config; the smallest if none fits."""
    group, files = store.column("group"), store.column("file")
    is_proper = np.array([is_code(report.name) for report in store.files])[files]
    eligible = group[is_proper] if is_proper.any() else group
    names, sizes = np.unique(eligible, return_counts=True)
    chosen = eligible[_whole_rows(eligible, wanted, seed)]
    return np.isin(group, chosen if len(chosen) else names[sizes.argmin()])


def _scramble(values: NDArray[np.uint64], *keys: int) -> NDArray[np.uint64]:
    """Hash with SplitMix64, since numpy does not keep its generators stable across versions."""
    for key in keys:
        values = (values ^ np.uint64(key)) + np.uint64(0x9E3779B97F4A7C15)
        values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
        values = values ^ (values >> np.uint64(31))
    return values
