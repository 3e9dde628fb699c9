"""Constrained decoding: the grammars that a reply can be kept to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """One reply's progress through a grammar."""

    probability: float | None  # of the reply among those allowed, if the grammar keeps count

    def allowed(self) -> NDArray[np.bool_] | None:
        """Whether each token may come next, or None if all may. Those past its end may not."""

    def accept(self, token: int, probability: float) -> str | None:
        """Take a token, whose `probability` among the allowed ones is 1 unless count is kept.

        Returns the whole reply once there is nothing left to choose, and None until then.
        """


class Grammar(Protocol):
    """The replies that are allowed. One grammar serves any number of requests."""

    def start(self) -> Constraint:
        """The constraint for one new reply."""


@dataclass(frozen=True, slots=True)
class Choices:
    """A few texts, such as a classifier's labels, each with its tokens up to a stop token."""

    tokens: Mapping[str, Sequence[int]]

    @property
    def longest(self) -> int:
        return max(map(len, self.tokens.values()))

    def start(self) -> "_Choosing":
        return _Choosing(dict(self.tokens))


@dataclass(slots=True)
class _Choosing:
    left: dict[str, Sequence[int]]
    probability: float | None = 1.0

    def allowed(self) -> NDArray[np.bool_]:
        return np.bincount([ids[0] for ids in self.left.values()]) > 0

    def accept(self, token: int, probability: float) -> str | None:
        assert self.probability is not None
        self.probability *= probability
        self.left = {text: ids[1:] for text, ids in self.left.items() if ids[0] == token}
        is_decided = len(self.left) == 1 or not all(map(len, self.left.values()))
        return next(iter(self.left)) if is_decided else None
