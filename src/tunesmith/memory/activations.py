"""Measuring what a decoder layer saves for the backward pass, on fake tensors that take no memory.

The model's own code runs, at its real sizes, as it will in training. So the figure is right for
any family, and follows a change to the code.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from tunesmith import storage
from tunesmith.backends.devices import Compute
from tunesmith.backends.memory import CPU
from tunesmith.config import Precision
from tunesmith.models import layers, structure
from tunesmith.models.adapters import targeting
from tunesmith.models.build import build_skeleton, fill_buffers, quietly
from tunesmith.models.forward.packed import Fusion, PackedForward
from tunesmith.models.tiling import mlps_of
from tunesmith.ops.attention import AttentionSpec
from tunesmith.ops.experts import Grouped
from tunesmith.ops.kernels import Kernels
from tunesmith.ops.pack import Pack
from tunesmith.ops.recurrence import normalized
from tunesmith.ops.sequence import TokenSequence

log = logging.getLogger(__name__)

_CHUNK = 64  # the tokens to which a mixer pads a sequence, unless it names another number


class LayerSetup(NamedTuple):
    """How the layers run, as far as that changes what they save."""

    precision: Precision
    is_full: bool
    tuned: bool
    blocks: tuple[str, ...]
    fuses_norms: bool  # in half precision, where that takes a kernel
    fuses_delta_rule: bool


class Saved(NamedTuple):
    """The bytes that a layer saves, as a mean over the layers."""

    fixed: float
    per_token: float
    per_pair: float = 0  # of a token and another in its sequence
    per_padding: float = 0  # of a token with which a mixer fills a sequence's last chunk
    chunk: int = 1
    most: float = 1  # the largest layer's, over the mean
    in_mlps: float = 0  # of `per_token`

    def of(self, tokens: float, longest: float, padding: float) -> float:
        per_token = self.per_token + self.per_pair * longest
        return self.fixed + tokens * per_token + padding * self.per_padding


@dataclass(frozen=True, slots=True, eq=False)
class Activations:
    """One model's measurements. `targets` are LoRA's."""

    config: transformers.PreTrainedConfig
    targets: list[str] | None

    @cache  # noqa: B019
    def saved(self, setup: LayerSetup) -> Saved | None:
        """What a layer saves, or None if the model's code needs real values to run."""
        versions = (storage.code_digest(), torch.__version__, transformers.__version__)
        what = (self.config.to_dict() | {"_name_or_path": ""}, self.targets, tuple(setup))
        key = storage.digest(versions, what)
        try:
            return Saved(*storage.remembered("layers", key, partial(self._measure, setup)))
        except Exception as error:  # whatever a model's own code raises
            log.debug(f"A layer's memory could not be measured: {error!r}")
            return None

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _measure(self, setup: LayerSetup) -> Saved:
        compute = Compute(CPU, setup.precision)
        dtype = torch.float32 if setup.is_full else compute.dtype
        model = structure.drop_towers(build_skeleton(self.config, dtype))
        fill_buffers(model, CPU)
        model.requires_grad_(setup.is_full)
        self._adapt(model, compute, setup)
        names = {"rms_norm": "fused"} if setup.fuses_norms else {}
        kernels = Kernels(_flash_like, experts=Grouped(_empty_product, _empty_product), names=names)
        for module in structure.expert_stacks(model).values():  # on the plain path too
            layers.take_over(module, compute.multiply).kernels = kernels
        if setup.fuses_delta_rule:
            kernels = replace(kernels, delta_rule=_like_the_cpu_kernel)
        fusion = Fusion(frozenset(setup.blocks), kernels)
        packed = PackedForward(model, compute, fusion) if setup.tuned else None
        recorder = _Recorder(model, _make_fake(model))

        def bytes_at(tokens: int) -> Any:
            """What each layer saves, and what its MLPs do."""
            pack = Pack.of([TokenSequence(np.full(tokens, 2, np.int32), np.ones(tokens, bool))])
            recorder.seen.clear()
            with quietly(), compute.autocast():
                if packed:
                    packed(pack)
                else:
                    structure.decoder_of(model)(input_ids=pack.ids[None], use_cache=False)
            return np.array([recorder.seen[kind][0] for kind in recorder.kinds], float).T

        mixers = structure.mixers_of(model)
        chunk = max([_CHUNK, *(getattr(mixer, "chunk_size", 0) for mixer in mixers)])
        # Three lengths fit a quadratic in the number of tokens.
        each, in_mlps = zip(*(bytes_at(chunks * chunk) for chunks in (1, 2, 3)), strict=True)
        one, two, three = (float(sizes.mean()) for sizes in each)
        per_pair = max(0, three - 2 * two + one) / (2 * chunk**2)
        per_token = (two - one) / chunk - 3 * chunk * per_pair
        padded = float(bytes_at(chunk + 2)[0].mean()) if mixers else 0
        per_padding = max(0, padded - one - 2 * per_token) / (chunk - 2) if mixers else 0
        fixed = max(0, one - chunk * per_token - chunk**2 * per_pair)
        most = float(each[2].max()) / three
        of_mlps = float((in_mlps[1] - in_mlps[0]).mean()) / chunk
        return Saved(fixed, per_token, per_pair, per_padding, chunk, most, of_mlps)

    def _adapt(self, model: Any, compute: Compute, setup: LayerSetup) -> None:
        """Add LoRA at rank 1. The little that a higher rank adds is a formula in `estimate`."""
        empty = partial(torch.empty, device="meta")
        if setup.is_full:
            return
        for name, layer in targeting.choose_layers(model, self.targets).items():
            outputs, inputs = structure.shape_of(layer)
            adapted = layers.swap_linear(model, name, compute.multiply)
            adapted.adapt(empty(1, inputs), empty(outputs, 1), 1.0, layers.Dropout())
        for name in targeting.choose_stacks(model, self.targets):
            count, outputs, inputs = structure.stack_shape(model, name)
            stack = layers.stack_of(model, name, compute.multiply)
            stack.adapt(empty(count, 1, inputs), empty(count, outputs, 1), 1.0)


