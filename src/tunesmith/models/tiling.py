"""Tiled MLPs, which take a long pack some thousands of tokens at a time.

Each tile has gradient checkpointing of its own, so only one tile's activations exist at once.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from tunesmith.backends import Backend
from tunesmith.models.layers import Linear
from tunesmith.models.structure import assign

_MLP_CLASSES = re.compile(r"(mlp|moe|moeblock|experts|feedforward)$", re.IGNORECASE)


def mlps_of(layer: nn.Module) -> list[nn.Module]:
    """A decoder layer's MLPs. A router with its experts counts as one."""
    return [child for child in layer.children() if _MLP_CLASSES.search(type(child).__name__)]


@contextmanager
def holding(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Within the block, the named frozen parameters are these tensors."""
    with ExitStack() as undo:
        for name, weight in weights.items():
            undo.callback(assign, model, name, model.get_parameter(name))
            assign(model, name, nn.Parameter(weight, requires_grad=False))
        yield


@dataclass(frozen=True, slots=True)
class Tiling:
    """Runs MLPs on at most `size` tokens at once. They must treat each token on its own."""

    model: nn.Module
    backend: Backend
    size: int

    @contextmanager
    def of(self, layer: nn.Module, streamed: list[str]) -> Iterator[None]:
        """Tile a layer's MLPs within the block. `streamed` names the weights that will leave."""
        with ExitStack() as undo:
            for mlp in mlps_of(layer):
                undo.callback(setattr, mlp, "forward", mlp.forward)
                mlp.forward = partial(self._run, mlp, mlp.forward, streamed)
            yield

    def _run(
        self, mlp: nn.Module, forward: Callable[..., Any], streamed: list[str], *a: Any, **k: Any
    ) -> Any:
        inputs, layout = tree_flatten((a, k))
        tokens = inputs[0].shape[-2]
        # Streamed weights are inputs of each tile, so that they last until it is recomputed.
        weights = list(map(self.model.get_parameter, streamed))

        def run_tile(rows: slice, *given: Any) -> Any:
            args, keywords = tree_unflatten(given[len(streamed) :], layout)
            with holding(self.model, dict(zip(streamed, given, strict=False))), _masks(mlp, rows):
                return forward(*args, **keywords)

        starts = range(0, tokens, self.size)
        parts = [
            x.split(self.size, _token_axis(x)) if isinstance(x, Tensor) else [x] * len(starts)
            for x in inputs
        ]
        outputs = [
            self.backend.checkpoint(run_tile, slice(start, start + self.size), *weights, *tile)
            for start, *tile in zip(starts, *parts, strict=True)
        ]
        return tree_map(_joined, *outputs)


def _token_axis(x: Tensor) -> int:
    """A tensor is [1, tokens, ...] or [tokens, ...]."""
    return int(len(x) == 1)


def _joined(*tiles: Any) -> Any:
    return None if tiles[0] is None else torch.cat(tiles, _token_axis(tiles[0]))


@contextmanager
def _masks(mlp: nn.Module, rows: slice) -> Iterator[None]:
    """Within the block, LoRA dropout makes the masks of these rows of the pack."""
    adapted = (m for m in mlp.modules() if isinstance(m, Linear) and m.dropout.is_on)
    with ExitStack() as undo:
        if (layer := next(adapted, None)) and (positions := layer.dropout.positions) is not None:
            undo.callback(setattr, layer.dropout, "positions", positions)
            layer.dropout.positions = positions[rows]
        yield
