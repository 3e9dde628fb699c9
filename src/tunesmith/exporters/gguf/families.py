"""Each family's config in llama.cpp's terms. What that cannot compute is refused by name."""

import logging
import math
from collections.abc import Callable
from typing import Any

from tunesmith.errors import ExportError
from tunesmith.exporters.gguf.family import CONVERTER, Family
from tunesmith.models import structure
from tunesmith.models.forward.base import sizes_of
from tunesmith.models.sources import ModelSource

log = logging.getLogger(__name__)

# llama.cpp knows Gemma's 27B models, which scale their queries otherwise, by their depth.
_DEEPEST_GEMMA = {"gemma2": 46, "gemma3": 62}
_SQUARE_HEADS = {"qwen2", "qwen2vl", "phi3", "olmo2", "cohere2", "lfm2"}
_SIGMOID = 2  # gguf.ExpertGatingFuncType

Step = Callable[[Family, Any], None]
"""Adds what is particular to a family, given its text config."""


def family_of(model: ModelSource, skeleton: Any) -> Family:
    """Translate a model's config, or raise if llama.cpp cannot compute it."""
    config = model.text_config
    if config.model_type not in ARCHITECTURES:
        raise ExportError(
            f"GGUF is not written for {config.model_type} models, such as {model.name}.", CONVERTER
        )
    (architecture, *steps), sizes = ARCHITECTURES[config.model_type], sizes_of(config)
    family, layers = Family(architecture, config, sizes.key_dim), structure.decoder_layers(skeleton)
    epsilon = next(
        getattr(config, name)
        for name in ("rms_norm_eps", "norm_eps", "layer_norm_epsilon", "layer_norm_eps")
        if hasattr(config, name)
    )
    family.values = {
        "vocab_size": config.vocab_size,
        "context_length": model.context or 2**20,
        "embedding_length": sizes.width,
        "block_count": len(layers),
        "feed_forward_length": sizes.inner,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.key_dim,
        "attention.value_length": sizes.value_dim,
        "attention.layer_norm_rms_epsilon": float(epsilon),
    }
    if architecture == "lfm2":  # whose config has the width before its rounding
        family.values["feed_forward_length"] = structure.shape_of(
            layers[0].get_submodule("feed_forward.w1")
        )[0]
    is_gemma = architecture.startswith("gemma")
    activation = getattr(config, "hidden_activation" if is_gemma else "hidden_act", "silu")
    if activation != ("gelu_pytorch_tanh" if is_gemma else "silu"):
        family.refuse(f"the activation {activation}")
    if architecture in _SQUARE_HEADS and sizes.key_dim * sizes.heads != sizes.width:
        family.refuse("heads that do not add up to the model's width")
    for step in steps:
        step(family, config)
    family.add_rope()
    return family


def _ignored_window(family: Family, config: Any) -> None:
    """Limit the context to the sliding window, which llama.cpp ignores in these families."""
    window = getattr(config, "sliding_window", None)
    is_used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and is_used and window < config.max_position_embeddings:
        log.warning(
            f"llama.cpp ignores this model's sliding window, so the file's context is that "
            f"window: {window:,} tokens."
        )
        family.values["context_length"] = window
    if family.architecture == "phi3":
        family.values["attention.sliding_window"] = 0


def _window(family: Family, config: Any) -> None:
    if getattr(config, "layer_types", None):
        family.values["attention.sliding_window"] = config.sliding_window
        family.values["attention.sliding_window_pattern"] = family.period()


def _gemma(family: Family, config: Any) -> None:
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        family.refuse("attention in both directions")
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if cap := getattr(config, name, None):
            family.values[name] = float(cap)
        elif family.architecture == "gemma2":
            family.values[name] = 1e4  # it always caps, and this one changes nothing
    if family.architecture in _DEEPEST_GEMMA:
        is_27b = config.num_hidden_layers == _DEEPEST_GEMMA[family.architecture]
        assumed = config.hidden_size // config.num_attention_heads if is_27b else family.head_width
        family.query_scale = math.sqrt(assumed / config.query_pre_attn_scalar)


