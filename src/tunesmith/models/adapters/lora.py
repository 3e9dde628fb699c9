"""LoRA adapters: creating one, attaching it to a model, and loading and saving PEFT's format."""

import json
import logging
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

from tunesmith import shell
from tunesmith.config import TrainOptions, suggest
from tunesmith.errors import ConfigError, ModelError
from tunesmith.hardware import xla
from tunesmith.hardware.devices import Compute
from tunesmith.models.adapters import mlx
from tunesmith.models.layers import Dropout, linear_layers, shape_of, swap_linear
from tunesmith.models.sources import ModelSource, Repository, open_tensors
from tunesmith.models.weights import keys, selection

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_NOTES = "tunesmith-adapter.json"
_PICKLE = "adapter_model.bin"
_WEIGHT_FILES = (WEIGHTS, _PICKLE, mlx.WEIGHTS)  # the first two in PEFT's order
_KEY = re.compile(
    r"base_model\.model\.(module\.)?(?P<layer>.+)\.lora_(?P<half>[AB])(\.default)?\.weight"
)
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
    """One layer's LoRA matrices. They add `scale * b @ a` to its weight."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter: its PEFT config, and the matrices of each layer that it adapts."""

    name: str
    config: dict[str, Any]  # PEFT's adapter_config.json
    branches: dict[str, LoraWeights]  # by the name of the layer
    base_revision: str | None = None  # these two are ours, and PEFT has no place for them
    quantize: str | None = None

    def check_fits(self, model: nn.Module) -> None:
        """Raise unless the tensors match the targeted layers one for one, in name and shape."""
        layers, modules = linear_layers(model), dict(model.named_modules())
        expected = {name for name in layers if _is_targeted(name, self.config)}
        problems = [f"the tensors for {name} are missing" for name in expected - {*self.branches}]
        for name, branch in self.branches.items():
            if name not in layers and name in modules:
                raise _unsupported(self.name, f"it adapts {name}, which is not in a decoder layer")
            if name not in expected:
                problems.append(f"{name} is not a targeted linear layer of the decoder")
            elif (len(branch.b), branch.a.shape[1]) != shape_of(layers[name]):
                problems.append(f"{name} has another shape in the model")
        if problems or not expected:
            raise ModelError(
                f"{self.name} does not fit its base model: {min(problems, default='it is empty')}.",
                f"Check `base_model_name_or_path` and `target_modules` in its {CONFIG}.",
            )

    def attach(self, model: nn.Module, compute: Compute, dropout: Dropout) -> "Adapter":
        """Add the LoRA branches to `model`, and return an adapter that shares its parameters."""
        self.check_fits(model)
        live = {}
        for name, branch in self.branches.items():
            layer = swap_linear(model, name, compute.multiply)
            layer.adapt(
                branch.a.to(compute.device), branch.b.to(compute.device), branch.scale, dropout
            )
            assert layer.lora_a is not None
            assert layer.lora_b is not None
            live[name] = LoraWeights(layer.lora_a, layer.lora_b, branch.scale)
        return replace(self, branches=live)

    def on_host(self) -> "Adapter":
        """The adapter with its tensors on the CPU. On a TPU pod, every host must call this."""
        branches = self.branches.items()
        moved = {n: LoraWeights(xla.to_host(b.a), xla.to_host(b.b), b.scale) for n, b in branches}
        return replace(self, branches=moved)

    def cast(self, dtype: torch.dtype) -> "Adapter":
        """The adapter with its matrices rounded to `dtype`."""
        branches = self.branches.items()
        cast = {n: LoraWeights(b.a.to(dtype), b.b.to(dtype), b.scale) for n, b in branches}
        return replace(self, branches=cast)

    def save(self, folder: Path) -> None:
        """Write PEFT's two files, and a third with the base model's revision and quantisation."""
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
    """An adapter initialised as in PEFT: `a` uniform and `b` zero, so the model is unchanged."""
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
    """The decoder's linear layers whose names end in one of `targets`, or all of them."""
    layers = linear_layers(model)
    for target in targets or ():
        if not any(_ends_with(name, [target]) for name in layers):
            raise ConfigError(
                f"target_modules: {target!r} matches no linear layer in the model's decoder.",
                suggest(target, {name.rpartition(".")[2] for name in layers}),
            )
    return {n: layer for n, layer in layers.items() if targets is None or _ends_with(n, targets)}


def is_adapter(repository: Repository) -> bool:
    """Whether it holds an adapter, and not just an adapter's config left beside a whole model."""
    if not (repository.folder / CONFIG).exists():
        return False
    if repository.names().isdisjoint(_WEIGHT_FILES) and _holds_a_model(repository):
        log.warning(
            f"{repository.name}: {CONFIG} is ignored, since no adapter's weights are there."
        )
        return False
    return True