class _Recorder:
    """Runs the first layer of each kind, and notes what it saves. The others repeat its output."""

    def __init__(self, model: Any, weights: set[int]) -> None:
        stack, self._weights = structure.decoder_layers(model), weights
        self.kinds = list(map(_kind_of, stack))
        self.seen: dict[str, tuple[list[int], Any]] = {}
        self.in_mlp = False
        for layer, kind in zip(stack, self.kinds, strict=True):
            layer.forward = partial(self._run, kind, layer.forward)
            for mlp in mlps_of(layer):
                mlp.register_forward_pre_hook(lambda *_: setattr(self, "in_mlp", True))
                mlp.register_forward_hook(lambda *_: setattr(self, "in_mlp", False))
        # The layer's input needs a gradient, as that of every layer but the first does.
        embedding = model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, __, output: output.requires_grad_() * 1)

    def _run(self, kind: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kind not in self.seen:
            saved: dict[int, tuple[torch.UntypedStorage, bool]] = {}

            def note(tensor: Tensor) -> Tensor:
                # Masks and positions, which all layers share, are real and take no gradient.
                is_own = isinstance(tensor, FakeTensor) or tensor.requires_grad
                if is_own and _address(tensor) not in self._weights:
                    saved.setdefault(_address(tensor), (tensor.untyped_storage(), self.in_mlp))
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                output = forward(*args, **kwargs)
            total = sum(memory.nbytes() for memory, _ in saved.values())
            in_mlps = sum(memory.nbytes() for memory, in_mlp in saved.values() if in_mlp)
            self.seen[kind] = [total, in_mlps], output
        return self.seen[kind][1]


def _empty_product(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    """A grouped matmul's result, for which the router's choices need no values."""
    return x.new_empty(len(x), weight.shape[1])


def _kind_of(layer: nn.Module) -> str:
    """Layers of one kind have the same modules, shapes and settings."""
    settings = [
        {k: v for k, v in vars(m).items() if isinstance(v, bool | str) and k != "name"}
        for m in layer.modules()
    ]
    return repr([settings, [(name, weight.shape) for name, weight in layer.named_parameters()]])


def _make_fake(model: nn.Module) -> set[int]:
    """Replace each parameter, and return their addresses. Ids, positions and masks stay real."""
    mode, addresses = FakeTensorMode(allow_non_fake_inputs=True), set()
    for names in structure.tied_names(model):
        meta = model.get_parameter(names[0])
        with mode:
            fake = nn.Parameter(torch.empty(meta.shape, dtype=meta.dtype), meta.requires_grad)
        addresses.add(_address(fake))
        for module, _, own in (name.rpartition(".") for name in names):
            model.get_submodule(module).register_parameter(own, fake)
    return addresses


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _flash_like(
    query: Tensor, key: Tensor, value: Tensor, pack: Pack, spec: AttentionSpec
) -> Tensor:
    """Attention that saves what a fused kernel does."""
    inputs = (x.to(value.dtype).contiguous() for x in (query, key, value))
    output: Tensor = _SavesInputs.apply(*inputs)  # type: ignore[no-untyped-call]
    return output


def _like_the_cpu_kernel(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Any, Any]:
    """A delta rule that saves as much as the CPU's does, and more than a GPU's."""
    inputs = (x.contiguous() for x in normalized(query, key, value))
    return _SavesInputs.apply(*inputs).to(value.dtype, copy=True), None  # type: ignore[no-untyped-call]


class _SavesInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        ctx.save_for_backward(query, key, value, output)
        return output
