"""The TokenSequence. It needs no torch, so neither do the processes that tokenise."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    from tunesmith.ops.outputs import TopK

_HALF = 2**30  # an image's key is spelled in two ids, each of which holds a number below this
IMAGE_KEYS = _HALF**2


class Role(IntEnum):
    """What a sequence is to the objective. The token store holds these numbers."""

    TARGET = 0  # text to learn
    ANCHOR = 1  # text on which to go on predicting as the base model does
    CHOSEN = 2  # the better answer of a pair, or one that is labelled as good
    REJECTED = 3  # the worse one, or one that is labelled as bad
    PROMPT = 4  # nothing in it is trained: replies are sampled after it


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """Token ids, their loss mask, and what an objective needs to know of them.

    `trained[i]` says whether the model learns to predict `ids[i]`. The first id is never trained.

    An image's tokens have negative ids that spell its key. So whatever hashes, sorts or shares ids
    tells two images apart, and takes two copies of one for the same.
    """

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    role: Role = Role.TARGET
    example: int = -1  # its example's number, if it comes from a token store

    # An objective and its Scorer set these for one step. No token store holds them.
    weight: float = 1.0  # of its loss
    advantage: float = 0.0  # of a sampled reply, over the others to its prompt
    baseline: float | None = None  # the reward that its own is compared with
    reference: float = 0.0  # the reference model's log-probability of all its trained tokens
    reference_logprobs: "Tensor | None" = None  # the same, for each trained token
    teacher: "TopK | None" = None  # a teacher's predictions at each trained token

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        """The number of its trained tokens."""
        return int(np.count_nonzero(self.trained[1:]))

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first that is trained."""
        return int(self.trained.argmax())

    @property
    def key(self) -> int:
        """A 63-bit hash of its ids and its mask, under which its scores are kept."""
        digest = hashlib.blake2b(self.ids.tobytes() + self.trained.tobytes(), digest_size=8)
        return int.from_bytes(digest.digest(), "little") >> 1

    def shared_with(self, other: "TokenSequence") -> int:
        """The length of the prefix that the two sequences share."""
        length = min(len(self), len(other))
        differences = np.flatnonzero(self.ids[:length] != other.ids[:length])
        shared = int(differences[0]) if len(differences) else length
        # Two images whose keys begin alike share nothing.
        return shared - bool(shared and self.ids[shared - 1] < -_HALF)


class ImageSpan(NamedTuple):
    """An image among a sequence's ids."""

    key: int
    start: int
    stop: int


def image_ids(key: int, tokens: int) -> list[int]:
    """The ids of an image of two tokens or more. The first holds the key's high half."""
    high, low = divmod(key, _HALF)
    return [-1 - _HALF - high, *[-1 - low] * (tokens - 1)]


def starts_an_image(id_: int) -> bool:
    """Whether an id is the first of an image's."""
    return id_ < -_HALF


def images_in(ids: Sequence[int] | NDArray[np.integer]) -> list[ImageSpan]:
    """The images among a sequence's ids, in order."""
    found, values = [], np.asarray(ids)
    for start in np.flatnonzero(values < -_HALF).tolist():
        first, second = values[start : start + 2].tolist()
        length = np.append(values[start + 1 :] != second, True).argmax() + 1
        found.append(
            ImageSpan((-1 - _HALF - first) * _HALF - 1 - second, start, start + int(length))
        )
    return found
