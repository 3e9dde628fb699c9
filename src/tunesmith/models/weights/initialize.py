"""The weights of a model that starts from scratch: a function of its config and the seed."""

import math
from functools import cached_property

import torch
from torch import Tensor

from tunesmith.models.build import build_model
from tunesmith.models.sources import ModelSource
from tunesmith.models.structure import decoder_layers
from tunesmith.models.weights.files import WeightSource

# These add to the residual stream. GPT-2's `c_proj` is scaled by its own class.
_RESIDUAL_OUTPUTS = ("o_proj.weight", "down_proj.weight", "down_proj", "dense_4h_to_h.weight")


class RandomWeights(WeightSource):
    """The family's own initialisation, drawn on the CPU so that it is the same on any device."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def stored_dtype(self, name: str) -> torch.dtype:
        return torch.float32

    def read(self, name: str) -> Tensor:
        """Hand over a parameter. Each can be read once, so that the model is never held twice."""
        return self._tensors.pop(name)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._source.seed or 0)
            model = build_model(self._source.config)
        tensors: dict[str, Tensor] = dict(model.named_parameters())
        for name, tensor in tensors.items():
            if name.endswith(_RESIDUAL_OUTPUTS):  # keeps the residual's variance at any depth
                tensor /= math.sqrt(2 * len(decoder_layers(model)))
        stored = model.state_dict().keys()
        return tensors | {name: b for name, b in model.named_buffers() if name in stored}
