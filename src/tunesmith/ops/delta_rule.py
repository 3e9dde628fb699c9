"""The gated delta rule (Yang et al., 2024): the recurrence of Qwen3.5's linear attention."""

import importlib
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

DeltaRuleKernel = Callable[
    [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]
]


def delta_rule(
    query: Tensor,  # [rows, tokens, key heads, key_dim], not yet normalised
    key: Tensor,
    value: Tensor,  # [rows, tokens, heads, value_dim]
    log_decay: Tensor,  # [rows, tokens, heads]
    beta: Tensor,
    state: Tensor | None,  # [rows, heads, key_dim, value_dim], in fp32
) -> tuple[Tensor, Tensor]:
    """The outputs and the state after the last token, by transformers' own code in plain torch."""
    family = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    # transformers' wrapper would take flash-linear-attention wherever that is installed, unchecked.
    chunked = inspect.unwrap(family.torch_chunk_gated_delta_rule)
    return call_chunked(chunked, query, key, value, log_decay, beta, state)


def normalized(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs in fp32, with a key of length 1 and a query of `key_dim ** -0.5` in each head."""

    def of_length(x: Tensor, length: float) -> Tensor:
        x = x.float()
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
        return _for_each_head(x * (length * torch.rsqrt(squares + 1e-6)), value)

    return of_length(query, key.shape[-1] ** -0.5), of_length(key, 1), value.float()


def _for_each_head(x: Tensor, value: Tensor) -> Tensor:
    group = value.shape[2] // x.shape[2]
    return x if group == 1 else x.repeat_interleave(group, 2)


def call_chunked(
    function: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`delta_rule` by a function that has flash-linear-attention's signature."""
    return function(
        _for_each_head(query, value),
        _for_each_head(key, value),
        value,
        g=log_decay,
        beta=beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
