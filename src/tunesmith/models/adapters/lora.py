"""An adapter: making a new one, attaching it to a model, and saving it in PEFT's format."""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunesmith.backends import backend_of
from tunesmith.backends.devices import Compute
from tunesmith.config import Settings
from tunesmith.errors import ConfigError, ModelError
from tunesmith.models import structure
from tunesmith.models.adapters import targeting
from tunesmith.models.adapters.parts import ExpertLora, LoraWeights, Part, TokenRows, with_tensors
from tunesmith.models.layers import Dropout
from tunesmith.models.sources import ModelSource
from tunesmith.models.vision.tower import tower_of

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NOTES = "tunesmith-adapter.json"

Read = Callable[[str], Tensor]
"""Gives a parameter of the base model, by name, as training will see it."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """An adapter's PEFT config, and what it adds to each parameter of its base."""

    name: str
    config: dict[str, Any]  # PEFT's adapter_config.json
    branches: dict[str, Part]  # by the name of the parameter
    base_revision: str | None = None  # this and the rest are ours, and PEFT has no place for them
    quantize: str | None = None
    quantize_experts: bool = False  # whether that took in the experts
    on_vision: frozenset[str] = frozenset()  # those of `branches` that are in the vision tower
    base_hash: str | None = None  # of a base on the Hub, by which a copy of it is known

    def attach(self, model: nn.Module, compute: Compute, dropout: Dropout) -> "Adapter":
        """Add it to `model`, and return an adapter that shares the model's parameters."""
        if self.on_vision:
            tower_of(model).join(model)
        parts = self.branches.items()
        return replace(self, branches={n: p.attach(model, n, compute, dropout) for n, p in parts})

    def on_host(self) -> "Adapter":
        """The adapter with its tensors on the CPU. On a TPU pod, every host must call this."""
        return self._with_tensors(lambda tensor: backend_of(tensor.device).to_host(tensor))

    def cast(self, dtype: torch.dtype) -> "Adapter":
        """The adapter with its tensors rounded to `dtype`."""
        return self._with_tensors(lambda x: x.to(dtype))

    def peft_tensors(self) -> dict[str, Tensor]:
        """Its state dict, in PEFT's names."""
        return {
            f"base_model.model.{key}": tensor.detach().cpu().contiguous()
            for name, part in self.branches.items()
            for key, tensor in part.for_peft(name).items()
        }

    def save(self, folder: Path) -> None:
        """Write PEFT's two files, and a third with the base model's revision and quantisation."""
        save_file(self.peft_tensors(), folder / WEIGHTS, metadata={"format": "pt"})
        (folder / CONFIG).write_text(json.dumps(self.config, indent=2) + "\n")
        notes = {"format": 1, "base_revision": self.base_revision, "quantize": self.quantize}
        notes |= {"quantize_experts": True} if self.quantize_experts else {}
        notes |= {"base_hash": self.base_hash} if self.base_hash else {}
        (folder / NOTES).write_text(json.dumps(notes, indent=2) + "\n")

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Adapter":
        return replace(
            self, branches={n: with_tensors(p, change) for n, p in self.branches.items()}
        )


