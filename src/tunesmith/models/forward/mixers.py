"""Sample packing for a hybrid's recurrent and convolution layers, which are called mixers.

A mixer's own forward pass runs once, on the whole pack or on a decoding step's rows. Only two
things in it look from one token to another: a convolution and a recurrence. It calls those by
their names in its module, and here those names mean functions that keep sequences apart.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.activations import ACT2FN

from tunesmith.models.structure import mixers_of, with_names
from tunesmith.ops import recurrence
from tunesmith.ops.convolution import Windows, convolve_windows
from tunesmith.ops.kernels import Kernels
from tunesmith.ops.kv_cache import KVCache
from tunesmith.ops.pack import Pack
from tunesmith.ops.recurrence import Mixed, Pieces, Recurrence, Waves, piece_by_piece
from tunesmith.ops.rowwise import NormSpec, rms_norm


class PackedMixers:
    """The forward passes of one model's mixers."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        self._kernels = kernels
        self._pack: Pack | None = None  # in decoding, each token is a row of its own
        ours: dict[str, Callable[..., Any]] = {
            "causal_conv1d_fn": self._convolution,
            "torch_chunk_gated_delta_rule": self._delta_rule,
            "chunk_kimi_delta_attention": self._kimi_delta_rule,
            "mamba2_chunk_scan": self._mamba2,
        }
        self.forwards = {
            mixer: partial(self._forward, mixer, with_names(mixer, ours))
            for mixer in mixers_of(model)
        }
        norms = filter(_is_gated_norm, [getattr(mixer, "norm", None) for mixer in self.forwards])
        self.forwards |= {norm: partial(self._gated_norm, norm) for norm in norms}

    def _forward(
        self,
        mixer: Any,
        own: Callable[[Tensor], Tensor],
        hidden_states: Tensor,
        *_: Any,
        pack: Pack | None,
        kv_cache: KVCache | None,
        **__: Any,
    ) -> Tensor:
        """`hidden_states` and the result are [1, tokens, width]."""
        if pack is not self._pack:  # its indices are made for the first layer, and used by all
            self._pack, self._indices = pack, cache(lambda make, *size: make(pack, *size))
        self._family, self._cache = sys.modules[type(mixer).__module__], kv_cache
        self._keys = ((mixer, number) for number in itertools.count())  # of its states, in turn
        try:
            return own(hidden_states)
        finally:
            self._cache = None

    def _gated_norm(self, norm: Any, x: Tensor, gate: Tensor) -> Tensor:
        spec = NormSpec(norm.variance_epsilon)
        return rms_norm(self._kernels.rms_norm, x, None, norm.weight, spec)[0] * F.silu(gate)

    def _convolution(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None = None,
        **more: Any,
    ) -> Tensor:
        """`x` and the result are [1, channels, tokens]."""
        if more.get("dilation", 1) != 1:
            raise ValueError("its convolution is dilated")
        x, key, width = x.squeeze(0).T, next(self._keys), weight.shape[1]
        how = (weight, bias, has_silu := activation in ("silu", "swish"))
        if self._pack is None:
            assert self._cache
            windows = torch.cat([self._cache.state_of(key)[:, 1:], x[:, None]], 1)
            self._cache.keep_state(key, windows)
            output = convolve_windows(windows, *how)
        else:
            seams = self._indices(Windows.at_seams, width)
            mended = convolve_windows(seams.of(x), *how)
            output = self._kernels.convolution(x, *how).index_put((seams.tokens,), mended)
            if self._cache:
                self._cache.keep_state(key, self._indices(Windows.at_ends, width).of(x))
        return (ACT2FN[activation](output) if activation and not has_silu else output).T[None]

    def _recur(self, rule: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        """The inputs and the result are [1, tokens, ...]."""
        inputs, key = [x.squeeze(0) for x in inputs], next(self._keys)
        if self._pack is None:
            assert self._cache
            output, states = rule(*inputs, Pieces((1,) * len(inputs[0]), self._cache.state_of(key)))
        else:
            output, states = self._indices(Waves.of).run(rule, inputs, bool(self._cache))
        if self._cache and states is not None:
            self._cache.keep_state(key, states)
        return output[None]

    def _delta_rule(self, *qkv: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Mixed:
        return self._recur(self._kernels.delta_rule, [*qkv, g, beta]), None

    def _kimi_delta_rule(self, *qkv: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Mixed:
        rule = partial(recurrence.by_chunks, self._family.chunk_kimi_delta_attention)
        return self._recur(rule, [*qkv, g, beta]), None

    def _mamba2(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        chunk_size: int,
        **options: Any,
    ) -> Tensor:
        def scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, states: Tensor | None) -> Any:
            stock, size = self._family.mamba2_chunk_scan, min(chunk_size, x.shape[1])
            # A short row needs no padding in torch. The kernels of mamba-ssm take no other size.
            stock = stock if size == chunk_size else recurrence.unwrapped(stock)
            carried = {"initial_states": states, "return_final_states": True}
            return stock(x, dt, a, b, c, chunk_size=size, **options | carried)

        return self._recur(partial(piece_by_piece, scan), [x, dt, b, c])


def _is_gated_norm(norm: Any) -> bool:
    """Whether a module proves to be `_gated_norm`. Mamba's has its gate before the norm."""
    if not (norm and type(norm).__name__.endswith("RMSNormGated") and hasattr(norm, "activation")):
        return False
    x, gate, weight = torch.linspace(-1, 3, 3 * len(norm.weight)).view(3, -1)
    stock = torch.func.functional_call(norm, {"weight": weight}, (x[None], gate[None]))
    ours = F.rms_norm(x, x.shape, weight, norm.variance_epsilon) * F.silu(gate)
    return torch.allclose(stock, ours, atol=1e-5)
