"""The TokenSequence. It needs no torch, so neither do the processes that tokenise."""

import hashlib
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Role(IntEnum):
    """What a sequence is to the objective. The token store holds these numbers."""

    TARGET = 0  # text to learn
    ANCHOR = 1  # text on which to go on predicting as the base model does
    CHOSEN = 2  # the better answer of a pair, or one that is labelled as good
    REJECTED = 3  # the worse one, or one that is labelled as bad
    PROMPT = 4  # nothing in it is trained: replies are sampled after it


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """Token ids and their loss mask.

    `trained[i]` says whether the model learns to predict `ids[i]`. The first never is.
    """

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    role: Role = Role.TARGET
    example: int = -1  # its example's number, if it comes from a token store

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        """The number of its trained tokens."""
        return int(np.count_nonzero(self.trained[1:]))

    @property
    def key(self) -> int:
        """A 63-bit hash of its ids and its mask, under which its scores are kept."""
        digest = hashlib.blake2b(self.ids.tobytes() + self.trained.tobytes(), digest_size=8)
        return int.from_bytes(digest.digest(), "little") >> 1

    def shared_with(self, other: "TokenSequence") -> int:
        """The length of the prefix that the two sequences share."""
        length = min(len(self), len(other))
        differences = np.flatnonzero(self.ids[:length] != other.ids[:length])
        return int(differences[0]) if len(differences) else length
