"""What an adapter adds to one parameter: LoRA or DoRA, LoRA on experts, or token rows.

Each kind of part is a dataclass whose tensors train. Given the name of the base's parameter,
`attach` adds the part to a model and returns one that shares the model's parameters, and `for_peft`
gives its tensors as PEFT names and shapes them. `merged` takes some rows of the base's parameter in
fp32, and returns them adapted, perhaps in place.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from tunesmith.backends.devices import Compute
from tunesmith.models import layers
from tunesmith.models.experts import stack_of
from tunesmith.models.layers import Dropout, TrainedRows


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
        layer: Any = layers.swap_linear(model, name.removesuffix(".weight"), compute.multiply)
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
            layers.give_rows(model, table.removesuffix(".weight"), trained, compute)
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
