"""LoRA adapters: making one, putting it on a model, and reading and writing PEFT's format."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunesmith.config import TrainOptions, suggest
from tunesmith.errors import ConfigError, ModelError
from tunesmith.hardware import xla
from tunesmith.hardware.devices import Compute
from tunesmith.hardware.matmul import BACKENDS
from tunesmith.models.layers import Dropout, linear_layers, shape_of, swap_linear
from tunesmith.models.sources import ModelSource, Repository, open_tensors

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_NOTES = "tunesmith-adapter.json"
_KEY = re.compile(r"base_model\.model\.(?P<layer>.+)\.lora_(?P<half>[AB])\.weight")
# Options that are honoured here, or that cannot change what a finished adapter computes.
# Any other that is switched on is refused, so one that PEFT adds later is never ignored.
_UNDERSTOOD = {
    *("alpha_pattern", "auto_mapping", "base_model_name_or_path", "ensure_weight_tying"),
    *("eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern"),
    *("layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "peft_version"),
    *("qalora_group_size", "r", "rank_pattern", "revision", "runtime_config", "target_modules"),
    *("task_type", "use_rslora"),
}
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others alter the base
}


@dataclass(frozen=True, slots=True)
class LoraWeights:
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str
    config: dict[str, Any]  # PEFT's adapter_config.json
    branches: dict[str, LoraWeights]  # by the name of the layer
    base_revision: str | None = None  # these two are ours, and PEFT has no place for them
    quantize: str | None = None

    def check_fits(self, model: nn.Module) -> None:
        """A missing or unused tensor would lose part of the tune without a word."""
        layers = linear_layers(model)
        expected = {name for name in layers if _is_targeted(name, self.config)}
        problems = [f"the tensors for {name} are missing" for name in expected - {*self.branches}]
        for name, branch in self.branches.items():
            if name not in expected:
                problems.append(f"{name} is not a targeted linear layer of the decoder")
            elif (len(branch.b), branch.a.shape[1]) != shape_of(layers[name]):
                problems.append(f"{name} has another shape in the model")
        if problems or not expected:
            raise ModelError(
                f"{self.name} does not fit its base model: {min(problems, default='it is empty')}.",
                f"Check `base_model_name_or_path` in its {CONFIG}.",
            )

    def attach(self, model: nn.Module, compute: Compute, dropout: Dropout) -> "Adapter":
        """Returns the adapter as it lives in the model, so that it follows training."""
        self.check_fits(model)
        live = {}
        for name, branch in self.branches.items():
            layer = swap_linear(model, name, BACKENDS[compute.matmul])
            layer.adapt(
                branch.a.to(compute.device), branch.b.to(compute.device), branch.scale, dropout
            )
            assert layer.lora_a is not None
            assert layer.lora_b is not None
            live[name] = LoraWeights(layer.lora_a, layer.lora_b, branch.scale)
        return replace(self, branches=live)

    def on_host(self) -> "Adapter":
        """On a TPU pod, every host must call this."""
        branches = self.branches.items()
        moved = {n: LoraWeights(xla.to_host(b.a), xla.to_host(b.b), b.scale) for n, b in branches}
        return replace(self, branches=moved)

    def save(self, folder: Path) -> None:
        tensors = {
            f"base_model.model.{name}.lora_{half}.weight": tensor.detach().cpu()
            for name, branch in self.branches.items()
            for half, tensor in (("A", branch.a), ("B", branch.b))
        }
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
        (folder / CONFIG).write_text(json.dumps(self.config, indent=2) + "\n")
        notes = {"format": 1, "base_revision": self.base_revision, "quantize": self.quantize}
        (folder / _NOTES).write_text(json.dumps(notes, indent=2) + "\n")


def new_adapter(model: nn.Module, base: ModelSource, options: TrainOptions) -> Adapter:
    """Starts as PEFT's does: `a` uniform and `b` zero, so the model is unchanged."""
    if not linear_layers(model):
        raise ModelError(f"{base.name} has no linear layer to adapt.", "Use --method full.")
    layers, rank, alpha = choose_layers(model, options.target_modules), options.rank, options.alpha
    generator = torch.Generator().manual_seed(options.seed)
    branches = {}
    for name, layer in layers.items():
        outputs, inputs = shape_of(layer)
        a = torch.empty(rank, inputs).uniform_(-1, 1, generator=generator) / math.sqrt(inputs)
        branches[name] = LoraWeights(a, torch.zeros(outputs, rank), alpha / rank)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.repository.commit,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": options.dropout,
        "target_modules": _shortest_names(model, list(layers)),
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
        "bias": "none",
        "inference_mode": True,
    }
    # 8-bit arithmetic only stands in for the exact kind, so its adapter suits the base as it is.
    rounded = options.quantize if options.quantize == "nf4" else None
    return Adapter("The new adapter", config, branches, base.revision(), rounded)