def _gemma4(family: Family, config: Any) -> None:
    each, slides = (
        list(config.per_layer_config),
        [k == "sliding_attention" for k in config.layer_types],
    )
    width, shared = each[slides.index(True)].head_dim, config.num_kv_shared_layers
    doubled = [config.use_double_wide_mlp and n >= len(each) - shared for n in range(len(each))]
    family.values |= {
        "feed_forward_length": [
            config.intermediate_size * (1 + is_doubled) for is_doubled in doubled
        ],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in each],
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": slides,
        "attention.key_length_swa": width,
        "attention.value_length_swa": width,
        "rope.dimension_count_swa": width,
    }
    if config.enable_moe_block:
        _experts(family, config)


def _experts(family: Family, config: Any) -> None:
    sizes = {
        "expert_count": ("n_routed_experts", "num_local_experts", "num_experts"),
        "expert_feed_forward_length": ("moe_intermediate_size", "intermediate_size"),
        "expert_shared_feed_forward_length": (
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_intermediate_size",
        ),
    }
    family.values |= {key: structure.largest(config, *names) for key, names in sizes.items()}
    family.values["expert_used_count"] = structure.experts_per_token(config)


def _qwen_experts(family: Family, config: Any) -> None:
    if not getattr(config, "norm_topk_prob", True):
        family.refuse("a router whose weights are not normalised")
    if getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) != 1:
        family.refuse("layers without experts")
    _experts(family, config)


def _sigmoid_experts(family: Family, config: Any) -> None:
    """DeepSeek V3's router, which others have taken."""
    _experts(family, config)
    family.values |= {
        "leading_dense_block_count": getattr(config, "first_k_dense_replace", 0),
        "expert_shared_count": config.n_shared_experts,
        "expert_gating_func": _SIGMOID,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": bool(config.norm_topk_prob),
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
    }


def _latent_attention(family: Family, config: Any) -> None:
    if not (config.q_lora_rank and getattr(config, "rope_interleave", True)):
        family.refuse("this kind of latent attention")
    family.head_width = config.qk_rope_head_dim
    family.values |= {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
    }


def _rope_sections(family: Family, config: Any) -> None:
    sections = config.rope_parameters.get("mrope_section") or [11, 11, 10]
    family.values["rope.dimension_sections"] = [*sections, 0][:4]


def _llama4(family: Family, config: Any) -> None:
    step, layers = config.interleave_moe_layer_step, range(config.num_hidden_layers)
    is_chunked = "chunked_attention" in config.layer_types
    is_usual = list(config.moe_layers) == list(layers[step - 1 :: step])
    is_usual &= config.use_qk_norm == (config.num_local_experts != 128)
    is_usual &= not is_chunked or (config.attention_chunk_size, family.period()) == (8192, 4)
    if not is_usual:
        family.refuse("other settings than the published models'")
    family.values |= {
        "interleave_moe_layer_step": step,
        "feed_forward_length": config.intermediate_size_mlp,
    }
    family.values |= {} if is_chunked else {"attention.sliding_window": 0}


def _smollm3(family: Family, config: Any) -> None:
    if any(bool(turns) == (n % 4 == 0) for n, turns in enumerate(config.no_rope_layers, 1)):
        family.refuse("RoPE on other layers than the first three of each four")


def _cohere(family: Family, config: Any) -> None:
    family.values |= {
        "logit_scale": float(config.logit_scale),
        "attention.layer_norm_epsilon": float(config.layer_norm_eps),
    }


