"""Which slot of the KV cache holds which token: a prefix tree, with one node for each token."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class Slots:
    """A token's slot is found by the slot before it, so a shared prefix is stored once.

    The first token of a sequence follows a root, which may be anything but a number. A slot that
    nobody uses keeps its token until the room is needed, and the longest unused then goes first.
    A sequence is released from its end, so a slot never goes before those that follow it.
    """

    def __init__(self, count: int, most_idle: int) -> None:
        """Slots count from 1. While `most_idle` are idle, no slot is used for the first time."""
        self._count, self._most_idle = count, most_idle
        self._users = [0]  # of each slot that has ever been used
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._slot_of: dict[tuple[Hashable, int], int] = {}
        self._key_of: dict[int, tuple[Hashable, int]] = {}

    @property
    def free(self) -> int:
        """The number of slots that no sequence uses."""
        return self._count + 1 - len(self._users) + len(self._idle)

    def find(self, root: Hashable, tokens: Iterable[int]) -> list[int]:
        """The slots of as many of the first tokens as are cached."""
        found, last = [], root
        for token in tokens:
            if not (last := self._slot_of.get((last, token), 0)):
                break
            found.append(last)
        return found

    def count_idle(self, slots: Iterable[int]) -> int:
        return sum(not self._users[slot] for slot in slots)

    def take(self, last: Hashable, token: int) -> int:
        """Use the slot of the token that follows `last`, which is a root or a slot in use."""
        key = (last, token)
        if slot := self._slot_of.get(key, 0):
            self._idle.pop(slot, None)
        else:
            slot = self._slot_of[key] = self._vacant()
            self._key_of[slot] = key
        self._users[slot] += 1
        return slot

    def release(self, slots: Sequence[int]) -> None:
        """Stop using a sequence's slots."""
        for slot in reversed(slots):
            self._users[slot] -= 1
            if not self._users[slot]:
                self._idle[slot] = None

    def forget(self) -> None:
        """Find no token again, since a pass has failed and left some slots unwritten."""
        self._slot_of.clear()
        self._key_of.clear()

    def _vacant(self) -> int:
        if len(self._users) <= self._count and len(self._idle) < self._most_idle:
            self._users.append(0)
            return len(self._users) - 1
        slot, _ = self._idle.popitem(last=False)
        if key := self._key_of.pop(slot, None):
            del self._slot_of[key]
        return slot