def choose_layers(model: nn.Module, targets: Sequence[str] | None) -> dict[str, nn.Module]:
    layers = linear_layers(model)
    for target in targets or ():
        if not any(_ends_with(name, [target]) for name in layers):
            raise ConfigError(
                f"target_modules: {target!r} matches no linear layer in the model's decoder.",
                suggest(target, {name.rpartition(".")[2] for name in layers}),
            )
    return {n: layer for n, layer in layers.items() if targets is None or _ends_with(n, targets)}


def is_adapter(repository: Repository) -> bool:
    return (repository.folder / CONFIG).exists()


def read_adapter(repository: Repository) -> Adapter:
    name, config = repository.name, repository.read_json(CONFIG)
    for option, value in config.items():
        if value and option not in _UNDERSTOOD and value not in _ALLOWED.get(option, ()):
            raise _unsupported(name, f"it sets {option} to {value!r}")

    halves: dict[str, dict[str, Tensor]] = {}
    with open_tensors(*repository.fetch(WEIGHTS)) as file:
        for key in file.keys():  # noqa: SIM118
            if not (match := _KEY.fullmatch(key)):
                raise _unsupported(name, f"the tensor {key} would go unused")
            halves.setdefault(match["layer"], {})[match["half"]] = file.get_tensor(key)

    branches = {}
    for layer, pair in halves.items():
        rank = _for_layer(layer, config.get("rank_pattern"), config.get("r", 8))
        alpha = _for_layer(layer, config.get("alpha_pattern"), config.get("lora_alpha", 8))
        if len(pair) < 2 or not len(pair["A"]) == pair["B"].shape[1] == rank:
            raise ModelError(
                f"{name}: a tensor for {layer} is missing, or is not of rank {rank}.",
                "Save the adapter again.",
            )
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        branches[layer] = LoraWeights(pair["A"], pair["B"], scale)
    notes = repository.read_json(_NOTES)
    if notes.get("format", 1) != 1:
        raise ModelError(f"{name}: a newer tunesmith wrote this.", "Upgrade tunesmith.")
    return Adapter(name, config, branches, notes.get("base_revision"), notes.get("quantize"))


def _unsupported(name: str, reason: str) -> ModelError:
    return ModelError(
        f"{name}: tunesmith reads plain LoRA on linear layers, but {reason}.",
        "Merge it with PEFT's `merge_and_unload`, and use the merged model.",
    )


def _is_targeted(name: str, config: dict[str, Any]) -> bool:
    """PEFT's rules: a string is a pattern for the whole name, and a list holds its endings."""

    def matches(chosen: str | list[str] | None) -> bool:
        if isinstance(chosen, str):
            return chosen == "all-linear" or bool(re.fullmatch(chosen, name))
        return _ends_with(name, chosen or ())

    targets, depths = config.get("target_modules"), config.get("layers_to_transform")
    if matches(config.get("exclude_modules")) or not matches(targets):
        return False
    if depths in (None, []) or name in (targets or ()):
        return True
    depth = re.search(r"\.(\d+)\.", name)
    return bool(depth and int(depth[1]) in (depths if isinstance(depths, list) else [depths]))


def _for_layer(name: str, patterns: dict[str, float] | None, default: float) -> float:
    matching = (v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(matching, default)


def _shortest_names(model: nn.Module, names: list[str]) -> list[str]:
    """`q_proj` for all of them, where PEFT would take that to mean just these layers."""
    endings = sorted({name.rpartition(".")[2] for name in names})
    meant = [name for name, _ in model.named_modules() if _ends_with(name, endings)]
    return endings if meant == names else names


def _ends_with(name: str, endings: Sequence[str]) -> bool:
    return any(name == ending or name.endswith(f".{ending}") for ending in endings)
