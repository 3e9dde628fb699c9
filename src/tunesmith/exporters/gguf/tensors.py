"""A model's tensors as llama.cpp names and lays them out, made a block of rows at a time."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from torch import Tensor

from tunesmith.errors import ExportError
from tunesmith.exporters.gguf import layouts
from tunesmith.exporters.gguf.family import CONVERTER, Family
from tunesmith.exporters.gguf.layouts import Rearrange
from tunesmith.exporters.merging import Merge, plan_merge
from tunesmith.models import structure
from tunesmith.models.targets import Target
from tunesmith.models.weights.files import WeightFiles

KINDS = {"fp32": Kind.F32, "fp16": Kind.F16, "bf16": Kind.BF16, "q8_0": Kind.Q8_0}
FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
BLOCK_VALUES = 2**21

_HEAD = "output.weight"
_HAS_BIAS = dict.fromkeys(
    ("llama", "granite", "gpt-oss"), r"attn_(q|k|v|output)|ffn_(up|gate|down)"
)
_HAS_BIAS |= dict.fromkeys(("qwen2", "qwen2vl", "glm4", "glm4moe"), r"attn_[qkv]")
_LAST_OF_QUERIES = {"gemma3": "attn_q_norm", "deepseek2": "attn_q_b"}
_PAIRS_NEIGHBOURS = {"llama", "smollm3", "granite", "granitehybrid"}
_IN_FP32 = {
    "ffn_gate_inp",
    "ssm_a",
    "ssm_d",
    "ssm_conv1d",
    "ssm_norm",
    "conv",
}  # as llama.cpp needs


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor of a GGUF file, and how it is derived from the model's."""

    name: str
    parameter: str
    shape: tuple[int, ...]
    kind: Kind
    source: Callable[[int], Iterator[Tensor]]  # the merged tensor, in blocks of about so many rows
    # Llama's RoPE pairs a head's two halves, and llama.cpp's pairs neighbours.
    paired: int | None = None  # the head's width, if its rows are reordered for that
    offset: float = 0.0
    scale: float = 1.0
    is_rearranged: bool = False  # in a way that `restored` cannot undo

    @property
    def size(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // values * size

    def blocks(self) -> Iterator[NDArray[Any]]:
        unit = self.paired or 1
        for block in self.source(max(1, BLOCK_VALUES // math.prod(self.shape[1:]) // unit) * unit):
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
                f"{self.parameter} is not finite in {self.kind.name}: nothing was exported.",
                "Use --dtype bf16. If that fails too, the training diverged.",
            )
        if self.kind in FLOATS:
            return block.view(torch.uint8).numpy()
        return np.asarray(gguf.quantize(block.numpy(), self.kind))


def entries_of(target: Target, skeleton: Any, family: Family, kind: Kind) -> list[Entry]:
    """The text model's tensors for a GGUF file. A tied LM head is not written twice."""
    files = WeightFiles(target.base, skeleton)
    merges = {merge.stored.key: merge for merge in plan_merge(target, skeleton, files)}
    architecture = next(a for a, n in gguf.MODEL_ARCH_NAMES.items() if n == family.architecture)
    table = gguf.get_tensor_name_map(architecture, len(structure.decoder_layers(skeleton)))
    shapes, entries = skeleton.state_dict(), []
    for own, parameter in _text_tensors(skeleton, files, family).items():
        source, shape = _source(parameter, files, merges), shapes[parameter].shape
        for name, rearrange in layouts.layout_of(own, family).items():
            name = _name(table, name, family)
            if rearrange:
                made = rearrange(torch.empty(shape, device="meta")).shape
                whole = None if "_exps." in name else shape[0]
                blocks = partial(_rearranged, source, rearrange, whole)
                entries.append(_entry(name, parameter, made, blocks, family, kind, True))
            else:
                entries.append(_entry(name, parameter, shape, source, family, kind, False))
    return entries


def _text_tensors(skeleton: Any, files: WeightFiles, family: Family) -> dict[str, str]:
    """The model's names of the tensors to write, by their names within the decoder."""
    decoder = structure.decoder_of(skeleton)
    prefix = next(name for name, module in skeleton.named_modules() if module is decoder)
    found = {own: f"{prefix}.{own}" for own in decoder.state_dict()}
    inputs, head = (f"{name}.weight" for name in structure.table_names(skeleton))
    is_tied = structure.has_tied_head(skeleton)
    if is_tied and inputs in files and head in files:  # they may have drifted apart all the same
        is_tied = files.read(inputs)[:64].equal(files.read(head)[:64])
    if not is_tied and family.architecture in ("gemma2", "cohere2"):
        family.refuse("a head of its own")
    if not is_tied or family.architecture in ("gpt-oss", "olmo2"):
        found[_HEAD] = head if head in files else inputs
    found = {
        own: head if name == inputs and name not in files else name for own, name in found.items()
    }
    return {own: name for own, name in found.items() if name in files}


def _source(
    name: str, files: WeightFiles, merges: dict[str, Merge]
) -> Callable[[int], Iterator[Tensor]]:
    if experts := files.by_expert(name):
        return lambda _: (
            torch.cat([merges[t.key].result(torch.float32) for t in pieces])[None]
            for pieces in experts
        )
    if files.is_transposed(name) is None:
        raise ExportError(f"{name} is not stored as one tensor, which GGUF needs.", CONVERTER)
    return merges[files.parts[name][0].key].blocks


def _rearranged(
    source: Callable[[int], Iterator[Tensor]], rearrange: Rearrange, whole: int | None, rows: int
) -> Iterator[Tensor]:
    return (rearrange(block.float()) for block in source(whole or rows))


def _name(table: gguf.TensorNameMap, own: str, family: Family) -> str:
    if own.startswith("blk.") or own == _HEAD:
        return own
    keys = (f"model.{own}", f"backbone.{own}")
    name = next(filter(None, (table.get_name(key, (".weight", ".bias")) for key in keys)), None)
    biased = _HAS_BIAS.get(family.architecture, "(?!)")
    if name is None or (name.endswith(".bias") and not re.search(f"{biased}|ssm_|exp_probs", name)):
        raise ExportError(f"llama.cpp's {family.architecture} has no place for {own}.", CONVERTER)
    return name


def _entry(
    name: str,
    parameter: str,
    shape: Sequence[int],
    source: Callable[[int], Iterator[Tensor]],
    family: Family,
    kind: Kind,
    is_rearranged: bool,
) -> Entry:
    part = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if len(shape) == 1 or name.endswith(".bias") or part in _IN_FP32:
        kind = Kind.F32
    elif shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        kind = Kind.F16
    is_paired = family.architecture in _PAIRS_NEIGHBOURS and part in ("attn_q", "attn_k")
    last_of_queries = _LAST_OF_QUERIES.get(family.architecture, "attn_q")
    return Entry(
        name,
        parameter,
        tuple(shape),
        kind,
        source,
        paired=family.head_width if is_paired else None,
        offset=float(layouts.adds_one(name, family)),
        scale=family.query_scale if part == last_of_queries else 1.0,
        is_rearranged=is_rearranged,
    )
