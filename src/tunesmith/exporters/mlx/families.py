"""Where mlx-lm names or lays out a family's config, weights or LoRA unlike transformers."""

import re
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tunesmith.errors import ExportError
from tunesmith.exporters.mlx.runtime import Outline
from tunesmith.models.adapters.lora import Adapter, ExpertLora, LoraWeights, TokenRows

MERGE = "Export it --to mlx, which merges the adapter into the model."

_OLD_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
_MLP_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_MLP_NAMES |= {"fc1": "up_proj", "fc2": "down_proj"}


def translated_config(saved: dict[str, Any], config: Any) -> dict[str, Any]:
    """A saved config.json with the keys that mlx-lm reads, most of them transformers 4's."""
    own = config.get_text_config(decoder=True)
    saved = {key: value for key, value in saved.items() if key not in ("auto_map", "model_file")}
    text = saved.get("text_config") or saved
    if "short_factor" in (rope := text.get("rope_scaling") or {}):
        rope["long_factor"] = rope["short_factor"]  # mlx-lm takes the long ones at any length
    text["tie_word_embeddings"] = config.tie_word_embeddings
    saved["vocab_size"] = own.vocab_size
    match own.model_type:
        case "llama4_text" | "glm4_moe":
            text.setdefault("rope_scaling", None)
        case "qwen3_moe":
            text["num_experts"] = own.num_experts
        case "gemma4_text" | "gemma4_unified_text":
            full = own.per_layer_config[own.layer_types.index("full_attention")]
            text["global_head_dim"] = full.head_dim
            text["num_global_key_value_heads"] = full.num_key_value_heads
            text["hidden_size_per_layer_input"] = getattr(own, "hidden_size_per_layer_input", 0)
        case "granitemoehybrid":
            text["layer_types"] = [_OLD_LAYER_TYPES.get(kind, kind) for kind in own.layer_types]
        case "falcon_h1":  # mlx-lm misses some of these factors, so they go into the weights
            text |= {"attention_in_multiplier": 1.0, "key_multiplier": 1.0}
        case "lfm2":
            text["block_dim"] = own.hidden_size
        case "gpt2":
            text["n_ctx"] = own.n_positions
    return saved


def translated_weight(config: Any, key: str, tensor: Tensor) -> tuple[str, Tensor]:
    """A stored tensor as mlx-lm reads it. Of gpt-oss and GPT-2 it knows the published layout."""
    model_type = config.model_type
    if model_type == "falcon_h1" and re.search(r"self_attn\.[qkv]_proj\.weight", key):
        for_keys = config.key_multiplier if "k_proj" in key else 1.0
        return key, tensor * (config.attention_in_multiplier * for_keys)
    if model_type == "gpt_oss" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return f"{key}.weight", tensor.mT
    return key.removeprefix("transformer.") if model_type == "gpt2" else key, tensor


def translated_adapter(
    adapter: Adapter, model_type: str, model: Outline
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """mlx-lm's adapter config and tensors.

    It has one rank and one scale for all layers. So lower ranks are padded with zeros, and other
    scales are folded into `b`.
    """
    if adapter.quantize:
        raise ExportError("This adapter was trained on NF4 weights, which mlx-lm lacks.", MERGE)
    if model_type == "falcon_h1":
        raise ExportError("mlx-lm has no layer of Falcon-H1 at its trained scale.", MERGE)
    if not (parts := dict(_text_parts(adapter, model_type))):
        raise ExportError("This adapter changes only how images are read.", "Export it --to hf.")
    places = {_place(name, is_stack): name for name, is_stack in model.layers.items()}
    rank = max(part.a.shape[-2] for part in parts.values())
    scale = next(iter(parts.values())).scale
    keys, tensors = [], dict[str, Tensor]()
    for name, part in parts.items():
        is_stack, spare = part.a.ndim == 3, rank - part.a.shape[-2]
        if not (layer := places.get(_place(name, is_stack))):
            raise ExportError(f"mlx-lm's model has no layer {name} for the adapter.", MERGE)
        a, b = F.pad(part.a, (0, 0, 0, spare)), F.pad(part.b * (part.scale / scale), (0, spare))
        own = {"lora_a": a, "lora_b": b} if is_stack else {"lora_a": a.T, "lora_b": b.T}
        own |= {} if part.magnitude is None else {"m": part.magnitude}
        tensors |= {f"{layer}.{key}": tensor for key, tensor in own.items()}
        keys.append(layer)
    config = {
        "fine_tune_type": "dora" if adapter.is_dora else "lora",
        "num_layers": model.depth,
        "lora_parameters": {"rank": rank, "scale": scale, "dropout": 0.0, "keys": keys},
    }
    return config, tensors


def _text_parts(adapter: Adapter, model_type: str) -> Iterator[tuple[str, LoraWeights]]:
    """The language model's LoRA by layer. mlx-lm keeps its experts' gate and up apart."""
    for parameter, part in adapter.branches.items():
        name = parameter.removesuffix(".weight")
        if isinstance(part, TokenRows):
            raise ExportError("An adapter in mlx-lm cannot hold trained embeddings.", MERGE)
        if isinstance(part, ExpertLora) and name.endswith("gate_up_proj"):
            is_interleaved = model_type == "gpt_oss"
            gate, up = (part.b[:, ::2], part.b[:, 1::2]) if is_interleaved else part.b.chunk(2, 1)
            yield name.replace("gate_up", "gate"), LoraWeights(part.a, gate, part.scale)
            yield name.replace("gate_up", "up"), LoraWeights(part.a, up, part.scale)
        elif parameter not in adapter.on_vision:
            yield name, LoraWeights(part.a, part.b, part.scale, getattr(part, "magnitude", None))


def _place(name: str, is_stack: bool) -> tuple[str, ...]:
    """What a layer's names in both libraries share: its block's number, and its place in that."""
    if not (inside := re.search(r"\.(\d+)\.(.*?)(\w+)$", name)):
        return (name.rpartition(".")[2],)
    block, parent, last = inside.groups()
    return block, "experts" if is_stack else parent, _MLP_NAMES.get(last, last)
