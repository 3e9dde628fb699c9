"""An adapter: its parts, making a new one, attaching it, and saving it in PEFT's format.

A part is what an adapter adds to one parameter of the base model: a dataclass whose tensors train.
Given that parameter's name, `attach` adds the part to a model and returns one that shares the
model's parameters, and `for_peft` gives its tensors as PEFT names and shapes them. `merged` takes
some rows of the base's parameter in fp32, and returns them adapted, perhaps in place.
"""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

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
from tunesmith.models.layers import Dropout, TrainedRows, give_rows, stack_of, swap_linear
from tunesmith.models.sources import ModelSource
from tunesmith.models.vision import tower_of

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NOTES = "tunesmith-adapter.json"

Read = Callable[[str], Tensor]
"""Gives a parameter of the base model, by name, as training will see it."""


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """One layer's LoRA matrices, which add `scale * b @ a` to its weight [outputs, inputs].

    With a `magnitude` it is DoRA (Liu et al., 2024): each row of that sum is given that length.
    """

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    magnitude: Tensor | None = None  # [outputs]

    def attach(self, model: nn.Module, name: str, compute: Compute, dropout: Dropout) -> Self:
        layer: Any = swap_linear(model, name.removesuffix(".weight"), compute.multiply)
        own = with_tensors(self, lambda x: x.to(compute.device))
        layer.adapt(own.a, own.b, self.scale, dropout, own.magnitude)
        return replace(self, a=layer.lora_a, b=layer.lora_b, magnitude=layer.magnitude)

    def for_peft(self, name: str) -> dict[str, Tensor]:
        layer = name.removesuffix(".weight")
        dora = {} if self.magnitude is None else {f"{layer}.lora_magnitude_vector": self.magnitude}
        return {f"{layer}.lora_A.weight": self.a, f"{layer}.lora_B.weight": self.b, **dora}

    def merged(self, weight: Tensor, rows: slice) -> Tensor:
        weight = weight.addmm_(self.b[rows].float(), self.a.float(), alpha=self.scale)
        if self.magnitude is not None:
            weight *= (self.magnitude[rows] / weight.norm(dim=1).clamp_min(1e-30))[:, None]
        return weight


@dataclass(frozen=True, slots=True)
class ExpertLora:
    """LoRA matrices for each expert of a stack. PEFT lists the stack in `target_parameters`."""

    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]
    scale: float
    is_transposed: bool  # whether the stack is [experts, inputs, outputs]
    is_inner: bool  # PEFT wraps a module once for each of its adapted stacks, the first innermost

    def attach(self, model: nn.Module, name: str, compute: Compute, dropout: Dropout) -> Self:
        stack: Any = stack_of(model, name, compute.multiply)
        stack.adapt(self.a.to(compute.device), self.b.to(compute.device), self.scale)
        return replace(self, a=stack.lora_a, b=stack.lora_b)

    def for_peft(self, name: str) -> dict[str, Tensor]:
        module = name.rpartition(".")[0] + ".base_layer" * self.is_inner
        a, b = self.a.flatten(0, 1), self.b.permute(1, 2, 0).flatten(1)
        return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}

    def merged(self, weight: Tensor, rows: slice) -> Tensor:
        a, b = self.a[rows].float(), self.b[rows].float()
        return weight.baddbmm_(*((a.mT, b.mT) if self.is_transposed else (b, a)), alpha=self.scale)

    def of_expert(self, expert: int, outputs: slice) -> LoraWeights:
        """The matrices for some outputs of one expert."""
        return LoraWeights(self.a[expert], self.b[expert, outputs], self.scale)


