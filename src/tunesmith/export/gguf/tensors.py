"""A model's tensors as llama.cpp names and lays them out, made a block of rows at a time."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from torch import Tensor

from tunesmith.errors import ExportError
from tunesmith.export.gguf.families import CONVERTER, Family
from tunesmith.export.merging import Merge
from tunesmith.models.weights.files import tied_names

KINDS = {"fp32": Kind.F32, "fp16": Kind.F16, "bf16": Kind.BF16, "q8_0": Kind.Q8_0}
FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
BLOCK_VALUES = 2**21

_HEAD = "output.weight"
_HAS_BIAS = {"llama": r"attn_(q|k|v|output)|ffn_(up|gate|down)", "qwen2": r"attn_[qkv]"}


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor of a GGUF file, and how it is derived from the model's."""

    name: str
    merge: Merge
    kind: Kind
    # Llama's RoPE pairs a head's two halves, and llama.cpp's pairs neighbours.
    paired: int | None  # the head's width, if its rows are reordered for that
    offset: float  # Gemma's norms add 1 to their weight, and llama.cpp's do not
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.merge.stored.shape

    @property
    def size(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // values * size

    def blocks(self) -> Iterator[NDArray[Any]]:
        unit = self.paired or 1
        rows = max(1, BLOCK_VALUES // math.prod(self.shape[1:]) // unit) * unit
        for block in self.merge.blocks(rows):
            if self.paired:
                block = block.unflatten(0, (-1, 2, unit // 2)).transpose(1, 2).flatten(0, 2)
            if self.offset or self.scale != 1:
                block = (block.float() + self.offset) * self.scale
            yield self._encoded(block)

    def restored(self, stored: Tensor) -> Tensor:
        """The tensor back in transformers' layout and scale."""
        if self.paired:
            stored = stored.unflatten(0, (-1, self.paired // 2, 2)).transpose(1, 2).flatten(0, 2)
        return stored / self.scale - self.offset if self.offset or self.scale != 1 else stored

    def _encoded(self, block: Tensor) -> NDArray[Any]:
        block = block.to(FLOATS.get(self.kind, torch.float32)).contiguous()
        if not torch.stack(block.aminmax()).isfinite().all():
            raise ExportError(
                f"{self.merge.stored.key} is not finite in {self.kind.name}: nothing was exported.",
                "Use --dtype bf16. If that fails too, the training diverged.",
            )
        if self.kind in FLOATS:
            return block.view(torch.uint8).numpy()
        return np.asarray(gguf.quantize(block.numpy(), self.kind))


def entries_of(merges: list[Merge], skeleton: Any, family: Family, kind: Kind) -> list[Entry]:
    """The text model's tensors for a GGUF file. A tied LM head is not written twice."""
    architecture = next(a for a, n in gguf.MODEL_ARCH_NAMES.items() if n == family.architecture)
    table = gguf.get_tensor_name_map(architecture, int(family.values["block_count"]))
    names = {id(p): f"model.{name}" for name, p in skeleton.get_decoder().named_parameters()}
    head = skeleton.get_output_embeddings().weight
    by_parameter = {merge.stored.parameter: merge for merge in merges}
    found: dict[str, Merge] = {}
    for tied in tied_names(skeleton):
        parameter = skeleton.get_parameter(tied[0])
        if id(parameter) in names or parameter is head:
            own = names.get(id(parameter), "lm_head.weight")
            first, *copies = (by_parameter[name] for name in tied if name in by_parameter)
            found[_name(table, own, family)] = first
            if copies and not copies[0].stored.mapped()[:64].equal(first.stored.mapped()[:64]):
                found[_HEAD] = copies[0]  # they have drifted apart, whatever the config says
    if _HEAD in found and family.architecture == "gemma2":
        raise ExportError("llama.cpp's gemma2 cannot have a head of its own.", "Export it --to hf.")
    return [_entry(name, merge, family, kind) for name, merge in found.items()]


def _name(table: gguf.TensorNameMap, own: str, family: Family) -> str:
    name = table.get_name(own, try_suffixes=(".weight", ".bias"))
    biased = _HAS_BIAS.get(family.architecture, "(?!)")
    if name is None or (name.endswith(".bias") and not re.search(biased, name)):
        raise ExportError(f"llama.cpp's {family.architecture} has no place for {own}.", CONVERTER)
    return name


def _entry(name: str, merge: Merge, family: Family, kind: Kind) -> Entry:
    shape, part = merge.stored.shape, name.split(".")[-2]
    if len(shape) == 1:
        kind = Kind.F32
    elif shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        kind = Kind.F16
    is_paired = family.architecture == "llama" and part in ("attn_q", "attn_k")
    last_of_queries = "attn_q_norm" if family.architecture == "gemma3" else "attn_q"
    return Entry(
        name,
        merge,
        kind,
        paired=family.head_width if is_paired else None,
        offset=float(family.is_gemma and part.endswith("norm")),
        scale=family.query_scale if part == last_of_queries else 1.0,
    )
