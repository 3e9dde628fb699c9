"""The interface through which evaluation runs a model, whether loaded alone or in mid-training."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import nn

from tunesmith.backends.devices import Compute
from tunesmith.data.batching.packing import Packer
from tunesmith.models.forward.base import Forward


class Engine(Protocol):
    """A model that can be set up, within its memory budget, for each kind of inference."""

    @property
    def compute(self) -> Compute:
        """The device and precision that the model runs with."""

    def expect_images(self, tokens: int) -> None:
        """From now on, keep room for the vision tower on an image of so many tokens, if any."""

    def for_evaluation(
        self, longest: int, tokens: int
    ) -> AbstractContextManager[tuple[Forward, Packer]]:
        """A context for scoring `tokens` tokens, in sequences of at most `longest`."""

    def for_generation(self, prompt: int, new: int) -> AbstractContextManager[nn.Module]:
        """A context for generating `new` tokens after one prompt of `prompt` tokens."""

    def for_batches(
        self, prompt: int, new: int, count: int
    ) -> AbstractContextManager[tuple[Forward, Packer, int]]:
        """A context for generating `new` tokens after each of `count` prompts.

        Its third value is the number of tokens that the KV cache has room for.
        """
