"""A transformers config in llama.cpp's terms. What that cannot compute is refused by name."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tunesmith.errors import ExportError
from tunesmith.models.sources import ModelSource

log = logging.getLogger(__name__)

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
}
CONVERTER = "Export it --to hf, and convert that folder with llama.cpp's own convert_hf_to_gguf.py."
# llama.cpp knows Gemma's 27B models, which scale their queries otherwise, by their depth.
_DEEPEST_GEMMA = {"gemma2": 46, "gemma3": 62}
_WINDOW_PERIOD = {"gemma2": 2, "gemma3": 6}

Value = int | float | str | bool


@dataclass(slots=True)
class Family:
    """A model's architecture and hyperparameters as GGUF records them."""

    architecture: str
    head_width: int
    values: dict[str, Value] = field(default_factory=dict)  # by their keys under the architecture
    tensors: dict[str, Tensor] = field(default_factory=dict)  # that the model does not store
    query_scale: float = 1.0  # what llama.cpp's attention lacks, to be folded into the weights

    @property
    def is_gemma(self) -> bool:
        return self.architecture in _WINDOW_PERIOD


def family_of(model: ModelSource) -> Family:
    """Translate a model's config, or raise if llama.cpp cannot compute it."""
    config = model.text_config
    if (architecture := ARCHITECTURES.get(config.model_type)) is None:
        raise ExportError(
            f"{model.name} is a {config.model_type} model. GGUF is written for Llama, Mistral, "
            "Qwen2, Qwen3, Gemma 2, Gemma 3 and Phi-3.",
            CONVERTER,
        )
    heads = config.num_attention_heads
    family = Family(architecture, getattr(config, "head_dim", None) or config.hidden_size // heads)
    family.values = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": family.head_width,
        "attention.value_length": family.head_width,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    activation = getattr(config, "hidden_activation" if family.is_gemma else "hidden_act")
    if activation != ("gelu_pytorch_tanh" if family.is_gemma else "silu"):
        _refuse(family, f"the activation {activation}")
    if architecture in ("qwen2", "phi3") and family.head_width * heads != config.hidden_size:
        _refuse(family, "heads that do not add up to the model's width")
    (_add_gemmas if family.is_gemma else _add_window)(family, config)
    _add_rope(family, config)
    return family


def _add_window(family: Family, config: Any) -> None:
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


def _add_gemmas(family: Family, config: Any) -> None:
    kinds, period = list(config.layer_types), _WINDOW_PERIOD[family.architecture]
    if "full_attention" in kinds:
        period = kinds.index("full_attention") + 1
    if any((kind == "full_attention") != (n % period == 0) for n, kind in enumerate(kinds, 1)):
        _refuse(family, "windows in no regular pattern")
    if getattr(config, "use_bidirectional_attention", False):
        _refuse(family, "attention in both directions")
    family.values["attention.sliding_window"] = config.sliding_window
    family.values["attention.sliding_window_pattern"] = period
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if cap := getattr(config, name, None):
            family.values[name] = float(cap)
        elif family.architecture == "gemma2":
            family.values[name] = 1e4  # it always caps, and this one changes nothing
    is_27b = config.num_hidden_layers == _DEEPEST_GEMMA[family.architecture]
    assumed = config.hidden_size // config.num_attention_heads if is_27b else family.head_width
    family.query_scale = math.sqrt(assumed / config.query_pre_attn_scalar)


def _add_rope(family: Family, config: Any) -> None:
    rope, values = config.rope_parameters, family.values
    if local := rope.get("sliding_attention"):  # Gemma 3
        if local.get("rope_type", "default") != "default":
            _refuse(family, "scaled RoPE in its windowed layers")
        values["rope.freq_base_swa"] = float(local["rope_theta"])
    rope = rope.get("full_attention") or local or rope
    width = int(family.head_width * rope.get("partial_rotary_factor", 1.0))
    if width != family.head_width and family.architecture != "phi3":
        _refuse(family, "RoPE on a part of each head")
    values |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": width}
    kind = rope.get("rope_type", "default")
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    if family.architecture == "phi3":
        values["rope.scaling.original_context_length"] = original

    if kind == "linear" or (kind == "yarn" and _is_usual_yarn(rope)):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        values["rope.scaling.original_context_length"] = original
    elif kind == "llama3" and family.architecture == "llama":
        plain = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        family.tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS[kind](config, "cpu")[0]
    elif kind == "longrope" and family.architecture == "phi3":
        for length in ("long", "short"):
            factors = torch.tensor(rope[f"{length}_factor"], dtype=torch.float32)
            family.tensors[f"rope_factors_{length}.weight"] = factors
        values["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config, "cpu")[1])
    elif kind not in ("default", "dynamic"):  # the second differs only past the context
        _refuse(family, f"this kind of {kind} RoPE")


def _is_usual_yarn(rope: dict[str, Any]) -> bool:
    usual = {
        "beta_fast": 32,
        "beta_slow": 1,
        "truncate": True,
        "attention_factor": None,
        "mscale": None,
    }
    return all(rope.get(key) in (None, value) for key, value in usual.items())


def _refuse(family: Family, feature: str) -> NoReturn:
    raise ExportError(
        f"This model has {feature}, which llama.cpp's {family.architecture} cannot compute.",
        "Export it --to hf.",
    )
