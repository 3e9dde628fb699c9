"""Next-line exact match: how often greedy decoding would write a whole line of code.

A line is right if each of its tokens is the likeliest, so the pass that gives the loss gives this
too, for every line. The model is given all that is above the line, and its indentation.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.ops.pack import Pack

_SHORTEST = 4  # characters; a lone bracket is no test


@dataclass(slots=True)
class Lines:
    tokenizer: Tokenizer
    counted: int = 0
    right: int = 0

    def add(self, pack: Pack, likeliest: Tensor) -> None:
        for owner in range(len(pack.segments)):
            own = pack.owners == owner
            for is_right in self._judge(pack.labels[own].tolist(), likeliest[own].tolist()):
                self.counted, self.right = self.counted + 1, self.right + is_right

    def _judge(self, labels: list[int], guesses: list[int]) -> Iterator[bool]:
        """A line that is cut, by the example's ends or for fill-in-the-middle, does not count."""
        line: str | None = None
        is_right, marks = True, set(self.tokenizer.control.values())
        for label, guess, piece in zip(labels, guesses, self.tokenizer.pieces(labels), strict=True):
            end, is_last, start = piece.partition("\n")
            if label in marks:
                line = None
            elif is_last:
                # That token may go on into the next line's indentation, which is not asked for.
                ends_alike = guess == label or self.tokenizer.decode([guess]).startswith(end + "\n")
                if line is not None and len((line + end).strip()) >= _SHORTEST:
                    yield is_right and ends_alike
                line, is_right = start.lstrip(), True
            elif line is not None and (line := (line + piece).lstrip()):
                is_right = is_right and guess == label
