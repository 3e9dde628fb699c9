"""Each model family's config in llama.cpp's terms. A feature that llama.cpp lacks is refused."""

import logging
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tunesmith.errors import ExportError
from tunesmith.exporters.metadata import used_window
from tunesmith.models import structure
from tunesmith.models.forward.base import sizes_of
from tunesmith.models.sources import ModelSource

log = logging.getLogger(__name__)

CONVERTER = "Export it --to hf, and convert that folder with llama.cpp's own convert_hf_to_gguf.py."

# llama.cpp recognises Gemma's 27B models, which scale their queries differently, by their depth.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_SQUARE_HEADS = {"qwen2", "qwen2vl", "phi3", "olmo2", "cohere2", "lfm2", "lfm2moe"}
_PARTIAL_ROPE = {"phi3", "glm4", "glm4moe", "qwen3next", "qwen35", "qwen35moe"}
_EPSILONS = ("rms_norm_eps", "norm_eps", "layer_norm_epsilon", "layer_norm_eps")
_SIGMOID = 2  # gguf.ExpertGatingFuncType


class GgufConfig:
    """One model's architecture and hyperparameters, as a GGUF file records them."""

    def __init__(self, model: ModelSource, skeleton: Any) -> None:
        """Translate a model's config, or raise if llama.cpp cannot compute the model."""
        self.config = config = model.text_config
        if config.model_type not in ARCHITECTURES:
            problem = f"GGUF is not written for {config.model_type} models, such as {model.name}."
            raise ExportError(problem, CONVERTER)
        self.architecture, *steps = ARCHITECTURES[config.model_type]
        self.layers, sizes = structure.decoder_layers(skeleton), sizes_of(config)
        self.head_width = sizes.key_dim
        self.tensors: dict[str, torch.Tensor] = {}  # constants that the model does not store
        self.query_scale = 1.0  # a factor that llama.cpp lacks, to be folded into the weights
        epsilon = next(getattr(config, name) for name in _EPSILONS if hasattr(config, name))
        self.values: dict[str, Any] = {  # by their keys under the architecture
            "vocab_size": config.vocab_size,
            "context_length": model.context or 2**20,
            "embedding_length": sizes.width,
            "block_count": len(self.layers),
            "feed_forward_length": sizes.inner,
            "attention.head_count": sizes.heads,
            "attention.head_count_kv": sizes.kv_heads,
            "attention.key_length": sizes.key_dim,
            "attention.value_length": sizes.value_dim,
            "attention.layer_norm_rms_epsilon": float(epsilon),
        }
        is_gemma = self.architecture.startswith("gemma")
        activation = getattr(config, "hidden_activation" if is_gemma else "hidden_act", "silu")
        if activation != ("gelu_pytorch_tanh" if is_gemma else "silu"):
            self.refuse(f"the activation {activation}")
        if self.architecture in _SQUARE_HEADS and sizes.key_dim * sizes.heads != sizes.width:
            self.refuse("heads that do not add up to the model's width")
        for step in (*steps, _rope):
            step(self, config)

    def refuse(self, feature: str) -> NoReturn:
        problem = f"This model has {feature}, which llama.cpp's {self.architecture} cannot compute."
        raise ExportError(problem, "Export it --to hf.")

    def period(self) -> int:
        """The n for which every nth layer, and no other, has full attention."""
        is_full = [kind == "full_attention" for kind in self.config.layer_types]
        period = [*is_full, True].index(True) + 1
        if any(full != (n % period == 0) for n, full in enumerate(is_full, 1)):
            self.refuse("kinds of layer in no regular pattern")
        return period


