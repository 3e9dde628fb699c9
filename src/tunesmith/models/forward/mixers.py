"""Sample packing for a hybrid's recurrent and convolution layers, which are called mixers."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from tunesmith.models.layers import Linear
from tunesmith.models.structure import mixers_of
from tunesmith.ops.kv_cache import KVCache
from tunesmith.ops.pack import Pack
from tunesmith.ops.recurrence import DeltaRuleKernel, Pieces, State

_LAST = "out_proj"  # a mixer's last projection
_DELTA_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


class PackedMixers:
    """Sample packing for hybrids: each mixer's own forward pass, on one sequence at a time.

    Only the convolution and the recurrence need that. The projections still take the whole pack,
    and a shared prefix is passed on as the state that it leaves.
    """

    def __init__(self, model: Any, carries_state: bool, delta_rule: DeltaRuleKernel) -> None:
        self._carries_state = carries_state
        self._own = {mixer: _on_kernel(mixer, delta_rule) for mixer in mixers_of(model)}
        self._latest: tuple[Pack, Pieces] | None = None
        self.forwards = {mixer: partial(self._forward, mixer) for mixer in self._own}

    def _forward(
        self,
        mixer: Any,
        hidden_states: Tensor,
        *_: Any,
        pack: Pack | None,
        kv_cache: KVCache | None,
        **__: Any,
    ) -> Tensor:
        """`hidden_states` and the result are [1, tokens, width]."""
        stock = self._own[mixer]
        if pack is None:  # decoding: each token is a row of its own
            assert kv_cache
            mixed = stock(hidden_states.transpose(0, 1), moved := kv_cache.state_of(mixer))
            kv_cache.keep_state(mixer, moved)
            return mixed.transpose(0, 1)
        if not (self._latest and self._latest[0] is pack):
            self._latest = pack, Pieces.of(pack, self._carries_state)
        pieces, states, outputs = self._latest[1], dict[int | None, State](), []
        last_states = []

        with _Projections(mixer, hidden_states, pieces).replayed() as projections:
            for piece, inputs in zip(pieces.each, projections, strict=True):
                state = None
                if piece.follows is not None:
                    state = states[piece.follows].copy()
                elif piece.leaves is not None or kv_cache:
                    state = State()
                outputs.append(stock(inputs, state)[:, piece.length - piece.new :])
                if state and piece.leaves is not None:
                    states[piece.leaves] = state
                if state and kv_cache and piece.is_last:
                    last_states.append(state)
        if kv_cache:
            kv_cache.keep_state(mixer, State.joined(last_states))
        mixed = torch.cat(outputs, 1)
        last = getattr(mixer, _LAST, None)
        return mixed if last is None else last(mixed)


def _on_kernel(mixer: nn.Module, delta_rule: DeltaRuleKernel) -> Callable[..., Tensor]:
    """A mixer's own forward pass, in which transformers' names for the delta rule mean the kernel.

    The function gets globals of its own, so nothing changes for any other model in the process.
    """

    def rule(*qkv: Any, g: Tensor, beta: Tensor, initial_state: Tensor | None, **_: Any) -> Any:
        query, key, value = qkv
        return delta_rule(query, key, value, g, beta, initial_state)

    own = inspect.unwrap(type(mixer).forward)
    names = own.__globals__ | dict.fromkeys(_DELTA_RULES, rule)
    bound = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    bound.__kwdefaults__ = own.__kwdefaults__
    return partial(bound, mixer)


class _Projections:
    """A mixer's linear layers, each computed once for the pack and handed out piece by piece."""

    def __init__(self, mixer: nn.Module, hidden_states: Tensor, pieces: Pieces) -> None:
        self._layers = {
            n: m for n, m in mixer.named_children() if isinstance(m, Linear | nn.Linear)
        }
        self._hidden, self._pieces = hidden_states, pieces
        self._inputs, self._number = self._cut(hidden_states), 0
        self._outputs: dict[nn.Module, tuple[Tensor, ...]] = {}

    @contextmanager
    def replayed(self) -> Iterator[Iterator[Tensor]]:
        """Yield the pieces' inputs. Meanwhile the last projection passes its input through."""
        for name, layer in self._layers.items():
            layer.forward = (lambda x: x) if name == _LAST else partial(self._project, layer)  # type: ignore[method-assign]
        try:
            yield self._each()
        finally:
            for layer in self._layers.values():
                del layer.forward

    def _each(self) -> Iterator[Tensor]:
        for number, inputs in enumerate(self._inputs):
            self._number = number
            yield inputs

    def _project(self, layer: Any, x: Tensor) -> Tensor:
        if x is not self._inputs[self._number]:  # of something that the mixer has computed
            return type(layer).forward(layer, x)  # type: ignore[no-any-return]
        if layer not in self._outputs:
            self._outputs[layer] = self._cut(type(layer).forward(layer, self._hidden))
        return self._outputs[layer][self._number]

    def _cut(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x if self._pieces.rows is None else x.index_select(1, self._pieces.rows)
        return torch.split(x, [piece.length for piece in self._pieces.each], 1)
