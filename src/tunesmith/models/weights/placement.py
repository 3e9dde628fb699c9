"""Where a model's weights are held, in what form, and which layers keep their activations.

A model starts as a skeleton. `Placement.apply` fills it one parameter at a time, and may be called
again with other memory options in mid-run, which is how a run recovers from running out of memory.
"""

import math
import re
import sys
from collections.abc import Iterator, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from tunesmith import progress
from tunesmith.backends.cpu.matmul import NativeMatmul
from tunesmith.backends.devices import Compute
from tunesmith.config import MemoryOptions
from tunesmith.models import layers, structure
from tunesmith.models.build import build_model, build_skeleton, fill_buffers
from tunesmith.models.sources import ModelSource
from tunesmith.models.tiling import Tiling, holding
from tunesmith.models.vision import Tower
from tunesmith.models.weights import sharding
from tunesmith.models.weights.files import OLD_BUFFERS, HeldWeights, WeightFiles, WeightSource
from tunesmith.models.weights.streaming import LayerStreamer, Nf4Spill
from tunesmith.ops.quantized import Int8, Nf4, alone, stacked
from tunesmith.vision.families import family_of

_TIE_SAMPLE = 2**16  # values compared, to see whether two stored tables are the same

# These add to the residual stream. GPT-2's `c_proj` is scaled by its own class.
_RESIDUAL_OUTPUTS = ("o_proj.weight", "down_proj.weight", "down_proj", "dense_4h_to_h.weight")


@dataclass(slots=True, eq=False)
class _Slot:
    """One parameter, and the form in which it is held now."""

    name: str  # as in the files
    names: list[str]  # with the names of any parameters that are tied to it
    dtype: torch.dtype
    layer: int | None  # its decoder layer, if it is a matrix in one
    form: str = "absent"  # or wide, narrow, packed, nf4, int8, or encoded as in its checkpoint


