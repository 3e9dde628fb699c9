"""Building transformers' own model classes from a config."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from packaging.version import InvalidVersion, Version
from torch import nn

from tunesmith.errors import ModelError, gist
from tunesmith.models.structure import is_multimodal

UPGRADE = "pip install --upgrade transformers"


def model_class(config: transformers.PreTrainedConfig) -> Any:
    """The auto class that builds a model as its publisher ships it, or None if it is no LM."""
    if is_multimodal(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else None


def build_model(
    config: transformers.PreTrainedConfig,
    dtype: torch.dtype = torch.float32,
    attention: str | None = None,
) -> nn.Module:
    """A frozen model with random weights. It stays in eval mode, so its own dropout is off."""
    with quietly():
        model: nn.Module = model_class(config).from_config(
            copy.deepcopy(config),
            dtype=dtype,
            attn_implementation=attention or stock_attention(config),
        )
    return model.eval().requires_grad_(False)


def build_skeleton(
    config: transformers.PreTrainedConfig,
    dtype: torch.dtype = torch.float32,
    attention: str | None = None,
) -> nn.Module:
    """A model on the meta device: its modules and shapes, with no memory behind them."""
    try:
        with torch.device("meta"):
            return build_model(config, dtype, attention)
    except Exception as error:  # such as a KeyError for a new activation or kind of RoPE
        if upgrade := upgrade_for(config.transformers_version):
            problem = f"{config.name_or_path}: transformers cannot build it ({gist(error)})."
            raise ModelError(problem, upgrade) from None
        if isinstance(error, ImportError):  # as of timm, for a tower
            reason = " ".join(str(error).split())
            problem = f"{config.name_or_path}: transformers cannot build it: {reason}"
            raise ModelError(problem, "Install that library.") from None
        raise


def fill_buffers(skeleton: Any, device: torch.device) -> None:
    """Compute what no file holds, such as RoPE's frequencies, as `from_pretrained` does."""
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=device))
    skeleton.initialize_weights()


def stock_attention(config: transformers.PreTrainedConfig) -> str | None:
    """The attention implementation: transformers' default, or eager for soft-capped logits."""
    capped = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    return "eager" if capped else None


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
