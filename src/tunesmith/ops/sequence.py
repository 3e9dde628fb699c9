"""The TokenSequence. It needs no torch, so neither do the processes that tokenise."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Role(IntEnum):
    """What a sequence is to the objective. The token store holds these numbers."""

    TARGET = 0  # text to learn
    ANCHOR = 1  # text on which to go on predicting as the base model does


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """Token ids and their loss mask.

    `trained[i]` says whether the model learns to predict `ids[i]`. The first never is.
    """

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    role: Role = Role.TARGET

    def __len__(self) -> int:
        return len(self.ids)

    def shared_with(self, other: "TokenSequence") -> int:
        """The length of the prefix that the two sequences share."""
        length = min(len(self), len(other))
        differences = np.flatnonzero(self.ids[:length] != other.ids[:length])
        return int(differences[0]) if len(differences) else length
