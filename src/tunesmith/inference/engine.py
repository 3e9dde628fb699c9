"""What evaluation asks of a model, whether that is in use or in mid-training."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import nn

from tunesmith.data.batching.packing import Packer
from tunesmith.hardware.devices import Compute
from tunesmith.models.forward.paths import Forward


class Engine(Protocol):
    """It can be made ready for each kind of work."""

    @property
    def compute(self) -> Compute: ...

    def for_evaluation(
        self, longest: int, tokens: int
    ) -> AbstractContextManager[tuple[Forward, Packer]]: ...

    def for_generation(self, prompt: int, new: int) -> AbstractContextManager[nn.Module]: ...

    def for_batches(
        self, prompt: int, new: int, count: int
    ) -> AbstractContextManager[tuple[Forward, Packer, int]]:
        """Also gives the number of tokens whose keys and values there is room for."""