def read_adapter(repository: Repository) -> Adapter:
    """The adapter that PEFT, mlx-lm or tunesmith saved there."""
    name, (config, tensors) = repository.name, _read_files(repository)
    halves: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(keys.unwrapped(key))):
            raise _unsupported(name, f"the tensor {key} would go unused")
        halves.setdefault(match["layer"], {})[match["half"]] = tensor

    branches = {}
    for layer, pair in halves.items():
        rank = _for_layer(layer, config.get("rank_pattern"), config.get("r", 8))
        alpha = _for_layer(layer, config.get("alpha_pattern"), config.get("lora_alpha", 8))
        if len(pair) < 2 or not pair["A"].shape[:-1] == pair["B"].shape[1:] == (rank,):
            raise ModelError(
                f"{name}: a tensor for {layer} is missing, or is not of rank {rank}.",
                f"Use the {CONFIG} that was saved with these tensors. If it is that one, gather "
                "any sharded weights and save the adapter again.",
            )
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        branches[layer] = LoraWeights(pair["A"], pair["B"], scale)
    notes = repository.read_json(_NOTES)
    if notes.get("format", 1) != 1:
        raise ModelError(f"{name}: a newer tunesmith wrote this.", "Upgrade tunesmith.")
    if _holds_a_model(repository):
        if not (notes or repository.commit):  # as transformers does
            config["base_model_name_or_path"], config["revision"] = str(repository.folder), None
        log.warning(
            f"{name} holds both a model and an adapter. The adapter is applied to "
            f"{config.get('base_model_name_or_path')}. If the model has it merged in already, "
            "keep the two in separate folders."
        )
    return Adapter(name, config, branches, notes.get("base_revision"), notes.get("quantize"))


def _holds_a_model(repository: Repository) -> bool:
    names = repository.names()
    return "config.json" in names and selection.has_weights(names)


def _read_files(repository: Repository) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """An adapter's config and tensors, in PEFT's terms."""
    name, config, names = repository.name, repository.read_json(CONFIG), repository.names()
    expected = mlx.WEIGHTS if "lora_parameters" in config else WEIGHTS
    weights, *ignored = [file for file in _WEIGHT_FILES if file in names] or [expected]
    if ignored and not repository.commit:
        log.warning(f"{name}: as in PEFT, the adapter is {weights}, and not {ignored[0]}.")
    if weights != mlx.WEIGHTS:
        _require_plain_lora(name, config)
    if weights == _PICKLE:
        raise _pickled(repository)
    with open_tensors(repository.fetch_tensors(weights)[0]) as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    return mlx.as_peft(name, config, tensors) if weights == mlx.WEIGHTS else (config, tensors)


def _pickled(repository: Repository) -> ModelError:
    """The error for an adapter in PEFT's older format, with the command that converts it."""
    script = (
        "import torch; from safetensors.torch import save_file; "
        f"w = torch.load('{_PICKLE}', 'cpu', weights_only=True); "
        f"save_file({{k: w[k].contiguous().clone() for k in w}}, '{WEIGHTS}')"
    )
    first, go = "Convert it", f"cd {shell.quote(str(repository.folder))}"
    if repository.commit:
        first = "Convert a copy, and name its folder"
        go = f"hf download {shell.quote(repository.name)} --local-dir adapter && cd adapter"
    return ModelError(
        f"{repository.name}: its weights are a pickle ({_PICKLE}), and adapters are read only "
        "from safetensors.",
        f'{first}: {go} && python -c "{script}"',
    )


def _require_plain_lora(name: str, config: dict[str, Any]) -> None:
    # Merging helps neither of the first two: one has nothing to merge, and one no head for text.
    if "num_virtual_tokens" in config or "adapter_len" in config:
        raise ModelError(
            f"{name} is a learned prompt ({config.get('peft_type')}), not LoRA.",
            "Run it with PEFT, or train a LoRA adapter on its base model.",
        )
    if config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise ModelError(
            f"{name} is an adapter for {config['task_type']}, not for generating text.",
            "Run it with PEFT, or train a LoRA adapter on its base model.",
        )
    for option, value in config.items():
        if value and option not in _UNDERSTOOD and value not in _ALLOWED.get(option, ()):
            raise _unsupported(name, f"it sets {option} to {value!r}")


def _unsupported(name: str, reason: str) -> ModelError:
    return ModelError(
        f"{name}: tunesmith reads plain LoRA on linear layers, but {reason}.",
        "Merge it with PEFT's `merge_and_unload`, and use the merged model.",
    )


def _is_targeted(name: str, config: dict[str, Any]) -> bool:
    """Whether PEFT adapts this layer: a string is a regex for its name, and a list has suffixes."""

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
    """`target_modules` for these layers: suffixes such as `q_proj`, if they match no others."""
    endings = sorted({name.rpartition(".")[2] for name in names})
    meant = [name for name, _ in model.named_modules() if _ends_with(name, endings)]
    return endings if meant == names else names


def _ends_with(name: str, endings: Sequence[str]) -> bool:
    return any(name == ending or name.endswith(f".{ending}") for ending in endings)