@dataclass(frozen=True, slots=True)
class TokenRows:
    """Rows that take the place of the base's in the embeddings or the head, or in both if tied.

    In PEFT, some rows are `trainable_token_indices`, and all are one of `modules_to_save`.
    """

    rows: Tensor  # [len(ids), width]
    ids: tuple[int, ...] | None  # None for the whole table
    tied_to: str | None = None  # the head's parameter, if the head is tied to the embeddings

    def attach(self, model: nn.Module, name: str, compute: Compute, dropout: Dropout) -> Self:
        trained = TrainedRows(self.rows.to(compute.device), self.ids)
        for table in filter(None, (name, self.tied_to)):
            give_rows(model, table.removesuffix(".weight"), trained, compute)
        return replace(self, rows=trained.rows)

    def for_peft(self, name: str) -> dict[str, Tensor]:
        if self.ids is None:
            return {table: self.rows.clone() for table in (name, self.tied_to) if table}
        return {f"{name.removesuffix('.weight')}.token_adapter.trainable_tokens_delta": self.rows}

    def merged(self, weight: Tensor, rows: slice) -> Tensor:
        if self.ids is None:
            return self.rows[rows].float()
        places = torch.tensor(self.ids) - rows.start
        inside = (places >= 0) & (places < len(weight))
        return weight.index_copy_(0, places[inside], self.rows[inside].float())


AdapterPart = LoraWeights | ExpertLora | TokenRows


def tensors_of(part: AdapterPart) -> dict[str, Tensor]:
    """A part's tensors, by field name."""
    values = {field.name: getattr(part, field.name) for field in fields(part)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def with_tensors(part: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a part, with `change` applied to each of its tensors."""
    return replace(part, **{name: change(x) for name, x in tensors_of(part).items()})


@dataclass(frozen=True, slots=True)
class Adapter:
    """An adapter's PEFT config, and what it adds to each parameter of its base."""

    name: str
    config: dict[str, Any]  # PEFT's adapter_config.json
    branches: dict[str, AdapterPart]  # by the name of the parameter
    on_vision: frozenset[str] = frozenset()  # the keys of `branches` that are in the vision tower
    # PEFT has no place for the rest, so it is saved in `NOTES`.
    base_revision: str | None = None
    base_hash: str | None = None  # of a base on the Hub, by which a local copy is recognised
    quantize: str | None = None
    quantize_experts: bool = False

    @property
    def is_dora(self) -> bool:
        return bool(self.config.get("use_dora"))

    def attach(self, model: nn.Module, compute: Compute, dropout: Dropout) -> "Adapter":
        """Add the adapter to `model`, and return one that shares the model's parameters."""
        if self.on_vision:
            tower_of(model).join(model)
        attached = {n: part.attach(model, n, compute, dropout) for n, part in self.branches.items()}
        return replace(self, branches=attached)

    def on_host(self) -> "Adapter":
        """The adapter with its tensors on the CPU. On a TPU pod, every host must call this."""
        return self.with_tensors(lambda tensor: backend_of(tensor.device).to_host(tensor))

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Adapter":
        """A copy of the adapter, with `change` applied to each of its tensors."""
        changed = {name: with_tensors(part, change) for name, part in self.branches.items()}
        return replace(self, branches=changed)

    def peft_tensors(self) -> dict[str, Tensor]:
        """The adapter's state dict, in PEFT's names."""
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


def new_adapter(
    model: Any, base: ModelSource, settings: Settings, read: Read | None = None
) -> Adapter:
    """An adapter initialised as in PEFT, so that the model is unchanged.

    `read` is needed for DoRA and for embeddings, which start from the base's weights.
    """
    if not structure.linear_layers(model):
        raise ModelError(f"{base.name} has no linear layer to adapt.", "Use --method full.")
    lora = settings.lora
    in_tower = structure.vision_layers(model) if settings.model.train_vision else {}
    layers = targeting.choose_layers(model, lora.target_modules) | in_tower
    scale = lora.alpha / scale_divisor(lora.rank, lora.rslora)
    generator = torch.Generator().manual_seed(settings.run.seed)

    def matrices(shape: tuple[int, ...], rank: int) -> tuple[Tensor, Tensor]:
        *experts, outputs, inputs = shape
        a = torch.empty(*experts, rank, inputs).uniform_(-1, 1, generator=generator)
        return a / math.sqrt(inputs), torch.zeros(*experts, outputs, rank)

    branches: dict[str, AdapterPart] = {}
    for name, layer in layers.items():
        a, b = matrices(structure.shape_of(layer), lora.rank)
        magnitude = None
        if lora.dora:
            assert read
            input_axis = 0 if isinstance(layer, Conv1D) else 1
            magnitude = read(f"{name}.weight").float().norm(dim=input_axis)
        branches[f"{name}.weight"] = LoraWeights(a, b, scale, magnitude)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": _plain(lora.alpha),
        "target_modules": targeting.target_modules(model, list(layers)),
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in layers.values()),
        "bias": "none",
        "inference_mode": True,
    }
    config |= {"use_dora": True} if lora.dora else {}
    config |= {"use_rslora": True} if lora.rslora else {}

    modules = structure.expert_stacks(model)
    stacks = targeting.choose_stacks(model, lora.target_modules)
    if stacks and lora.dora:
        if lora.target_modules:
            problem = "target_modules names the experts, and PEFT has no DoRA for them."
            raise ConfigError(problem, "Add --no-dora, or leave the experts out.")
        log.warning("The experts stay frozen, since PEFT has no DoRA for them.")
    elif stacks:
        rank = targeting.expert_rank(lora.rank, structure.experts_per_token(base.text_config))
        for name, following in zip(stacks, [*stacks[1:], ""], strict=True):
            a, b = matrices(structure.stack_shape(model, name), rank)
            is_inner = modules.get(following) is modules[name]
            branches[name] = ExpertLora(a, b, scale, modules[name].is_transposed, is_inner)
        endings = sorted({".".join(name.split(".")[-2:]) for name in stacks})
        alpha = _plain(scale * scale_divisor(rank, lora.rslora))
        config |= {"target_parameters": stacks, "lora_dropout": 0.0}  # PEFT allows them no dropout
        config["rank_pattern"] = dict.fromkeys(endings, rank)
        config["alpha_pattern"] = dict.fromkeys(endings, alpha)

    if lora.train_embeddings or base.trained_ids:
        assert read
        embeddings, head = structure.table_names(model)
        is_tied = structure.has_tied_head(model)
        tables = [embeddings] if is_tied else [embeddings, head]
        ids = None if lora.train_embeddings else base.trained_ids
        for name in tables:
            table = read(f"{name}.weight")
            rows = (table if ids is None else table[list(ids)]).to(torch.float32, copy=True)
            branches[f"{name}.weight"] = TokenRows(rows, ids, f"{head}.weight" if is_tied else None)
        if ids is None:
            config |= {"modules_to_save": tables, "ensure_weight_tying": is_tied}
        else:
            config["trainable_token_indices"] = dict.fromkeys(tables, ids)

    on_vision = frozenset(f"{name}.weight" for name in in_tower)
    adapter = _for_run(Adapter("The new adapter", config, branches, on_vision), base, settings)
    return replace(adapter, quantize_experts=bool(adapter.quantize and modules))


