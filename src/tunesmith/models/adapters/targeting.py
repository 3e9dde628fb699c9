"""An adapter's target modules: the default ones, those that the user names, and PEFT's rules."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from tunesmith.config import suggest
from tunesmith.errors import ConfigError
from tunesmith.models import structure


def choose_layers(model: nn.Module, targets: Sequence[str] | None) -> dict[str, nn.Module]:
    """The decoder's linear layers whose names end in one of `targets`, or else the usual ones."""
    layers = structure.linear_layers(model)
    if targets is None:
        return {name: layer for name, layer in layers.items() if _is_usual(model, name)}
    for target in targets:
        is_a_layer = any(ends_with(name, [target]) for name in layers)
        if not is_a_layer and not choose_stacks(model, [target]):
            known = {name.rpartition(".")[2] for name in layers}
            raise ConfigError(
                f"target_modules: {target!r} matches no linear layer in the model's decoder.",
                suggest(target, known | ({"experts"} if structure.expert_stacks(model) else set())),
            )
    return {name: layer for name, layer in layers.items() if ends_with(name, targets)}


def choose_stacks(model: nn.Module, targets: Sequence[str] | None) -> list[str]:
    """The stacks of experts that `targets` name, as `experts` or `experts.down_proj`, or all."""
    named = [target for target in targets or () if "experts" in target.split(".")]
    return [
        name
        for name in structure.expert_stacks(model)
        if targets is None or ends_with(name, named) or ends_with(name.rpartition(".")[0], named)
    ]


def expert_rank(rank: int, experts_per_token: int) -> int:
    """Each expert's rank, so that the ranks of a token's experts add up to the layer's rank."""
    return max(1, rank // max(1, experts_per_token))


def is_targeted(name: str, config: dict[str, Any]) -> bool:
    """Whether PEFT adapts this layer: a string is a regex for its name, and a list has suffixes."""

    def matches(chosen: str | list[str] | None) -> bool:
        if isinstance(chosen, str):
            return chosen == "all-linear" or bool(re.fullmatch(chosen, name))
        return ends_with(name, chosen or ())

    targets, depths = config.get("target_modules"), config.get("layers_to_transform")
    if matches(config.get("exclude_modules")) or not matches(targets):
        return False
    if depths in (None, []) or name in (targets or ()):
        return True
    depth = re.search(r"\.(\d+)\.", name)
    return bool(depth and int(depth[1]) in (depths if isinstance(depths, list) else [depths]))


def target_modules(model: Any, names: list[str]) -> list[str]:
    """PEFT's `target_modules` for these layers: suffixes such as `q_proj`, or else full names.

    PEFT would also match a suffix in a vision tower, which `model` may lack, and in fused experts.
    """
    endings = sorted({name.rpartition(".")[2] for name in names})
    meant = [name for name, _ in model.named_modules() if ends_with(name, endings)]
    is_plain = not structure.is_multimodal(model.config)
    return endings if meant == names and is_plain and not structure.expert_stacks(model) else names


def ends_with(name: str, endings: Sequence[str]) -> bool:
    """Whether the last parts of a dotted name are one of `endings`."""
    return any(name == ending or name.endswith(f".{ending}") for ending in endings)


def _is_usual(model: nn.Module, name: str) -> bool:
    """Whether a layer is adapted by default. Routers, indexers and Mamba's `out_proj` are not."""
    *path, own = name.split(".")
    parent = model.get_submodule(".".join(path))
    is_router = "router" in (*path, own) or (own == "gate" and hasattr(parent, "experts"))
    return not (is_router or "indexer" in path or (own == "out_proj" and hasattr(parent, "D")))
