"""A tiny copy of a model, with all that makes its family different left in, and data for it."""

import copy
import re
from collections.abc import Set
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig

from tunesmith.backends.memory import CPU
from tunesmith.models.build import build_model, build_skeleton, fill_buffers
from tunesmith.models.structure import ROUTES, assign, drop_towers, is_multimodal, tied_names
from tunesmith.ops.sequence import TokenSequence

WINDOW = 5
VOCABULARY = 128
CONTEXT = 128
DELTA_RULE_SIZES = frozenset(
    (
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_key_head_dim",
        "linear_value_head_dim",
    )
)

_HEADS, _HEAD_WIDTH, _LAYERS = 4, 16, 2
_WIDTH = _HEADS * _HEAD_WIDTH
_NAMES_BY_SIZE: dict[int, tuple[str, ...]] = {
    _WIDTH: ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "lru_width"),
    _HEADS: (
        "num_attention_heads",
        "n_head",
        "n_heads",
        "attention_heads",
        "linear_num_value_heads",
    ),
    _HEAD_WIDTH: (
        "head_dim",
        "v_head_dim",
        "kv_lora_rank",
        "q_lora_rank",
        "global_head_dim",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "mamba_d_head",
        "mamba_head_dim",
        "mamba_d_state",
        "ssm_state_size",
        "state_size",
    ),
    _HEAD_WIDTH // 2: (
        "qk_rope_head_dim",
        "qk_nope_head_dim",
        "rotary_dim",
        "hidden_size_per_layer_input",
        "chunk_size",
        "mamba_chunk_size",
        "mamba_num_heads",
    ),
    96: ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp"),
    32: (
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "moe_latent_size",
    ),
    VOCABULARY: ("vocab_size", "vocab_size_per_layer_input"),
    WINDOW: ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size"),
    WINDOW + 2: ("floor_scale",),  # Llama 4 scales its queries from this position on
}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_NAMES_BY_CEILING: dict[int, tuple[str, ...]] = {
    8: _EXPERTS,
    2: (
        *ROUTES,
        "n_group",
        "n_groups",
        "mamba_n_groups",
        "linear_num_key_heads",
        "num_global_key_value_heads",
    ),
    1: ("topk_group", "first_k_dense_replace", "pad_token_id", "bos_token_id", "eos_token_id"),
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")


def shrink(
    config: PreTrainedConfig, all_experts: bool = False, keeps: Set[str] = frozenset()
) -> PreTrainedConfig:
    """A config of the same family with tiny sizes, and one layer of each kind.

    With `all_experts` each token goes to every expert, so that rounding cannot change its route.
    The sizes that `keeps` names stay as they are.
    """
    values, text = copy.deepcopy(config.to_dict()), config.get_text_config(decoder=True)
    inner = next((name for name in config.sub_configs if getattr(config, name, None) is text), None)
    own = values[inner] if inner else values  # the towers are never built
    kept = {name: own[name] for name in keeps if name in own}
    _shrink(own, all_experts).update(kept)
    return type(config).from_dict(values)


def lively_model(tiny: PreTrainedConfig) -> nn.Module:
    """A model with large random weights. With the usual small ones, a fault would not show."""
    torch.default_generator.manual_seed(0)
    model = _text_model(tiny)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            # A state that decays at once would hide a leak, and its norm would magnify rounding.
            weight.normal_(mean=-2, std=0.5)
        elif weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def sequences() -> list[TokenSequence]:
    """Sequences longer than the window: a duplicate, long and short shared prefixes, and none."""
    first, second, third = np.random.default_rng(0).integers(2, VOCABULARY, (3, 24))
    rows = [first, first, [*first[:17], *second[:4]], [*first[:3], *third], second[:13]]
    return [TokenSequence(np.array(r, np.int32), np.arange(len(r)) % 5 > 0) for r in rows]


def _text_model(tiny: PreTrainedConfig) -> nn.Module:
    if not is_multimodal(tiny):
        return build_model(tiny, attention="eager")
    model = drop_towers(build_skeleton(tiny, attention="eager"))
    for names in tied_names(model):
        weight = nn.Parameter(torch.zeros(model.get_parameter(names[0]).shape), False)
        for name in names:
            assign(model, name, weight)
    fill_buffers(model, CPU)
    return model  # type: ignore[no-any-return]


def _shrink(values: dict[str, Any], all_experts: bool = False) -> dict[str, Any]:
    grouped = values.get("num_key_value_heads") != values.get("num_attention_heads")
    head_width = values.get("head_dim") or (
        (values.get("hidden_size") or 1) // (values.get("num_attention_heads") or 1)
    )
    for size, names in _NAMES_BY_SIZE.items():
        values.update({name: size for name in names if _is_size(values.get(name))})
    if isinstance(values.get("intermediate_size"), list):
        values["intermediate_size"] = _WIDTH
    for most, names in _NAMES_BY_CEILING.items():
        values.update({n: min(most, values[n]) for n in names if _is_size(values.get(n))})
    if all_experts and (experts := [values[n] for n in _EXPERTS if _is_size(values.get(n))]):
        values.update({name: experts[0] for name in ROUTES if _is_size(values.get(name))})
        values.update({"topk_group": values["n_group"]} if values.get("topk_group") else {})
    if _is_size(values.get("num_key_value_heads")):
        values["num_key_value_heads"] = _HEADS // 2 if grouped else _HEADS
    if "qk_rope_head_dim" in values and "head_dim" in values:  # latent attention
        values["head_dim"] = values["qk_rope_head_dim"]
    values.pop("qk_head_dim", None)
    values.pop("moe_layers", None)  # Llama 4's, which are layers' numbers
    if "linear_key_head_dim" in values:  # its output can be near 0, where a norm magnifies rounding
        values["rms_norm_eps"] = 1e-3
    for heads, factor in (("mamba_n_heads", "mamba_expand"), ("num_heads", "expand")):  # Mamba's
        if _is_size(values.get(heads)) and _is_size(values.get(factor)):
            values[heads] = values[factor] * _HEADS
            values |= {"mamba_d_ssm": values[factor] * _WIDTH} if values.get("mamba_d_ssm") else {}

    _keep_each_kind_of_layer(values)
    for name, value in values.items():
        if name.endswith("_config") and name != "per_layer_config" and isinstance(value, dict):
            _shrink(value, all_experts)
    rope = values.get("rope_parameters") or {}
    for name in {"short_factor", "long_factor"} & rope.keys():
        rope[name] = rope[name][: len(rope[name]) * _HEAD_WIDTH // head_width]
    if rope.get("mrope_section"):  # text has the same position in each of its three sections
        pairs = int(_HEAD_WIDTH * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return values


def _keep_each_kind_of_layer(values: dict[str, Any]) -> None:
    """Cut the depth, going by the lists that say which layers are sliding, dense and so on."""
    depth_name = next((name for name in _DEPTHS if _is_size(values.get(name))), None)
    if not (depth := values[depth_name] if depth_name else len(values.get("layer_types") or ())):
        return
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, list) and len(value) == depth and re.search("layer|pattern", name)
    }
    first_reusing = depth - (values.get("num_kv_shared_layers") or 0)  # earlier layers' KV cache
    kinds = [repr([n >= first_reusing, *(v[n] for v in lists.values())]) for n in range(depth)]
    firsts = set(map(kinds.index, kinds))
    kept = sorted({*firsts, *range(min(depth, _LAYERS))})
    values.update({name: [value[layer] for layer in kept] for name, value in lists.items()})
    values |= {depth_name: len(kept)} if depth_name else {}
    if overrides := values.get("per_layer_config"):
        by_layer = {int(layer): changes for layer, changes in overrides.items()}
        values["per_layer_config"] = {
            new: _shrink(by_layer[old]) for new, old in enumerate(kept) if old in by_layer
        }
    if values.get("num_kv_shared_layers"):
        values["num_kv_shared_layers"] = sum(layer >= first_reusing for layer in kept)


def _is_size(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