def continued(adapter: Adapter, base: ModelSource, settings: Settings) -> Adapter:
    """An adapter to train further on `base`, with its own copy of the tensors in fp32."""
    copy = _for_run(adapter.with_tensors(lambda x: x.to(torch.float32, copy=True)), base, settings)
    # If an earlier quantised run left the experts unquantised, they stay so.
    return copy if adapter.quantize else replace(copy, quantize_experts=bool(copy.quantize))


def scale_divisor(rank: float, is_rslora: bool) -> float:
    """What alpha is divided by to give LoRA's scale. rsLoRA (Kalajdzievski, 2023) takes a root."""
    return math.sqrt(rank) if is_rslora else rank


def _for_run(adapter: Adapter, base: ModelSource, settings: Settings) -> Adapter:
    """The adapter with a record of this run's base model, dropout and quantisation."""
    commit = base.repository.commit
    config = adapter.config | {"base_model_name_or_path": base.name, "revision": commit}
    if not config.get("target_parameters"):
        config["lora_dropout"] = settings.lora.dropout
    return replace(
        adapter,
        config=config,
        base_revision=base.revision(),
        base_hash=base.sampled_hash() if commit and base.is_downloaded else None,
        # int8 only stands in for exact arithmetic, so its adapter suits the unquantised base.
        quantize="nf4" if settings.model.quantize == "nf4" else None,
    )


def _plain(number: float) -> float:
    """A whole number as an int, as PEFT writes alpha."""
    return int(number) if number == int(number) else number
