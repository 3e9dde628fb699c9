"""Sample packing: from examples to packs, and from a step's number to its batch."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, zip_longest

import numpy as np

from tunesmith.backends.world import SINGLE, World
from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Subset, places_in_step, steps_per_epoch
from tunesmith.data.tokenize.examples import Example, is_pair
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import Role, TokenSequence

_WORTH_SHARING = 1 / 16  # of a pack: what computing the prefix again would add to the next one
_EVALUATION_WINDOW = 256  # examples that are sorted and packed together
_TARGET_COST = 0.25  # of a token's cost: the output head, which only trained tokens go through
_KEY_COST = 1 / 2000  # of a token's cost: attending to one more key


@dataclass(frozen=True, slots=True)
class Packer:
    """Packs examples without padding, so that those with a common prefix compute it once."""

    budget: int  # tokens in a pack. A longer sequence is packed alone, as every one is at 0.
    thresholds: tuple[int, ...] = ()  # lengths past which RoPE changes, which no pack may span
    enough: int | None = None  # tokens past which a pack grows only to share a prefix
    longest: float = math.inf  # tokens past which a sequence's last token is only a label
    world: World = SINGLE  # the examples are divided among its workers
    in_step: bool = False  # under FSDP, every worker must run the same number of passes
    lanes: int = 0  # if set, each pack holds the work of this many chips side by side
    # An inherited token costs no matmul, only a copy of its key and value: this part of the memory
    # of a token that is computed.
    inherited_share: float = 1 / 16

    def pack(self, examples: Iterable[Example]) -> list[Pack]:
        """This worker's packs of its share of the examples."""
        if self.lanes:
            lanes = [self.group(share) for share in divide(list(examples), self.lanes)]
            return [self._side_by_side(list(filter(None, row))) for row in zip_longest(*lanes)]
        shares = divide(list(examples), self.world.size)
        packs = [Pack.of(group, self.longest) for group in self.group(shares[self.world.rank])]
        if not self.in_step:
            return packs
        most = max(len(self.group(share)) for share in shares)
        return packs + [Pack.empty()] * (most - len(packs))

    def group(self, sequences: Iterable[TokenSequence]) -> list[list[TokenSequence]]:
        """The sequences of each pack."""
        # In sorted order, each sequence follows the one that it shares the longest prefix with.
        units = sorted(
            self._units(sequences), key=lambda u: (self._regime(u[0]), u[0].ids.tobytes())
        )
        groups: list[list[TokenSequence]] = []
        size = 0.0
        for unit in units:
            if groups and self._regime(last := groups[-1][-1]) == self._regime(unit[0]):
                size, fits = self.with_another(size, self._cost(unit), unit[0].shared_with(last))
                if fits:
                    groups[-1] += unit
                    continue
            groups.append(list(unit))
            size = self._cost(unit)
        return groups

    def with_another(self, size: float, length: float, shared: int) -> tuple[float, bool]:
        """A pack's size with one more sequence, and whether it still fits."""
        size += length - shared * (1 - self.inherited_share)
        return size, size <= self._limit(shared)

    def keeps_together(self, pair: Example) -> bool:
        """Whether both answers of a preference pair go into one pack, as they do if they fit."""
        return self._cost(pair) <= self.budget and self._regime(pair[0]) == self._regime(pair[1])

    def limited_to(self, budget: int) -> "Packer":
        """A packer with another budget, unless this one gives each sequence its own pack."""
        return replace(self, budget=budget) if self.budget else self

    def pack_all(self, subset: Subset) -> Iterator[Pack]:
        """This worker's packs of a whole evaluation set."""
        for start in range(0, len(subset), _EVALUATION_WINDOW):
            yield from self.pack(subset.take(slice(start, start + _EVALUATION_WINDOW)))

    def _units(self, sequences: Iterable[TokenSequence]) -> list[Example]:
        """Group the sequences that must share a pack: the two answers of a preference pair."""
        units: list[Example] = []
        for sequence in sequences:
            pair = (*units[-1], sequence) if units and sequence.role is Role.REJECTED else ()
            if is_pair(pair) and pair[0].example == sequence.example and self.keeps_together(pair):
                units[-1] = pair
            else:
                units.append((sequence,))
        return units

    def _side_by_side(self, groups: list[list[TokenSequence]]) -> Pack:
        lanes = tuple(Pack.of(group, self.longest) for group in groups)
        return replace(Pack.of([s for group in groups for s in group], self.longest), lanes=lanes)

    def _limit(self, shared: int) -> int:
        if self.enough is None or shared > self.enough * _WORTH_SHARING:
            return self.budget
        return min(self.budget, self.enough)

    def _regime(self, sequence: TokenSequence) -> int:
        """The number of RoPE thresholds that the sequence is past."""
        return bisect_left(self.thresholds, len(sequence) - (len(sequence) > self.longest))

    def _cost(self, unit: Example) -> float:
        """The tokens that sequences count against the budget, if each inherits from the last."""
        shared = sum(later.shared_with(earlier) for earlier, later in pairwise(unit))
        return sum(map(len, unit)) - shared * (1 - self.inherited_share)


