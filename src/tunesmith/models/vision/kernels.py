"""A vision tower on the CPU kernels. In torch, attention and GELU take half of SmolVLM's time."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tunesmith.backends.cpu import kernels
from tunesmith.backends.devices import Compute
from tunesmith.backends.kernels import choose_kernels
from tunesmith.models import layers, structure
from tunesmith.models.build import quietly
from tunesmith.models.forward.base import sizes_of

_ATTENTION = "tunesmith_tower"


def engage(model: Any, compute: Compute) -> None:
    """Put a model's tower on the run's matmul, and on those C kernels that passed their checks."""
    for name in structure.vision_layers(model) if compute.matmul != "torch" else ():
        layers.swap_linear(model, name, compute.multiply)
    sizes = sizes_of(model.config.text_config)
    chosen = choose_kernels(compute.backend, compute.dtype, sizes).names
    if chosen.get("attention") == "C":
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        transformers.AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
        with quietly():
            model.set_attn_implementation({"vision_config": _ATTENTION})
    if chosen.get("gate") == "C":
        kind = type(ACT2FN["gelu_pytorch_tanh"])
        for tower in structure.vision_towers(model).values():
            for module in (m for m in tower.modules() if type(m) is kind):
                vars(module)["forward"] = _gelu


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """As transformers calls it: on [images, heads, patches, head_dim]."""
    if attention_mask is not None or key.shape[-1] > kernels.MOST_HEAD_DIM:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)[0], None
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    return kernels.attend_both_ways(q, k, v, options.get("scaling") or q.shape[-1] ** -0.5), None


def _gelu(x: Tensor) -> Tensor:
    has_gradient = x.requires_grad and torch.is_grad_enabled()
    return F.gelu(x, approximate="tanh") if has_gradient else kernels.gelu_tanh(x)
