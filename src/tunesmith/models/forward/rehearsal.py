"""A rehearsal: one step on a tiny copy of a model, run as the real steps will be."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from tunesmith import progress
from tunesmith.backends.devices import Compute
from tunesmith.backends.memory import CPU
from tunesmith.config import MemoryOptions, Precision
from tunesmith.errors import ConfigError
from tunesmith.models import layers, structure
from tunesmith.models.build import quietly
from tunesmith.models.forward import tiny_config
from tunesmith.models.forward.base import Forward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.sources import ModelSource, Repository
from tunesmith.models.weights.files import HeldWeights
from tunesmith.models.weights.placement import Placement
from tunesmith.ops.kv_cache import Prompt
from tunesmith.ops.pack import Pack
from tunesmith.ops.quantized import Nf4
from tunesmith.ops.rowwise import keep_mask
from tunesmith.ops.sequence import TokenSequence

DECODED = "logits from the KV cache"

_RANK, _SCALE, _DROPOUT = 8, 1.5, 0.25
_NEW = 4  # the last tokens of a sequence, whose logits are made through the KV cache
_NF4_ERROR = 0.12  # NF4 rounds normal weights by 0.09 of their norm


@dataclass(frozen=True, slots=True)
class Recipe:
    """What a run will do to a model, as far as that changes the code that runs."""

    lora: bool = False  # or else every weight trains
    dropout: bool = False
    quantize: str | None = None


class Results(NamedTuple):
    """What is compared, on the host. Each is one vector."""

    gradients: Tensor  # of all trainable weights
    losses: Tensor  # of each target
    decoded: Tensor | None  # the logits of the last few tokens of each sequence


class Rehearsal:
    """One tiny model with fixed weights and a fixed adapter, which can be run in several ways."""

    def __init__(self, tiny: transformers.PreTrainedConfig, recipe: Recipe, on: Compute) -> None:
        """The weights are rounded to the dtype of `on`, as a checkpoint's would be."""
        self._source = ModelSource(Repository("a tiny copy", Path()), tiny)
        self._recipe, self._compute = recipe, on
        self._stock: Any = tiny_config.lively_model(tiny)
        self._sequences = tiny_config.sequences()
        self._linears = structure.linear_layers(self._stock)
        state = self._stock.state_dict()
        self._stored = HeldWeights({n: t.to(on.dtype) for n, t in state.items()})
        self._weights = {n: self._stored.read(n).float() for n, _ in self._stock.named_parameters()}
        self._adapter = {}
        for name, layer in self._linears.items() if recipe.lora else ():
            outputs, inputs = structure.shape_of(layer)
            a, b = torch.randn(_RANK, inputs) / math.sqrt(inputs), torch.randn(outputs, _RANK) / 16
            self._adapter[name] = (a, b)
        self._stacks = structure.expert_stacks(self._stock)
        for name in self._stacks if recipe.lora else ():
            count, outputs, inputs = structure.stack_shape(self._stock, name)
            a, b = torch.randn(count, _RANK, inputs), torch.randn(count, outputs, _RANK)
            self._adapter[name] = (a / math.sqrt(inputs), b / 16)
        if recipe.quantize == "nf4":
            self._quantize_reference(on.device)

    def stock(self, precision: Precision) -> Results:
        """The results of stock transformers on the CPU, a sequence at a time, with plain LoRA."""
        compute, model = Compute(CPU, precision), self._stock
        dtype = compute.dtype if self._adapter else torch.float32
        weights = {name: weight.to(dtype, copy=True) for name, weight in self._weights.items()}
        adapter = {name: [x.clone() for x in pair] for name, pair in self._adapter.items()}
        leaves = [x for pair in adapter.values() for x in pair] or list(weights.values())
        for leaf in leaves:
            leaf.requires_grad_()
        for name in self._stacks.keys() & adapter.keys():
            change = _SCALE * adapter[name][1] @ adapter[name][0]
            change = change.mT if self._stacks[name].is_transposed else change
            weights[name] = weights[name] + change.to(dtype)

        def run(ids: Tensor, with_dropout: bool) -> Any:
            with quietly(), compute.autocast(), self._branches(adapter, with_dropout):
                arguments = {"input_ids": ids[None], "use_cache": False}
                return torch.func.functional_call(model, weights, (), arguments)

        losses, decoded, total = [], [], torch.zeros(())
        for sequence in self._sequences:
            ids = torch.from_numpy(sequence.ids).long()
            output = run(ids, self._recipe.dropout)
            decoded.append((run(ids, False) if self._recipe.dropout else output).logits[0, -_NEW:])
            own = F.cross_entropy(output.logits[0, :-1].float(), ids[1:], reduction="none")
            losses.append(own[torch.from_numpy(sequence.trained[1:])])
            total = total + losses[-1].sum() + _balance(model, output) * len(losses[-1])
        return Results(_gradient(total, leaves), _joined(losses), _joined(decoded[:-1]))

    def ours(self, make: Callable[[nn.Module, Compute], Forward]) -> Results:
        """The results of one of our forward passes, with gradient checkpointing on layer 0."""
        recipe, compute, pack = self._recipe, self._compute, Pack.of(self._sequences)
        placement = Placement(
            self._source,
            compute,
            learns=not self._adapter,
            quantize=recipe.quantize,
            weights=self._stored,
        )
        model, dropout = placement.model, layers.Dropout(_DROPOUT if recipe.dropout else 0.0)
        leaves: list[Any] = []
        for name, pair in self._adapter.items():
            a, b = (x.to(compute.device, copy=True) for x in pair)
            if name in self._stacks:
                layer: Any = layers.stack_of(model, name, compute.multiply)
                layer.adapt(a, b, _SCALE)
            else:
                layer = layers.swap_linear(model, name, compute.multiply)
                layer.adapt(a, b, _SCALE, dropout)
            leaves += [layer.lora_a, layer.lora_b]
        forward = make(model, compute)
        with progress.hidden():
            placement.apply(MemoryOptions(recompute_layers=1), len(pack.ids))

        sent = pack.to(compute.device)
        dropout.positions = sent.positions
        outputs = forward(sent)
        with torch.no_grad():
            losses = -outputs.logprobs().cpu()[pack.owners.argsort(stable=True)]
        total = outputs.cross_entropy() + outputs.router_loss()
        leaves = leaves or [model.get_parameter(name) for name in self._weights]
        gradients = _gradient(total, leaves)
        dropout.positions = None
        if isinstance(forward, PackedForward) and forward.fusion.has_kv_cache:
            with forward.generating():
                return Results(gradients, losses, self._decode(forward))
        return Results(gradients, losses, None)

    def _decode(self, forward: PackedForward) -> Tensor:
        """Each sequence has a lane, and the slots of its places in a pack, but for the new ones."""
        sequences, device = self._sequences[:-1], self._compute.device
        begun = Pack.of(
            [TokenSequence(s.ids[: 1 - _NEW], s.trained[: 1 - _NEW]) for s in sequences]
        )
        prompts = [
            Prompt(s.ids.tolist(), (rows + 1).tolist(), min(segment.inherited, len(s) - 1), lane)
            for lane, (s, segment, rows) in enumerate(
                zip(
                    begun.sequences, begun.segments, begun.lineage.split(begun.lengths), strict=True
                ),
                1,
            )
        ]
        count, longest = len(sequences), max(map(len, sequences))
        cache = forward.new_cache(len(begun.ids) + count * _NEW, count, longest)
        logits, lanes = [forward.prefill(prompts, cache)[0]], torch.arange(1, count + 1).to(device)
        for place in range(1 - _NEW, 0):
            step = [(int(s.ids[place]), len(s) + place) for s in sequences]
            ids, positions = torch.tensor(step).T.contiguous().to(device)
            cache.table[lanes, positions] = (lanes + len(begun.ids) - place * count).int()
            cache.begin_step(lanes, positions, longest)
            logits.append(forward.decode(ids, positions, cache))
        return _joined([torch.stack(logits, 1)])

    @contextmanager
    def _branches(self, adapter: dict[str, list[Tensor]], with_dropout: bool) -> Iterator[None]:
        """Within the block, the stock model's linear layers have these LoRA branches."""
        names = {self._linears[name]: name for name in adapter if name in self._linears}

        def add_branch(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            (x,), (a, b) = inputs, adapter[names[layer]]
            if with_dropout:
                key, rows = layers.Dropout().key(names[layer]), x.numel() // x.shape[-1]
                keep = keep_mask(key, torch.arange(rows), x.shape[-1], _DROPOUT)
                x = x * keep.view(x.shape).to(x.device) / (1 - _DROPOUT)
            return output + _SCALE * F.linear(F.linear(x.to(a.dtype), a), b).to(output.dtype)

        with ExitStack() as hooks:
            for layer in names:
                hooks.enter_context(layer.register_forward_hook(add_branch))
            yield

    def _quantize_reference(self, device: torch.device) -> None:
        """Give the stock model the weights that NF4 makes on `device`."""
        for name in [*(f"{layer}.weight" for layer in self._linears), *self._stacks]:
            exact = self._weights[name]
            rounded = Nf4.of(self._stored.read(name).to(device)).dense().to(CPU, torch.float32)
            if not (error := float((rounded - exact).norm() / exact.norm())) < _NF4_ERROR:
                raise ConfigError(
                    f"bitsandbytes' NF4 changes weights by {error:.0%} on {device.type} here.",
                    "Leave --quantize out, or install another version of bitsandbytes.",
                )
            self._weights[name] = rounded


def errors(found: Results, expected: Results) -> dict[str, float]:
    """The relative error of each result, by a name for people."""
    names = ("gradients", "losses", DECODED)
    pairs = zip(names, found, expected, strict=True)
    return {name: float((f - e).norm() / e.norm()) for name, f, e in pairs if f is not None}  # type: ignore[operator, union-attr]


def _balance(model: Any, output: Any) -> Any:
    """A mixture of experts' load-balancing loss for each target, or 0."""
    weight = getattr(model.config.get_text_config(decoder=True), "router_aux_loss_coef", None)
    balance = getattr(output, "aux_loss", None)
    return 0.0 if balance is None else (weight or 0.0) * balance


def _gradient(loss: Tensor, leaves: list[Tensor]) -> Tensor:
    loss.backward()
    return _joined([torch.zeros_like(x) if x.grad is None else x.grad for x in leaves])


def _joined(tensors: Any) -> Tensor:
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors]).cpu()