def _rope(family: GgufConfig, config: Any) -> None:
    if not (rope := getattr(config, "rope_parameters", None)):
        return
    architecture, values = family.architecture, family.values
    if local := rope.get("sliding_attention"):
        if local.get("rope_type", "default") != "default":
            family.refuse("scaled RoPE in its windowed layers")
        values["rope.freq_base_swa"] = float(local["rope_theta"])
    rope = rope.get("full_attention") or local or rope
    kind, share = rope.get("rope_type", "default"), rope.get("partial_rotary_factor", 1.0)
    width = family.head_width if kind == "proportional" else int(family.head_width * share)
    if width != family.head_width and architecture not in _PARTIAL_ROPE:
        family.refuse("RoPE on a part of each head")
    values |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": width}
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    if architecture in ("phi3", "mistral3"):
        values["rope.scaling.original_context_length"] = original

    if kind == "yarn":
        _yarn(family, rope)
    if kind in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        values["rope.scaling.original_context_length"] = original
    elif kind == "llama3" and architecture in ("llama", "llama4"):
        plain = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        family.tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS[kind](config, "cpu")[0]
    elif kind == "proportional" and architecture == "gemma4":
        rotates = torch.arange(width // 2) < int(width * share) // 2
        factor = float(rope.get("factor", 1))
        family.tensors["rope_freqs.weight"] = torch.where(rotates, factor, 1e30)  # or stands still
    elif kind == "longrope" and architecture == "phi3":
        for length in ("long", "short"):
            factors = torch.tensor(rope[f"{length}_factor"], dtype=torch.float32)
            family.tensors[f"rope_factors_{length}.weight"] = factors
        values["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config, "cpu")[1])
    elif kind not in ("default", "dynamic"):  # dynamic RoPE differs only past the context
        family.refuse(f"this kind of {kind} RoPE")


def _yarn(family: GgufConfig, rope: dict[str, Any]) -> None:
    """Add YaRN's multiplier, and refuse settings other than llama.cpp assumes."""
    assumed: dict[str, Any] = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale": None}
    factor = 0.1 * math.log(rope["factor"]) + 1
    if family.architecture == "gpt-oss":  # llama.cpp rounds the ends of its ramp all the same
        del assumed["truncate"]
    elif family.architecture == "deepseek2" and rope.get("mscale_all_dim"):
        assumed["mscale"] = rope["mscale_all_dim"]
        family.values["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    elif family.architecture == "deepseek2":
        family.query_scale = factor**-2  # llama.cpp scales its scores as if the multiplier were set
    elif family.architecture == "mistral3" and rope.get("mscale") and rope.get("mscale_all_dim"):
        assumed["mscale"] = 1
        family.values["rope.scaling.yarn_log_multiplier"] = float(rope["mscale_all_dim"])
    differs = any(rope.get(key) not in (None, value) for key, value in assumed.items())
    if differs or not math.isclose(rope.get("attention_factor") or factor, factor, rel_tol=1e-4):
        family.refuse("this kind of yarn RoPE")


def _ignored_window(family: GgufConfig, config: Any) -> None:
    """Limit the context to the sliding window, which llama.cpp ignores in these families."""
    if window := used_window(config):
        log.warning(
            f"llama.cpp ignores this model's sliding window, so the file's context is that "
            f"window: {window:,} tokens."
        )
        family.values["context_length"] = window
    if family.architecture == "phi3":
        family.values["attention.sliding_window"] = 0


def _window(family: GgufConfig, config: Any) -> None:
    if getattr(config, "layer_types", None):
        family.values["attention.sliding_window"] = config.sliding_window
        family.values["attention.sliding_window_pattern"] = family.period()


def _gemma(family: GgufConfig, config: Any) -> None:
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        family.refuse("attention in both directions")
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if cap := getattr(config, name, None):
            family.values[name] = float(cap)
        elif family.architecture == "gemma2":
            family.values[name] = 1e4  # llama.cpp always caps, so use a cap that changes nothing
    if family.architecture in _GEMMA_27B_LAYERS:
        is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS[family.architecture]
        assumed = config.hidden_size // config.num_attention_heads if is_27b else family.head_width
        family.query_scale = math.sqrt(assumed / config.query_pre_attn_scalar)


def _gemma4(family: GgufConfig, config: Any) -> None:
    layers, shared = list(config.per_layer_config), config.num_kv_shared_layers
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    width = layers[slides.index(True)].head_dim
    doubled = shared if config.use_double_wide_mlp else 0
    inner = config.intermediate_size
    per_layer_input = getattr(config, "hidden_size_per_layer_input", 0)
    family.values |= {
        "feed_forward_length": [inner] * (len(layers) - doubled) + [2 * inner] * doubled,
        "embedding_length_per_layer_input": per_layer_input or 0,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": slides,
        "attention.key_length_swa": width,
        "attention.value_length_swa": width,
        "rope.dimension_count_swa": width,
    }
    if getattr(config, "enable_moe_block", False):
        _experts(family, config)


def _experts(family: GgufConfig, config: Any) -> None:
    shared = ("shared_expert", "moe_shared_expert", "shared")
    sizes = {
        "expert_count": ["n_routed_experts", "num_local_experts", "num_experts"],
        "expert_feed_forward_length": ["moe_intermediate_size", "intermediate_size"],
        "expert_shared_feed_forward_length": [f"{name}_intermediate_size" for name in shared],
    }
    family.values |= {key: structure.largest(config, *names) for key, names in sizes.items()}
    family.values["expert_used_count"] = structure.experts_per_token(config)


def _qwen_experts(family: GgufConfig, config: Any) -> None:
    if not getattr(config, "norm_topk_prob", True):
        family.refuse("a router whose weights are not normalised")
    if getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) != 1:
        family.refuse("layers without experts")
    _experts(family, config)


def _sigmoid_experts(family: GgufConfig, config: Any) -> None:
    """DeepSeek V3's router, which GLM and Nemotron use too."""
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


def _leading_dense_layers(family: GgufConfig, config: Any) -> None:
    kinds = list(config.mlp_layer_types)
    if kinds != sorted(kinds):  # "dense" comes before "sparse"
        family.refuse("dense layers among those with experts")
    family.values["leading_dense_block_count"] = kinds.count("dense")


def _latent_attention(family: GgufConfig, config: Any) -> None:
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


def _rope_sections(family: GgufConfig, config: Any) -> None:
    sections = config.rope_parameters.get("mrope_section") or [11, 11, 10]
    family.values["rope.dimension_sections"] = [*sections, 0][:4]


def _llama4(family: GgufConfig, config: Any) -> None:
    step, layers = config.interleave_moe_layer_step, range(config.num_hidden_layers)
    is_chunked = "chunked_attention" in config.layer_types
    is_usual = list(config.moe_layers) == list(layers[step - 1 :: step])
    is_usual &= config.use_qk_norm == (config.num_local_experts != 128)
    is_usual &= not is_chunked or (config.attention_chunk_size, family.period()) == (8192, 4)
    if not is_usual:
        family.refuse("other settings than the published models'")
    family.values["interleave_moe_layer_step"] = step
    family.values["feed_forward_length"] = config.intermediate_size_mlp
    if not is_chunked:
        family.values["attention.sliding_window"] = 0


def _ministral3(family: GgufConfig, config: Any) -> None:
    beta = config.rope_parameters["llama_4_scaling_beta"]  # queries grow with their position
    family.values["attention.temperature_scale"] = float(beta)


def _smollm3(family: GgufConfig, config: Any) -> None:
    if any(bool(rotates) == (n % 4 == 0) for n, rotates in enumerate(config.no_rope_layers, 1)):
        family.refuse("RoPE on other layers than the first three of each four")


def _cohere(family: GgufConfig, config: Any) -> None:
    family.values["logit_scale"] = float(config.logit_scale)
    family.values["attention.layer_norm_epsilon"] = float(config.layer_norm_eps)


def _granite(family: GgufConfig, config: Any) -> None:
    family.values["logit_scale"] = float(config.logits_scaling)
    family.values["residual_scale"] = float(config.residual_multiplier)
    family.values["embedding_scale"] = float(config.embedding_multiplier)
    family.values["attention.scale"] = float(config.attention_multiplier)


def _recurrent(family: GgufConfig, config: Any) -> None:
    """The sizes of a Mamba or delta-rule layer, under whichever name this family has for each."""

    def size(*names: str) -> int:
        return next(int(getattr(config, name)) for name in names if hasattr(config, name))

    heads = size("linear_num_value_heads", "mamba_n_heads", "mamba_num_heads", "num_heads")
    width = size("linear_value_head_dim", "mamba_d_head", "mamba_head_dim", "head_dim")
    state = size("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
    family.values["ssm.conv_kernel"] = size("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel")
    family.values["ssm.state_size"] = state
    family.values["ssm.group_count"] = size("linear_num_key_heads", "mamba_n_groups", "n_groups")
    family.values["ssm.time_step_rank"] = heads
    family.values["ssm.inner_size"] = heads * width


def _attention_layers(family: GgufConfig, config: Any) -> None:
    """llama.cpp takes a hybrid's layers that have no KV heads to be its other kind of layer."""
    attends = [kind in ("full_attention", "attention") for kind in config.layer_types]
    family.values["attention.head_count_kv"] = [config.num_key_value_heads * a for a in attends]


def _delta_net(family: GgufConfig, config: Any) -> None:
    _recurrent(family, config)
    family.values["full_attention_interval"] = family.period()


def _granite_hybrid(family: GgufConfig, config: Any) -> None:
    family.values["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
    if config.num_local_experts:
        _experts(family, config)
    else:
        family.values["feed_forward_length"] = config.shared_intermediate_size


def _nemotron(family: GgufConfig, config: Any) -> None:
    if config.mlp_hidden_act != "relu2":
        family.refuse(f"the activation {config.mlp_hidden_act}")
    if {"mlp", "moe"} <= {*config.layer_types}:
        family.refuse("both dense MLPs and experts")
    widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    family.values["feed_forward_length"] = [widths.get(kind, 0) for kind in config.layer_types]
    if "moe" in config.layer_types:
        family.architecture = "nemotron_h_moe"
        _sigmoid_experts(family, config)
        if config.moe_latent_size:
            family.values["moe_latent_size"] = config.moe_latent_size


def _mamba2(family: GgufConfig, config: Any) -> None:
    family.values |= {"feed_forward_length": 0, "attention.head_count_kv": 0}
    family.values["attention.head_count"] = config.num_heads  # some builds read Mamba's heads here


def _lfm2(family: GgufConfig, config: Any) -> None:
    mlp = family.layers[0].get_submodule("feed_forward.w1")  # the config's width is not yet rounded
    family.values["feed_forward_length"] = structure.shape_of(mlp)[0]
    family.values["shortconv.l_cache"] = config.conv_L_cache


def _lfm2_moe(family: GgufConfig, config: Any) -> None:
    if not (config.norm_topk_prob and config.use_expert_bias and config.routed_scaling_factor == 1):
        family.refuse("another router than the published models'")
    family.values |= {
        "feed_forward_length": config.intermediate_size,
        "shortconv.l_cache": config.conv_L_cache,
        "leading_dense_block_count": config.num_dense_layers,
        "expert_gating_func": _SIGMOID,
    }


# For each text model's type: llama.cpp's architecture, and the steps that add its own values.
ARCHITECTURES: dict[str, tuple[str, *tuple[Callable[[GgufConfig, Any], None], ...]]] = {
    "llama": ("llama",),
    "mistral": ("llama", _ignored_window),
    "ministral3": ("mistral3", _ignored_window, _ministral3),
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
    "gemma4_unified_text": ("gemma4", _gemma, _gemma4),
    "phi3": ("phi3", _ignored_window),
    "gpt_oss": ("gpt-oss", _window, _experts),
    "deepseek_v3": ("deepseek2", _latent_attention, _sigmoid_experts),
    "glm4": ("glm4",),
    "glm4_moe": ("glm4moe", _sigmoid_experts),
    "glm4_moe_lite": ("deepseek2", _latent_attention, _sigmoid_experts, _leading_dense_layers),
    "granite": ("granite", _granite),
    "granitemoehybrid": ("granitehybrid", _granite, _attention_layers, _recurrent, _granite_hybrid),
    "lfm2": ("lfm2", _attention_layers, _lfm2),
    "lfm2_moe": ("lfm2moe", _attention_layers, _experts, _lfm2_moe),
    "nemotron_h": ("nemotron_h", _attention_layers, _recurrent, _nemotron),
    "mamba2": ("mamba2", _recurrent, _mamba2),
    "olmo3": ("olmo2", _window),
    "cohere2": ("cohere2", _window, _cohere),
}
