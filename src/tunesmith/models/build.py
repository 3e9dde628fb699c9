"""Reading a config, and building transformers' own model class from it or from scratch."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from packaging.version import InvalidVersion, Version
from torch import nn
from transformers import AutoConfig, PreTrainedConfig

from tunesmith.backends.cuda.recurrence import hide_without_gpu
from tunesmith.config import suggest
from tunesmith.errors import ConfigError, ModelError
from tunesmith.models.quantization import quantization_of
from tunesmith.models.sources import ModelSource, Repository, refuse_folder
from tunesmith.models.structure import is_multimodal, keep_mixers_in_torch

UPGRADE = "pip install --upgrade transformers"

_OLDER_NAMES = {"rope_theta", "rope_scaling", "torch_dtype", "partial_rotary_factor"}
_OF_THE_WEIGHTS = {"_name_or_path", "architectures", "dtype", "quantization_config", "torch_dtype"}
_MOST_LAYERS = 1024


def open_model(repository: Repository) -> ModelSource:
    """Read and check a model's config, without touching its weights."""
    name, raw = repository.name, repository.read_json("config.json")
    if not raw:
        refuse_folder(repository)
    if not isinstance(kind := raw.get("model_type"), str):
        raise ModelError(
            f"{name}: config.json has no model_type, so this is not a transformers model.",
            "Name a copy in transformers' format, or add the model_type of its family.",
        )
    upgrade = upgrade_for(raw.get("transformers_version"))
    if kind not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{name}: transformers {transformers.__version__} has no model of the type {kind!r}.",
            "It needs its own code, and tunesmith never runs code that comes with a model. Choose "
            "another, unless a newer transformers has this type."
            if "auto_map" in raw
            else upgrade or f"Check that name. If it is a new family, run: {UPGRADE}",
        )
    quantization = quantization_of(name, raw)
    try:
        with quietly():
            config = AutoConfig.from_pretrained(repository.folder, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        remedy = upgrade or "Correct that value."
        raise ModelError(f"{name}: config.json: {one_line(error)}.", remedy) from None
    is_masked = "Masked" in str(config.architectures)
    is_encoder = is_masked and getattr(config, "is_decoder", None) is False
    if not model_class(config) or config.is_encoder_decoder or is_encoder:
        raise ModelError(
            f"{name}: a {config.model_type} model is not a decoder.",
            "Choose a causal language model, such as HuggingFaceTB/SmolLM2-135M-Instruct.",
        )
    vars(config).pop("quantization_config", None)  # the model is built as if it were in 16 bits
    source = ModelSource(repository, config, quantization=quantization)
    text = source.text_config
    pad, rows = getattr(text, "pad_token_id", None), getattr(text, "vocab_size", None)
    if isinstance(pad, int) and rows and not -rows <= pad < rows:  # nn.Embedding would assert
        source.warn(f"pad_token_id {pad} is past its {rows:,} embeddings, so it is left unset.")
        text.pad_token_id = None
    return source


def model_class(config: PreTrainedConfig) -> Any:
    """The auto class that builds a model as its publisher ships it, or None if it is no LM."""
    if is_multimodal(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else None


def build_model(
    config: PreTrainedConfig, dtype: torch.dtype = torch.float32, attention: str | None = None
) -> nn.Module:
    """A frozen model with random weights. It stays in eval mode, so its own dropout is off."""
    if getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None):
        attention = attention or "eager"  # SDPA would ignore the soft cap
    kind, config = model_class(config), copy.deepcopy(config)
    hide_without_gpu()
    with quietly():
        model: nn.Module = kind.from_config(config, dtype=dtype, attn_implementation=attention)
    keep_mixers_in_torch(model)
    return model.eval().requires_grad_(False)


def build_skeleton(
    config: PreTrainedConfig, dtype: torch.dtype = torch.float32, attention: str | None = None
) -> Any:
    """A model on the meta device: its modules and shapes, with no memory behind them."""
    try:
        with torch.device("meta"):
            return build_model(config, dtype, attention)
    except Exception as error:  # such as a KeyError for a new activation or kind of RoPE
        problem = f"{config.name_or_path}: transformers cannot build it: {one_line(error)}."
        if upgrade := upgrade_for(config.transformers_version):
            raise ModelError(problem, upgrade) from None
        if isinstance(error, ImportError):  # as of timm, for a vision tower
            raise ModelError(problem, "Install that library.") from None
        raise


def fill_buffers(skeleton: Any, device: torch.device) -> None:
    """Compute what no file holds, such as RoPE's frequencies, as `from_pretrained` does."""
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=device))
    skeleton.initialize_weights()


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' progress bars and warnings during the block."""
    logging = transformers.utils.logging
    verbosity, hook = logging.get_verbosity(), logging.set_tqdm_hook(_no_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def one_line(error: Exception) -> str:
    """The start of transformers' error on one line, since its first line may not give the cause."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def _no_bar(factory: type, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return factory(*args, **kwargs | {"disable": True})


def upgrade_for(saved_by: object) -> str | None:
    """The remedy for a model that fails to load, if its config's `transformers_version` is newer.

    A newer version alone is no reason to refuse or warn: most such models load.
    """
    with suppress(InvalidVersion):
        needed = Version(Version(str(saved_by)).base_version)
        if needed > Version(transformers.__version__):
            return (
                f"It was saved by transformers {needed}, and this is {transformers.__version__}. "
                f"Run: {UPGRADE}\nIf another package, such as vLLM, holds transformers back, "
                "give tunesmith an environment of its own."
            )
    return None


def changed_config(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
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


def config_of(values: Mapping[str, Any]) -> PreTrainedConfig:
    """The config that these values give. Raises unless a model can be built from it."""
    try:
        with quietly():
            config = AutoConfig.for_model(**values)
        text = config.get_text_config(decoder=True)
        if getattr(text, "num_hidden_layers", 0) > _MOST_LAYERS:
            raise ValueError(f"it has over {_MOST_LAYERS:,} layers")
        heads = getattr(text, "num_attention_heads", 1)
        if heads % (getattr(text, "num_key_value_heads", None) or 1):
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        build_skeleton(config)
    except Exception as error:  # each config class validates in its own way
        raise ConfigError(f"architecture: {one_line(error)}.", "Correct that value.") from None
    return config


def _number(value: object) -> object:
    """A string of a number as a float, since YAML reads 1e-5 as a string."""
    try:
        return float(value) if isinstance(value, str) and value[:1].isdigit() else value
    except ValueError:
        return value
