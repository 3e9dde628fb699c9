"""The config of a model that starts from scratch: a named size, a model's own, or spelled out."""

from collections.abc import Mapping
from typing import Any

import transformers

from tunesmith.config import suggest
from tunesmith.errors import ConfigError, gist
from tunesmith.models.build import build_skeleton, quietly

_KEYS: tuple[str, ...] = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_KEYS += ("intermediate_size", "vocab_size", "max_position_embeddings", "tie_word_embeddings")
SIZES: dict[str, dict[str, Any]] = {
    name: {
        "model_type": "llama",
        **dict(zip(_KEYS, values, strict=True)),
        # Llama's usual 0.02 is this at a width of 1,000, and too small for a narrower model.
        "initializer_range": round((0.4 / values[0]) ** 0.5, 4),
    }
    for name, values in {
        "llama-10m": (384, 5, 6, 6, 1024, 4096, 256, True),
        "llama-30m": (512, 8, 8, 8, 1408, 8192, 512, True),
        "llama-125m": (768, 16, 12, 4, 2048, 32768, 1024, True),
        "llama-350m": (1024, 28, 16, 4, 2816, 32768, 2048, True),
        "llama-1b": (2048, 22, 32, 4, 5632, 32768, 2048, True),
        "llama-3b": (3072, 28, 24, 8, 8192, 65536, 2048, True),
        "llama-8b": (4096, 32, 32, 8, 14336, 128256, 2048, False),
    }.items()
}

_OLDER_NAMES = {"rope_theta", "rope_scaling", "torch_dtype", "partial_rotary_factor"}
_OF_THE_WEIGHTS = {"_name_or_path", "architectures", "dtype", "quantization_config", "torch_dtype"}
_MOST_LAYERS = 1024


def changed(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A config with `changes` applied. Raises on an unknown key, which transformers ignores."""
    kind = changes.get("model_type", base.get("model_type"))
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        guess = suggest(str(kind), transformers.CONFIG_MAPPING.keys())
        raise ConfigError(
            f"architecture: transformers has no model_type {kind!r}.",
            guess if guess.startswith("Did") else "Name one, as `model_type: llama`.",
        )
    with quietly():
        usual = transformers.CONFIG_MAPPING[kind]()
    base = base if kind == base.get("model_type") else {}
    known = {*usual.to_dict(), *usual.attribute_map, *base, *_OLDER_NAMES}
    for key in changes:
        if key not in known:
            raise ConfigError(f"architecture: {kind} has no {key!r}.", suggest(key, known))
    changes = {usual.attribute_map.get(key, key): _number(v) for key, v in changes.items()}
    outdated = _OF_THE_WEIGHTS | ({"layer_types"} if "num_hidden_layers" in changes else set())
    if "rope_theta" in changes and "rope_parameters" in base:
        theta = {"rope_theta": changes["rope_theta"]}
        changes = {"rope_parameters": base["rope_parameters"] | theta} | changes
    return {key: value for key, value in base.items() if key not in outdated} | changes


def config_of(values: Mapping[str, Any]) -> transformers.PreTrainedConfig:
    """The config that these values give. Raises unless a model can be built from it."""
    try:
        with quietly():
            config = transformers.AutoConfig.for_model(**values)
        text = config.get_text_config(decoder=True)
        if getattr(text, "num_hidden_layers", 0) > _MOST_LAYERS:
            raise ValueError(f"it has over {_MOST_LAYERS:,} layers")
        heads = getattr(text, "num_attention_heads", 1)
        if heads % (getattr(text, "num_key_value_heads", None) or 1):
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        build_skeleton(config)
    except Exception as error:  # each config class validates in its own way
        reason = " ".join(str(error).split())[:300].rstrip(".") or gist(error)
        raise ConfigError(f"architecture: {reason}.", "Correct that value.") from None
    return config


def _number(value: object) -> object:
    """A string of a number as a float, since YAML reads 1e-5 as a string."""
    try:
        return float(value) if isinstance(value, str) and value[:1].isdigit() else value
    except ValueError:
        return value
