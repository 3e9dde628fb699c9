"""What an adapter can add to one parameter: LoRA or DoRA, LoRA on experts, token rows."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from tunesmith.backends.devices import Compute
from tunesmith.models import layers
from tunesmith.models.experts import stack_of
from tunesmith.models.layers import Dropout, TrainedRows


class Part(Protocol):
    """A dataclass whose tensors are the ones that train. `name` is that of the base's parameter."""

    def attach(self, model: nn.Module, name: str, compute: Compute, dropout: Dropout) -> Self:
        """Add it to `model`, and return a part whose tensors are the model's parameters."""

    def for_peft(self, name: str) -> dict[str, Tensor]:
        """Its tensors as PEFT names and shapes them, less the prefix that all names have."""

    def merged(self, weight: Tensor, rows: slice) -> Tensor:
        """Those `rows` of the adapted parameter, from the base's in fp32. It may reuse those."""


P = TypeVar("P", bound=Part)


def tensors_of(part: Any) -> dict[str, Tensor]:
    """A part's tensors, by their fields."""
    values = {field.name: getattr(part, field.name) for field in fields(part)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def with_tensors(part: P, change: Callable[[Tensor], Tensor]) -> P:
    """A part with each of its tensors changed."""
    return replace(part, **{name: change(x) for name, x in tensors_of(part).items()})  # type: ignore[type-var]


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """One layer's LoRA matrices, which add `scale * b @ a` to its weight [outputs, inputs].

    With a `magnitude` it is DoRA (Liu et al., 2024): each row of that sum is scaled to its length.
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
    """LoRA matrices for each expert of a stack. In PEFT, this is one of `target_parameters`."""

    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]
    scale: float
    is_transposed: bool  # whether the stack is [experts, inputs, outputs]
    is_inner: bool  # PEFT wraps a module once for each of its adapted stacks, the first innermost

    @classmethod
    def from_peft(cls, a: Tensor, b: Tensor, experts: int, *others: Any) -> Self:
        """From PEFT's [experts * rank, inputs] and [outputs, rank * experts]."""
        return cls(
            a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1), *others
        )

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
    tied_to: str | None = None  # the head's parameter, if that is this one too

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
