"""The TokenSequence. It needs no torch, so neither do the processes that tokenise."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """`trained[i]` says whether the model learns to predict `ids[i]`. The first never is."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    is_anchor: bool = False  # there it learns to predict as the base model does, whatever the ids

    def __len__(self) -> int:
        return len(self.ids)

    def shared_with(self, other: "TokenSequence") -> int:
        """How many tokens the two start with in common."""
        length = min(len(self), len(other))
        differences = np.flatnonzero(self.ids[:length] != other.ids[:length])
        return int(differences[0]) if len(differences) else length