class Placement:
    """A model whose weights are loaded, quantised, sharded or streamed as `apply` is told."""

    def __init__(
        self,
        source: ModelSource,
        compute: Compute,
        *,
        learns: bool = False,
        quantize: str | None = None,
        quantize_experts: bool = True,
        weights: WeightSource | None = None,
    ) -> None:
        """With `learns`, all weights train, in fp32. Nothing large is held until `apply`."""
        dtype = torch.float32 if learns else compute.dtype
        self.model = model = build_skeleton(source.config, dtype)
        self._files = weights or (
            WeightFiles(source, self.model) if source.seed is None else _random_weights(source)
        )
        self._compute, self._learns = compute, learns
        if source.seed is None:
            structure.drop_towers(model)
            if family_of(source.config):
                vars(model)["tower"] = Tower(source, compute, self._files, learns)
        self._stacks = structure.expert_stacks(model)
        linears = [f"{name}.weight" for name in structure.linear_layers(model)]
        rounded = [*linears, *(self._stacks if quantize == "nf4" and quantize_experts else ())]
        self._quantized = dict.fromkeys(rounded, quantize) if quantize else {}
        if not learns:
            names = filter(self._files.is_quantized, [*linears, *self._stacks])
            self._quantized |= dict.fromkeys(names, "encoded")
        self._widenable = layers.widenable_weights(self.model)
        self._layers: list[Any] = structure.decoder_layers(self.model)
        self._slots = list(self._find_slots(dtype))
        self._spill = Nf4Spill(self._files)
        self._streamer = LayerStreamer(self._spill, compute.device)
        self._options, self._full_pack = MemoryOptions(), 1
        self._offloading: AbstractContextManager[None] | None = None
        self._backend = compute.backend
        self._packable: Set[str] = frozenset()
        self.cache_limit = sys.maxsize  # in bytes; the memory plan's owner sets it
        self._backend.limit_cache(self.model.get_input_embeddings(), lambda: self.cache_limit)

        fill_buffers(self.model, compute.device)
        for name, buffer in self.model.named_buffers():
            if name in self._files:
                buffer.copy_(self._files.read(name))
        for index, layer in enumerate(self._layers):
            vars(layer)["body"] = layer.forward  # the fast path may fuse it
            layer.forward = partial(self._run_layer, index)

    def apply(
        self, options: MemoryOptions, full_pack: int, packable: Set[str] = frozenset()
    ) -> None:
        """Load or reload the weights. `recompute_layers` is for packs of `full_pack` tokens.

        The `packable` weights serve only forward products. The CPU's matmul then holds them in its
        own layout alone, which spares a second copy and the time to make it.
        """
        self._options, self._full_pack, self._packable = options, full_pack, packable
        self._offloading = self._backend.offloading() if options.offload_activations else None
        self._streamer.reset(keep_on_host=options.stream_from == "host")
        changing = [slot for slot in self._slots if slot.form != self._form(slot)]
        if any(slot.form == "packed" for slot in changing):  # they are freed only all together
            changing = [slot for slot in self._slots if slot in changing or slot.form == "packed"]
        for slot in changing:  # free all before taking any
            self._put(slot, torch.empty_like(self.model.get_parameter(slot.name), device="meta"))
            slot.form = "absent"
        by_fsdp = options.shard and not self._backend.chips()
        if by_fsdp and changing:
            self._shard()
        if packing := [slot.name for slot in changing if self._form(slot) == "packed"]:
            weights = list(map(self.model.get_parameter, packing))
            cast(NativeMatmul, self._compute.multiply).reserve(weights)
        if changing:
            for slot in progress.track("Loading", changing):
                self._load(slot, self._form(slot))
        if by_fsdp:
            self.model.to(self._compute.device)  # has FSDP pad the last worker's rows now
        for slot in self._slots:
            if self._is_streamed(slot):
                self._stream(slot)

    def read(self, name: str) -> Tensor:
        """A frozen parameter from the files, with the values that it has in the model."""
        stored = next((slot.name for slot in self._slots if name in slot.names), name)
        weight = self._files.read(stored)
        return Nf4.of(weight).dense() if self._quantized.get(stored) == "nf4" else weight

    def towers(self) -> Iterator[tuple[str, Tensor]]:
        """The stored tensors that the model does not hold, such as its encoders or MTP layers."""
        if not isinstance(self._files, WeightFiles):
            return
        sharding.put_away(self.model)
        held = self.model.state_dict().keys()
        for tensor in self._files.tensors:
            if tensor.parameter not in held and not re.search(OLD_BUFFERS, tensor.key):
                yield tensor.key, tensor.mapped()

    def _stream(self, slot: _Slot) -> None:
        name = slot.name
        if is_nf4 := self._quantized.get(name) == "nf4":
            self._spill.add(name, self._compute.device)
        is_as_read = is_nf4 or self._is_narrow(slot)
        self._streamer.add(slot.layer, name, None if is_as_read else slot.dtype)
        if is_as_read or name in self._quantized:
            self._let_widen(slot)
        if name in self._quantized:
            self._holder(name).quantized = None

    def _shard(self) -> None:
        """FSDP notes each parameter's module and type, so those must be settled first."""
        for slot in self._slots:
            narrow = self._is_narrow(slot)
            dtype = self._files.stored_dtype(slot.name) if narrow else slot.dtype
            self._put(slot, self.model.get_parameter(slot.name).to(dtype))
            if narrow:
                self._let_widen(slot)
        gathered = self._compute.dtype if self._learns else None
        sharding.shard(self.model, self._layers, self._compute.device, gathered)

    def _form(self, slot: _Slot) -> str:
        if self._is_streamed(slot):
            return "absent"
        if quantized := self._quantized.get(slot.name):
            return quantized
        is_narrow, matmul = self._is_narrow(slot), self._compute.multiply
        held = self._files.stored_dtype(slot.name) if is_narrow else slot.dtype
        is_packable = isinstance(matmul, NativeMatmul) and matmul.itemsize <= held.itemsize
        if is_packable and self._packable >= set(slot.names):
            return "packed"
        return "narrow" if is_narrow else "wide"

    def _is_streamed(self, slot: _Slot) -> bool:
        is_early = slot.layer is not None and slot.layer < self._options.stream_layers
        return is_early and self._quantized.get(slot.name) != "int8"

    def _is_narrow(self, slot: _Slot) -> bool:
        stored = self._files.stored_dtype(slot.name)
        is_narrower = stored.itemsize < slot.dtype.itemsize
        return self._options.narrow_weights and is_narrower and self._widenable >= set(slot.names)

    def _load(self, slot: _Slot, form: str) -> None:
        name, device = slot.name, self._compute.device
        if form in ("nf4", "encoded"):
            matrices = (
                self._files.encoded(name, device) if form == "encoded" else self._to_nf4(name)
            )
            held = stacked(matrices) if name in self._stacks else alone(matrices[0])
            self._holder(name).quantized = held
        elif form == "int8":
            layer, stored = self._holder(name), self._files.read(name)
            layer.quantized = Int8.of((stored.T if layer.transposed else stored).to(device))
        elif form == "packed":
            stored, matmul = self._files.read(name), cast(NativeMatmul, self._compute.multiply)
            narrower = min(stored.dtype, slot.dtype, key=lambda dtype: dtype.itemsize)
            matmul.pack(self._holder(name).weight, stored.to(narrower))
        elif form in ("narrow", "wide"):
            stored = self._files.read(name)
            dtype = stored.dtype if form == "narrow" else slot.dtype
            like = self.model.get_parameter(slot.name)
            # A copy, so the file may change; contiguous, which MPS needs to update in place.
            rows = sharding.own_rows(stored, like).to(device, dtype, copy=True).contiguous()
            self._put(slot, sharding.as_share(rows, like))
            self._backend.shard(self.model.get_parameter(slot.name))
        if form == "narrow":
            self._let_widen(slot)
        slot.form = form

    def _to_nf4(self, name: str) -> list[Nf4]:
        stored = self._files.read(name)
        matrices = stored if name in self._stacks else [stored]
        return [Nf4.of(matrix.to(self._compute.device)) for matrix in matrices]

    def _let_widen(self, slot: _Slot) -> None:
        """Have the modules that use a parameter upcast it on each use."""
        for name in slot.names:
            module = self.model.get_submodule(name.rpartition(".")[0])
            if isinstance(module, nn.Embedding):
                layers.widen_rows(module, slot.dtype)
            else:
                self._holder(name)

    def _holder(self, weight: str) -> Any:
        """The `Linear` or the `Stack` that multiplies by a weight, swapped in if need be."""
        matmul = self._compute.multiply
        if weight in self._stacks:
            return layers.stack_of(self.model, weight, matmul)
        return layers.swap_linear(self.model, weight.removesuffix(".weight"), matmul)

    def _put(self, slot: _Slot, tensor: Tensor) -> None:
        parameter = nn.Parameter(tensor, self._learns and tensor.is_floating_point())
        for name in slot.names:
            structure.assign(self.model, name, parameter)

    def _run_layer(self, index: int, *args: Any, **kwargs: Any) -> Any:
        ahead = iter([index + 1])  # a second call is the backward pass, which goes the other way
        hidden = args[0] if args else kwargs["hidden_states"]
        layer, tokens = self._layers[index], hidden.shape[-2]

        def run(*args: Any) -> Any:
            fetched = self._streamer.fetch(index, next(ahead, index - 1))
            weights = {name: self._spill.dense(name, tensor) for name, tensor in fetched.items()}
            with holding(self.model, weights), self._tiled(layer, tokens, list(weights)):
                return layer.body(*args, **kwargs)

        if not torch.is_grad_enabled() or index >= self._recomputed(tokens):
            return run(*args)
        with self._offloading or nullcontext():
            return self._backend.checkpoint(run, *args)

    def _recomputed(self, tokens: int) -> int:
        return self._options.recomputed(len(self._layers), tokens / self._full_pack)

    def _tiled(self, layer: Any, tokens: int, streamed: list[str]) -> AbstractContextManager[None]:
        if (size := self._options.tile(tokens)) == tokens:
            return nullcontext()
        return Tiling(self.model, self._backend, size).of(layer, streamed)

    def _find_slots(self, dtype: torch.dtype) -> Iterator[_Slot]:
        depth = {id(p): i for i, layer in enumerate(self._layers) for p in layer.parameters()}
        in_fp32 = [re.compile(key) for key in self.model._get_dtype_plan(dtype)]
        for tied in structure.tied_names(self.model):
            parameter = self.model.get_parameter(tied[0])
            held = torch.float32 if any(key.search(tied[0]) for key in in_fp32) else parameter.dtype
            streams = parameter.ndim > 1 and len(tied) == 1
            for names in self._still_tied(tied):
                stored = next(name for name in names if name in self._files)
                yield _Slot(stored, names, held, depth.get(id(parameter)) if streams else None)

    def _still_tied(self, names: list[str]) -> list[list[str]]:
        """Untie embeddings that are stored twice and differ, whatever the config says."""
        if len(names) == 2 and all(name in self._files for name in names):
            first, second = (self._files.read(name).flatten()[:_TIE_SAMPLE] for name in names)
            if not first.equal(second):
                self.model.config.tie_word_embeddings = False
                return [[name] for name in names]
        return [names]


def _random_weights(source: ModelSource) -> WeightSource:
    """The family's own initialisation, drawn on the CPU so that it is the same on any device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(source.seed or 0)
        model = build_model(source.config)
    for name, parameter in model.named_parameters():
        if name.endswith(_RESIDUAL_OUTPUTS):  # keeps the residual's variance at any depth
            parameter.div_(math.sqrt(2 * len(structure.decoder_layers(model))))
    tensors = dict(model.named_parameters()) | structure.stored_buffers(model)
    return HeldWeights(tensors, read_once=True)