def _granite(family: Family, config: Any) -> None:
    family.values |= {
        "logit_scale": float(config.logits_scaling),
        "residual_scale": float(config.residual_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "attention.scale": float(config.attention_multiplier),
    }


def _recurrent(
    family: Family, kernel: int, state: int, groups: int, heads: int, head_width: int
) -> None:
    sizes = {"conv_kernel": kernel, "state_size": state, "group_count": groups}
    sizes |= {"time_step_rank": heads, "inner_size": heads * head_width}
    family.values |= {f"ssm.{key}": size for key, size in sizes.items()}


def _attention_layers(family: Family, config: Any) -> None:
    """A hybrid's other layers are those with no KV heads."""
    heads = config.num_key_value_heads
    family.values["attention.head_count_kv"] = [
        heads * (k in ("full_attention", "attention")) for k in config.layer_types
    ]


def _delta_net(family: Family, c: Any) -> None:
    _recurrent(
        family,
        c.linear_conv_kernel_dim,
        c.linear_key_head_dim,
        c.linear_num_key_heads,
        c.linear_num_value_heads,
        c.linear_value_head_dim,
    )
    family.values["full_attention_interval"] = family.period()


def _granite_hybrid(family: Family, c: Any) -> None:
    _recurrent(
        family, c.mamba_d_conv, c.mamba_d_state, c.mamba_n_groups, c.mamba_n_heads, c.mamba_d_head
    )
    family.values["rope.scaling.finetuned"] = c.position_embedding_type == "rope"
    if c.num_local_experts:
        _experts(family, c)
    else:
        family.values["feed_forward_length"] = c.shared_intermediate_size


def _nemotron(family: Family, c: Any) -> None:
    _recurrent(
        family, c.conv_kernel, c.ssm_state_size, c.n_groups, c.mamba_num_heads, c.mamba_head_dim
    )
    if c.mlp_hidden_act != "relu2":
        family.refuse(f"the activation {c.mlp_hidden_act}")
    if {"mlp", "moe"} <= {*c.layer_types}:
        family.refuse("both dense MLPs and experts")
    widths = {"mlp": c.intermediate_size, "moe": c.moe_intermediate_size}
    family.values["feed_forward_length"] = [widths.get(kind, 0) for kind in c.layer_types]
    if "moe" in c.layer_types:
        family.architecture = "nemotron_h_moe"
        _sigmoid_experts(family, c)
        family.values |= {"moe_latent_size": c.moe_latent_size} if c.moe_latent_size else {}


def _mamba2(family: Family, c: Any) -> None:
    _recurrent(family, c.conv_kernel, c.state_size, c.n_groups, c.num_heads, c.head_dim)
    family.values |= dict.fromkeys(("feed_forward_length", "attention.head_count_kv"), 0)
    family.values["attention.head_count"] = c.num_heads  # some builds count Mamba's by this


def _lfm2(family: Family, config: Any) -> None:
    family.values["shortconv.l_cache"] = config.conv_L_cache


# For each text model's type: llama.cpp's architecture, and the steps that it takes.
ARCHITECTURES: dict[str, tuple[str, *tuple[Step, ...]]] = {
    "llama": ("llama",),
    "mistral": ("llama", _ignored_window),
    "mixtral": ("llama", _ignored_window, _experts),
    "llama4_text": ("llama4", _experts, _llama4),
    "smollm3": ("smollm3", _ignored_window, _smollm3),
    "qwen2": ("qwen2", _ignored_window),
    "qwen2_vl_text": ("qwen2vl", _ignored_window, _rope_sections),
    "qwen2_5_vl_text": ("qwen2vl", _ignored_window, _rope_sections),
    "qwen3": ("qwen3", _ignored_window),
    "qwen3_moe": ("qwen3moe", _ignored_window, _qwen_experts),
    "qwen3_vl_text": ("qwen3vl", _rope_sections),
    "qwen3_next": ("qwen3next", _delta_net, _qwen_experts),
    "qwen3_5_text": ("qwen35", _delta_net, _rope_sections),
    "qwen3_5_moe_text": ("qwen35moe", _delta_net, _rope_sections, _qwen_experts),
    "gemma2": ("gemma2", _window, _gemma),
    "gemma3_text": ("gemma3", _window, _gemma),
    "gemma4_text": ("gemma4", _gemma, _gemma4),
    "phi3": ("phi3", _ignored_window),
    "gpt_oss": ("gpt-oss", _window, _experts),
    "deepseek_v3": ("deepseek2", _latent_attention, _sigmoid_experts),
    "glm4": ("glm4",),
    "glm4_moe": ("glm4moe", _sigmoid_experts),
    "granite": ("granite", _granite),
    "granitemoehybrid": ("granitehybrid", _granite, _attention_layers, _granite_hybrid),
    "lfm2": ("lfm2", _attention_layers, _lfm2),
    "nemotron_h": ("nemotron_h", _attention_layers, _nemotron),
    "mamba2": ("mamba2", _mamba2),
    "olmo3": ("olmo2", _window),
    "cohere2": ("cohere2", _window, _cohere),
}
