"""Packing documents into fixed-length blocks for pre-training, with no attention between them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tunesmith.data.batching.ordering import Numbers, Subset, shuffled
from tunesmith.data.store import CODE
from tunesmith.data.tokenize.examples import Example
from tunesmith.ops.sequence import TokenSequence

_WHOLE = {CODE, "tokens"}  # these would lose their path, or their prompt


class Blocks:
    """A dataset whose examples are blocks of concatenated documents.

    Short documents are laid end to end and cut wherever a block is full. The rest of a cut one
    begins with the token before it, so that every token is still trained once. A chat, a source
    file and a piece of full length are each a block already, and are never cut.
    """

    def __init__(self, source: Subset, length: int, start: Sequence[int], seed: int | None) -> None:
        """`start` holds the BOS token, if the model has one."""
        self.source, self._start = source, np.array(start, np.int32)
        self._stride = length - len(start) - 1
        store, numbers = source.store, source.numbers
        sizes = store.column("tokens")
        stays_whole = np.array([bool(r.chats or r.shapes.keys() & _WHOLE) for r in store.files])
        is_short = (sizes[numbers] < length) & ~stays_whole[store.column("file")[numbers]]
        self._whole, short = numbers[~is_short], numbers[is_short]
        self._short = short[shuffled(len(short), seed)]
        self._ends = sizes[self._short].cumsum()

    def __len__(self) -> int:
        return len(self._whole) + -(-self._laid // self._stride)

    @cached_property
    def tokens(self) -> int:
        """The number of tokens in all blocks, to within one or two for each cut."""
        return self.source.tokens + (len(self) - len(self._whole)) * (len(self._start) + 1)

    @property
    def longest(self) -> int:
        return self.source.longest

    def take(self, places: Numbers) -> list[Example]:
        whole, store = len(self._whole), self.source.store
        return [
            store[self._whole[place]] if place < whole else self._cut(place - whole)
            for place in places.tolist()
        ]

    @property
    def _laid(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def _cut(self, block: int) -> Example:
        low, high = block * self._stride, min((block + 1) * self._stride, self._laid)
        first, last = np.searchsorted(self._ends, [low, high - 1], side="right")
        parts = []
        for index in range(first, last + 1):
            (document,) = self.source.store[self._short[index]]
            offset = self._ends[index] - len(document)
            parts.append(self._part(document, max(low - offset, 0), high - offset))
        return tuple(part for part in parts if len(part) > 1)

    def _part(self, document: TokenSequence, begin: int, end: int) -> TokenSequence:
        lead = self._start if begin > 1 else self._start[:0]
        ids = np.concatenate([lead, document.ids[max(begin - 1, 0) : end]])
        trained = document.trained[max(begin, 1) : end]
        return TokenSequence(ids, np.concatenate([np.zeros(len(lead) + 1, bool), trained]))