def divide(examples: Sequence[Example], workers: int) -> list[list[TokenSequence]]:
    """One share for each worker, of nearly equal cost: largest first, to the least loaded."""
    if workers == 1:
        return [[sequence for example in examples for sequence in example]]
    shares: list[list[TokenSequence]] = [[] for _ in range(workers)]
    loads = [(0.0, worker) for worker in range(workers)]
    for example in sorted(examples, key=lambda example: -sum(map(len, example))):
        load, worker = loads[0]
        for sequence in example:
            shared = max(map(sequence.shared_with, shares[worker][-8:]), default=0)
            load += len(sequence) - shared + _TARGET_COST * np.count_nonzero(sequence.trained)
            load += _KEY_COST * (len(sequence) ** 2 - shared**2) / 2
            shares[worker].append(sequence)
        heapq.heapreplace(loads, (load, worker))
    return shares


def weight_of(pack: Pack, inherited_share: float = 1 / 16) -> int:
    """What the pack counts against the budget of a packer that has this `inherited_share`."""
    return math.ceil(len(pack.ids) + (len(pack.lineage) - len(pack.ids)) * inherited_share)


@dataclass(frozen=True, slots=True)
class Batch:
    """One optimizer step's examples over all workers, and the packer that divides them.

    An example is a tuple of sequences: usually one, or a pair's chosen and rejected answers.
    """

    step: int
    examples: Sequence[Example]
    tokens: int  # as the user counts them: a shared prefix once for each example that has it
    trained_tokens: int
    packer: Packer
    metrics: Mapping[str, float] = field(default_factory=dict)  # from the objective's `prepare`

    @classmethod
    def of(cls, step: int, examples: Sequence[Example], packer: Packer) -> "Batch":
        """Count the tokens in the examples of a step."""
        sequences = [sequence for example in examples for sequence in example]
        tokens = sum(len(s) - (len(s) > packer.longest) for s in sequences)
        trained = sum(sequence.targets for sequence in sequences)
        return cls(step, examples, tokens, trained, packer)

    @property
    def packs(self) -> list[Pack]:
        """This worker's micro-batches, packed anew from the examples."""
        return self.packer.pack(self.examples)


@dataclass(frozen=True, slots=True)
class Batches:
    """A run's batches. Any of them can be made from its step's number alone."""

    examples: Subset | Blocks
    packer: Packer
    batch_size: int
    steps: int
    shuffle_seed: int | None

    @property
    def steps_in_first_epoch(self) -> int:
        return min(self.steps, steps_per_epoch(len(self.examples), self.batch_size))

    def first_epoch(self) -> Iterator[list[Example]]:
        """The examples of each step, up to the end of the first epoch or of the run."""
        return map(self.of_step, range(1, self.steps_in_first_epoch + 1))

    def of_step(self, step: int) -> list[Example]:
        """The examples of a step, counted from 1."""
        places = places_in_step(step, len(self.examples), self.batch_size, self.shuffle_seed)
        return self.examples.take(places)
