"""Model Zoo's `model` section as a transformers config. Absent keys have Model Zoo's defaults."""

from typing import Any

from tunesmith.compat.keys import Section
from tunesmith.errors import ConfigError

_FAMILIES = {
    ("rotary", "rmsnorm", "swiglu"): "llama",
    ("learned", "layernorm", "gelu"): "gpt2",
}
_SIZES = {
    "vocab_size": ("vocab_size", 50257),
    "hidden_size": ("hidden_size", 768),
    "num_hidden_layers": ("num_hidden_layers", 12),
    "num_heads": ("num_attention_heads", 12),
    "max_position_embeddings": ("max_position_embeddings", 1024),
}
# With any other value, the model would not be the one that the file describes.
_FIXED: dict[str, object] = {
    "attention_type": "scaled_dot_product",
    "embedding_layer_norm": False,
    "use_bias_in_output": False,
    "norm_first_sandwich": False,
    "embeddings_scale": 1,
    **dict.fromkeys(("mup_base_hidden_size", "pos_scaling_extra_args", "attention_inner_dim")),
    **dict.fromkeys(("attention_logit_softcapping", "final_logit_softcapping", "moe")),
    "attention_qk_norm_layer": None,
}
_LOSS_DEFAULTS = {"loss_scaling": "num_tokens", "loss_weight": 1}
_DROPOUTS = ("dropout_rate", "attention_dropout_rate", "embedding_dropout_rate")
_REMEDY = "Remove that key, and spell the model out under `architecture` in the result."


def architecture_of(model: Section) -> dict[str, Any]:
    """The transformers config of the Llama, Mistral or GPT-2 that a `model` section describes."""
    parts = {"position_embedding_type": "learned", "norm_type": "layernorm", "nonlinearity": "gelu"}
    kind = tuple(model.take(key, str, default) for key, default in parts.items())
    if kind not in _FAMILIES:
        raise ConfigError(
            f"{model.file}: a model with {', '.join(kind)} is neither a Llama nor a GPT-2.",
            "Remove `model`, and spell it out under `architecture` in the result.",
        )
    for key, required in _FIXED.items():
        if model.take(key, default=required) != required:
            raise model.refusal(key, "transformers' Llama and GPT-2 have no such part", _REMEDY)
    for key in ("name", "model_name"):
        model.take(key)
    for key, default in _LOSS_DEFAULTS.items():
        if model.take(key, default=default) != default:
            model.drop(key, "a step's loss is always the mean over its trained tokens")
    for key in _DROPOUTS:
        if model.take(key, float):
            model.drop(key, "a model's own dropout is always off")

    config = {"model_type": _FAMILIES[kind]}
    config |= {ours: model.take(key, int, default) for key, (ours, default) in _SIZES.items()}
    config["tie_word_embeddings"] = model.take("share_embedding_weights", bool, True)
    config["initializer_range"] = model.take("initializer_range", float, 0.02)
    inner = model.take("filter_size", int, 3072)
    epsilon = model.take("layer_norm_epsilon", float, 1e-5)
    if config["model_type"] == "llama":
        config |= {"intermediate_size": inner, "rms_norm_eps": epsilon}
        return config | _llama(model, config)
    attention = model.take("attention_module", str, "aiayn_attention")
    if attention != "aiayn_attention" or not all(_biases(model)):
        problem = f"{model.file}: GPT-2 needs all biases, and multi-head attention."
        raise ConfigError(problem, _REMEDY)
    return config | {"n_inner": inner, "layer_norm_epsilon": epsilon, "activation_function": "gelu"}


def _llama(model: Section, config: dict[str, Any]) -> dict[str, Any]:
    """The config keys particular to Llama, or to Mistral if there is a sliding window."""
    heads, groups = config["num_attention_heads"], model.section("extra_attention_params")
    is_grouped = model.take("attention_module", str) == "multiquery_attention"
    head_dim = config["hidden_size"] // max(heads, 1)
    if model.take("rotary_dim", int, head_dim) != head_dim:
        raise model.refusal("rotary_dim", f"Llama rotates all {head_dim} values of a head", _REMEDY)
    projections, output, mlp = _biases(model)
    if projections != output:
        raise model.refusal(
            "use_ffn_bias_in_attention",
            "Llama has biases on all four attention projections or on none",
            _REMEDY,
        )
    rope = {"rope_type": "default", "rope_theta": model.take("rope_theta", float, 10000.0)}
    if (factor := model.take("pos_scaling_factor", float, 1.0)) != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    values = {
        "num_key_value_heads": groups.take("num_kv_groups", int, 1) if is_grouped else heads,
        "rope_parameters": rope,
    }
    if window := model.take("attention_sliding_window_length", int):
        if projections or mlp or model.take("sliding_window_every_other_decoder_layer"):
            raise model.refusal(
                "attention_sliding_window_length",
                "only Mistral's kind of sliding window is supported",
                _REMEDY,
            )
        return values | {"model_type": "mistral", "sliding_window": window}
    return values | {"attention_bias": projections, "mlp_bias": mlp}


def _biases(model: Section) -> list[bool]:
    """Whether the q, k and v projections, the output projection and the MLP have biases."""
    keys = ("use_projection_bias_in_attention", "use_ffn_bias_in_attention", "use_ffn_bias")
    return [model.take(key, bool, True) for key in keys]
