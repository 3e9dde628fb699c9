"""Next-line exact match: how often greedy decoding would write a whole line of code.

A line is right if each of its tokens is the argmax, so the teacher-forced pass that gives the loss
scores every line too. The model is given all that is above the line, and its indentation.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.ops.pack import Pack

_MIN_LINE_LENGTH = 4  # characters; a lone bracket is no test


@dataclass(slots=True)
class Lines:
    """Running counts of the lines of code that were scored, and of those predicted exactly."""

    tokenizer: Tokenizer
    counted: int = 0
    right: int = 0

    def add(self, pack: Pack, likeliest: Tensor) -> None:
        """Score the lines in a pack. `likeliest` [targets] is the argmax token for each target."""
        for owner in range(len(pack.segments)):
            own = pack.owners == owner
            for is_right in self._judge(pack.labels[own].tolist(), likeliest[own].tolist()):
                self.counted, self.right = self.counted + 1, self.right + is_right

    def _judge(self, labels: list[int], predictions: list[int]) -> Iterator[bool]:
        """Yield whether each whole line was predicted exactly.

        A line that is cut, by the example's ends or for fill-in-the-middle, does not count.
        """
        line: str | None = None
        is_right, special_ids = True, set(self.tokenizer.control.values())
        for label, predicted, piece in zip(
            labels, predictions, self.tokenizer.pieces(labels), strict=True
        ):
            end, is_last, start = piece.partition("\n")
            if label in special_ids:
                line = None
            elif is_last:
                # That token may go on into the next line's indentation, which is not asked for.
                ends_alike = predicted == label or self.tokenizer.decode([predicted]).startswith(
                    end + "\n"
                )
                if line is not None and len((line + end).strip()) >= _MIN_LINE_LENGTH:
                    yield is_right and ends_alike
                line, is_right = start.lstrip(), True
            elif line is not None and (line := (line + piece).lstrip()):
                is_right = is_right and predicted == label