def new_adapter(
    model: Any, base: ModelSource, settings: Settings, read: Read | None = None
) -> Adapter:
    """An adapter initialised as in PEFT, so that the model is unchanged.

    `read` is needed for DoRA and for embeddings, which start from the base's weights.
    """
    if not structure.linear_layers(model):
        raise ModelError(f"{base.name} has no linear layer to adapt.", "Use --method full.")
    layers, rank = targeting.choose_layers(model, settings.lora.target_modules), settings.lora.rank
    on_vision = structure.vision_layers(model) if settings.model.train_vision else {}
    layers |= on_vision
    scale = settings.lora.alpha / (math.sqrt(rank) if settings.lora.rslora else rank)
    generator = torch.Generator().manual_seed(settings.run.seed)

    def matrices(*experts: int, outputs: int, inputs: int, rank: int) -> tuple[Tensor, Tensor]:
        a = torch.empty(*experts, rank, inputs).uniform_(-1, 1, generator=generator)
        return a / math.sqrt(inputs), torch.zeros(*experts, outputs, rank)

    branches: dict[str, Part] = {}
    for name, layer in layers.items():
        (outputs, inputs), magnitude = structure.shape_of(layer), None
        if settings.lora.dora:
            assert read
            magnitude = (
                read(f"{name}.weight").float().norm(dim=0 if isinstance(layer, Conv1D) else 1)
            )
        pair = matrices(outputs=outputs, inputs=inputs, rank=rank)
        branches[f"{name}.weight"] = LoraWeights(*pair, scale, magnitude)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.repository.commit,
        "r": rank,
        "lora_alpha": _plain(settings.lora.alpha),
        "lora_dropout": settings.lora.dropout,
        "target_modules": targeting.target_modules(model, list(layers)),
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
        "bias": "none",
        "inference_mode": True,
    }
    config |= {"use_dora": True} if settings.lora.dora else {}
    config |= {"use_rslora": True} if settings.lora.rslora else {}

    modules, stacks = (
        structure.expert_stacks(model),
        targeting.choose_stacks(model, settings.lora.target_modules),
    )
    if stacks and settings.lora.dora:
        if settings.lora.target_modules:
            problem = "target_modules names the experts, and PEFT has no DoRA for them."
            raise ConfigError(problem, "Add --no-dora, or leave the experts out.")
        log.warning("The experts stay frozen, since PEFT has no DoRA for them.")
    elif stacks:
        each = targeting.expert_rank(rank, structure.experts_per_token(base.text_config))
        for name, following in zip(stacks, [*stacks[1:], ""], strict=True):
            experts, outputs, inputs = structure.stack_shape(model, name)
            pair = matrices(experts, outputs=outputs, inputs=inputs, rank=each)
            is_inner = modules.get(following) is modules[name]
            branches[name] = ExpertLora(*pair, scale, modules[name].is_transposed, is_inner)
        endings = sorted({".".join(name.split(".")[-2:]) for name in stacks})
        alpha = _plain(scale * (math.sqrt(each) if settings.lora.rslora else each))
        config |= {"target_parameters": stacks, "lora_dropout": 0.0}  # PEFT takes none with those
        config |= {
            "rank_pattern": dict.fromkeys(endings, each),
            "alpha_pattern": dict.fromkeys(endings, alpha),
        }

    if settings.lora.train_embeddings or base.trained_ids:
        assert read
        rows, of_rows = _token_rows(
            model, None if settings.lora.train_embeddings else base.trained_ids, read
        )
        branches, config = branches | rows, config | of_rows
    # 8-bit arithmetic only stands in for the exact kind, so its adapter suits the base as it is.
    rounded = settings.model.quantize if settings.model.quantize == "nf4" else None
    adapter = Adapter(
        "The new adapter", config, branches, base.revision(), rounded, bool(rounded and modules)
    )
    in_tower = frozenset(f"{name}.weight" for name in on_vision)
    return replace(adapter, on_vision=in_tower, base_hash=_hash_if_on_the_hub(base))


def continued(adapter: Adapter, base: ModelSource, settings: Settings) -> Adapter:
    """An adapter to train further on `base`, with its own copy of the tensors in fp32."""
    config = adapter.config | {"base_model_name_or_path": base.name}
    config |= {"revision": base.repository.commit}
    config |= {} if config.get("target_parameters") else {"lora_dropout": settings.lora.dropout}
    rounded = settings.model.quantize if settings.model.quantize == "nf4" else None
    # Experts that the adapter has learned beside unrounded stay so.
    experts = adapter.quantize_experts if adapter.quantize else bool(rounded)
    branches = adapter._with_tensors(lambda x: x.to(torch.float32, copy=True)).branches
    further = Adapter(adapter.name, config, branches, base.revision(), rounded, experts)
    return replace(further, on_vision=adapter.on_vision, base_hash=_hash_if_on_the_hub(base))


def _hash_if_on_the_hub(base: ModelSource) -> str | None:
    return base.sampled_hash() if base.repository.commit and base.is_downloaded else None


def _token_rows(
    model: Any, ids: tuple[int, ...] | None, read: Read
) -> tuple[dict[str, Part], dict[str, Any]]:
    """The parts for those rows of the embeddings and the head, and PEFT's settings for them."""
    inputs, head = structure.table_names(model)
    is_tied = structure.has_tied_head(model)
    tables = [inputs] if is_tied else [inputs, head]
    parts: dict[str, Part] = {}
    for name in tables:
        table = read(f"{name}.weight")
        rows = (table if ids is None else table[list(ids)]).to(torch.float32, copy=True)
        parts[f"{name}.weight"] = TokenRows(rows, ids, f"{head}.weight" if is_tied else None)
    if ids is None:
        return parts, {"modules_to_save": tables, "ensure_weight_tying": is_tied}
    return parts, {"trainable_token_indices": dict.fromkeys(tables, ids)}


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number
