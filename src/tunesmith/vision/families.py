"""The model families that are trained on images, and how each one's resolution is capped."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tunesmith.vision.pictures import Settings

_GEMMA4_TOKENS = (70, 140, 280, 560, 1120)  # the budgets that its processor takes


class VisionFamily(NamedTuple):
    """What tunesmith must know of a family, because the family's own code cannot be asked."""

    # From a stock image processor and a side in pixels, the settings that keep within both.
    resolution: Callable[[Any, float], Settings]
    patches_per_token: Callable[[Any], int]  # from the model's config


def _by_side(processor: Any, side: float) -> Settings:
    return {"size": {"longest_edge": int(min(processor.size["longest_edge"], side))}}


def _by_area(processor: Any, side: float) -> Settings:
    edges = ("shortest_edge", "longest_edge")  # which are numbers of pixels, despite their names
    return {"size": {edge: int(min(processor.size[edge], side**2)) for edge in edges}}


def _by_tokens(processor: Any, side: float) -> Settings:
    fitting = side**2 / (processor.patch_size * processor.pooling_kernel_size) ** 2
    most = min(processor.max_soft_tokens, fitting)
    return {"max_soft_tokens": max([_GEMMA4_TOKENS[0], *(n for n in _GEMMA4_TOKENS if n <= most)])}


def _gemma3_patches(config: Any) -> int:
    side = config.vision_config.image_size // config.vision_config.patch_size
    return int(side**2 // config.mm_tokens_per_image)


_SMOLVLM = VisionFamily(_by_side, lambda config: config.scale_factor**2)
_QWEN = VisionFamily(_by_area, lambda config: config.vision_config.spatial_merge_size**2)

FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOLVLM),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "gemma3": VisionFamily(lambda processor, side: {}, _gemma3_patches),  # its size is fixed
    "gemma4": VisionFamily(_by_tokens, lambda config: config.vision_config.pooling_kernel_size**2),
    "mistral3": VisionFamily(_by_side, lambda config: config.spatial_merge_size**2),
}


def family_of(config: Any) -> VisionFamily | None:
    """The family of a model that can be given images, or None for any other model."""
    return FAMILIES.get(config.model_type) if getattr(config, "vision_config", None) else None
