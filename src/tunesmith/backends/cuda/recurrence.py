"""The delta rule and the convolution of hybrids, by flash-linear-attention."""

import importlib
import sys
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunesmith.backends.base import Candidate
from tunesmith.ops import recurrence
from tunesmith.ops.device import send
from tunesmith.ops.recurrence import Mixed

_NAME = "flash-linear-attention"


def candidates(operation: str) -> list[Candidate]:
    """The kernels for either operation. None is timed: the references take many times as long."""
    if operation == "convolution":
        return [Candidate(operation, _NAME, lambda: convolution, may_be_slower=False)]
    # On an H100, Triton has miscompiled the library's gradients in chunks of 64 and not of 32.
    spare = partial(delta_rule, chunk=32)
    return [
        Candidate(operation, _NAME, lambda: delta_rule, may_be_slower=False),
        Candidate(operation, f"small-chunk {_NAME}", lambda: spare, False, is_spare=True),
    ]


def hide_without_gpu() -> None:
    """Where flash-linear-attention cannot run, spare transformers the seconds of importing it."""
    if not torch.cuda.is_available():
        sys.modules.setdefault("fla", None)  # type: ignore[arg-type]


def delta_rule(*arguments: Any, chunk: int = 64) -> Mixed:
    """`ops.recurrence.delta_rule` in one call, except in fp32, which it would round to TF32."""
    *inputs, (lengths, states, keeps_states) = arguments
    _, key, value, *_ = inputs
    if value.dtype == torch.float32:
        return recurrence.delta_rule(*arguments)
    # A call has both states or neither, since each combination is compiled and tuned by itself.
    if keeps_states and states is None:
        each = (value.shape[1], key.shape[2], value.shape[2])
        states = value.new_zeros(len(lengths), *each, dtype=torch.float32)
    options = {"initial_state": states, "output_final_state": states is not None}
    fla = importlib.import_module("fla.ops.gated_delta_rule")
    if max(lengths) == 1 and not torch.is_grad_enabled():  # decoding, which needs no indices
        rule, shape = fla.fused_recurrent_gated_delta_rule, (-1, 1)
    else:
        rule, shape = fla.chunk_gated_delta_rule, (1, -1)
        options |= {"chunk_size": chunk, **_indices(lengths, chunk, value.device)}
    *qkv, log_decay, beta = (x.unflatten(0, shape) for x in inputs)
    output, last = rule(*qkv, g=log_decay, beta=beta, use_qk_l2norm_in_kernel=True, **options)
    return output.flatten(0, 1), last


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
    """`ops.convolution.convolve`."""
    fla = importlib.import_module("fla.modules.causal_conv1d")
    output, _ = fla.causal_conv1d(x[None], weight, bias, activation="silu" if has_silu else None)
    return output.squeeze(0)  # type: ignore[no-any-return]


@lru_cache(recurrence.SHARED_WAVES + 1)  # so every layer gets those of the first
@torch.inference_mode(False)
def _indices(lengths: tuple[int, ...], chunk: int, device: torch.device) -> dict[str, Tensor]:
    """Where pieces and chunks start. To find the chunks, the library would wait for the GPU."""
    chunks = [(piece, n) for piece, size in enumerate(lengths) for n in range(-(-size // chunk))]
    on_host = [torch.from_numpy(np.cumsum([0, *lengths])), torch.tensor(chunks).flatten()]
    starts, pairs = send(on_host, device)
    return {"cu_seqlens": starts, "chunk_indices": pairs.view(-1, 2)}
