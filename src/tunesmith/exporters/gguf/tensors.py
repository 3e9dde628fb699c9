"""A model's tensors as llama.cpp names and lays them out, made a block of rows at a time."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from torch import Tensor

from tunesmith.errors import ExportError
from tunesmith.exporters.gguf.families import CONVERTER, GgufConfig
from tunesmith.exporters.lora_merge import Merge, plan_merge
from tunesmith.models import structure
from tunesmith.models.sources import Target
from tunesmith.models.weights.files import WeightFiles

Blocks = Callable[[int], Iterable[Tensor]]  # gives a merged tensor in blocks of so many rows
Rearrange = Callable[[Tensor], Tensor]  # takes a whole tensor, or some experts of a stack
Layout = dict[str, Rearrange | None]  # the GGUF tensors that one of the model's becomes, by name

FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
BLOCK_VALUES = 2**21

_HEAD = "output.weight"
_ALL_ROWS = 2**31
_NEEDED_IN_FP32 = {"ffn_gate_inp", "ssm_a", "ssm_d", "ssm_conv1d", "ssm_norm", "conv"}
# For each architecture, the layers in which llama.cpp reads a bias.
_BIASES = dict.fromkeys(("llama", "granite", "gpt-oss"), r"attn_(q|k|v|output)|ffn_(up|gate|down)")
_BIASES |= dict.fromkeys(("qwen2", "qwen2vl", "glm4", "glm4moe"), r"attn_[qkv]")
_LAST_OF_QUERIES = {"gemma3": "attn_q_norm", "deepseek2": "attn_q_b"}  # which takes `query_scale`
# In these, llama.cpp's RoPE pairs neighbouring rows, where transformers' pairs a head's two halves.
_PAIRS_NEIGHBOURS = {"llama", "mistral3", "smollm3", "granite", "granitehybrid"}
# In these, the model adds 1 to a norm's weight, which llama.cpp does not.
_OFFSET_NORMS = {"gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe"}
# Names that transformers has changed since gguf's name maps were made, or that the maps lack.
_RENAMINGS = {
    r"dt_bias$": "dt_proj.bias",
    r"e_score_correction_bias$": "e_score_correction.bias",
    r"^layers\.(\d+)\.feed_forward\.expert_bias$": r"blk.\1.exp_probs_b.bias",
    r"(layer_scalar|sinks)$": r"\1.weight",
    r"block_sparse_moe\.router\.weight$": "block_sparse_moe.gate.weight",
    r"^layers\.(\d+)\.router\.scale$": r"blk.\1.ffn_gate_inp.scale",
    r"^layers\.(\d+)\.router\.per_expert_scale$": r"blk.\1.ffn_down_exps.scale",
}
_STACK = re.compile(r"layers\.(\d+)\..*experts\.(gate_up|up|down)_proj(_bias)?")


@dataclass(frozen=True, slots=True)
class GgufTensor:
    """One tensor of a GGUF file, and how it is derived from a parameter of the model."""

    name: str
    parameter: str
    shape: tuple[int, ...]
    kind: Kind
    source: Blocks
    rearrange: Rearrange | None = None  # which `restored` cannot undo
    paired: int | None = None  # the head's width, if its rows are reordered for llama.cpp's RoPE
    offset: float = 0.0
    scale: float = 1.0

    @property
    def size(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // values * size

    def blocks(self) -> Iterator[NDArray[Any]]:
        unit = self.paired or 1
        rows = max(1, BLOCK_VALUES // math.prod(self.shape[1:]) // unit) * unit
        if self.rearrange and "_exps." not in self.name:
            rows = _ALL_ROWS
        for block in self.source(rows):
            if self.rearrange:
                block = self.rearrange(block.float())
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


def of_projector(target: Target, skeleton: Any, kind: Kind) -> list[GgufTensor]:
    """The vision tower's tensors, with any adapter merged in. They are never quantised."""
    depth = skeleton.config.vision_config.num_hidden_layers
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, depth)
    towers, found = tuple(f"{name}." for name in structure.vision_towers(skeleton)), []
    for merge in plan_merge(target, skeleton):
        parameter, shape = merge.stored.parameter, merge.stored.shape
        if parameter.startswith(towers):
            if not (name := table.get_name(parameter, (".weight", ".bias"))):
                raise ExportError(f"llama.cpp has no place for {parameter}.", "Export it --to hf.")
            is_a_matrix = len(shape) == 2 and "_embd" not in name
            own = (kind if kind in FLOATS else Kind.F16) if is_a_matrix else Kind.F32
            found.append(GgufTensor(name, parameter, shape, own, merge.blocks))
    return found


def of_text_model(
    target: Target, skeleton: Any, family: GgufConfig, kind: Kind
) -> list[GgufTensor]:
    """The language model's tensors. A tied LM head is not written twice."""
    files = WeightFiles(target.base, skeleton)
    merges = {merge.stored.key: merge for merge in plan_merge(target, skeleton)}
    architecture = next(a for a, n in gguf.MODEL_ARCH_NAMES.items() if n == family.architecture)
    table = gguf.get_tensor_name_map(architecture, len(family.layers))
    empty = skeleton.state_dict()
    found = [
        GgufTensor(name, name, tuple(x.shape), Kind.F32, x.split)
        for name, x in family.tensors.items()
    ]
    for own, parameter in _text_tensors(skeleton, files, family).items():
        source, whole = _source(parameter, files, merges), empty[parameter]
        for key, rearrange in _layout_of(own, family).items():
            shape = tuple((rearrange(whole) if rearrange else whole).shape)
            name = _name(table, key, family)
            tensor = GgufTensor(name, parameter, shape, kind, source, rearrange)
            found.append(_adjusted(tensor, family))
    return found


def _text_tensors(skeleton: Any, files: WeightFiles, family: GgufConfig) -> dict[str, str]:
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
    if inputs not in files:  # tied embeddings may be stored under the head's name alone
        found |= {own: head for own, name in found.items() if name == inputs}
    return {own: name for own, name in found.items() if name in files}


def _source(name: str, files: WeightFiles, merges: dict[str, Merge]) -> Blocks:
    if experts := files.by_expert(name):
        return lambda _: (
            torch.cat([merges[t.key].result(torch.float32) for t in pieces])[None]
            for pieces in experts
        )
    if files.is_transposed(name) is None:
        raise ExportError(f"{name} is not stored as one tensor, which GGUF needs.", CONVERTER)
    return merges[files.parts[name][0].key].blocks


def _name(table: gguf.TensorNameMap, own: str, family: GgufConfig) -> str:
    if own.startswith("blk.") or own == _HEAD:
        return own
    keys = (f"model.{own}", f"backbone.{own}")
    name = next(filter(None, (table.get_name(key, (".weight", ".bias")) for key in keys)), None)
    biased = _BIASES.get(family.architecture, "(?!)")
    if name is None or (name.endswith(".bias") and not re.search(f"{biased}|ssm_|exp_probs", name)):
        raise ExportError(f"llama.cpp's {family.architecture} has no place for {own}.", CONVERTER)
    return name


def _adjusted(tensor: GgufTensor, family: GgufConfig) -> GgufTensor:
    """A tensor with the type, row order, offset and scale that llama.cpp needs for it."""
    name, kind, architecture = tensor.name, tensor.kind, family.architecture
    part = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if len(tensor.shape) == 1 or name.endswith(".bias") or part in _NEEDED_IN_FP32:
        kind = Kind.F32
    elif tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        kind = Kind.F16
    is_paired = architecture in _PAIRS_NEIGHBOURS and part in ("attn_q", "attn_k")
    paired = family.head_width if is_paired else None
    is_a_norm = name.endswith("norm.weight") and part != "ssm_norm"
    offset = 1.0 if is_a_norm and architecture in _OFFSET_NORMS else 0.0
    scale = family.query_scale if part == _LAST_OF_QUERIES.get(architecture, "attn_q") else 1.0
    return replace(tensor, kind=kind, paired=paired, offset=offset, scale=scale)


def _layout_of(name: str, family: GgufConfig) -> Layout:
    """Where llama.cpp splits or orders a tensor differently. `name` is within the decoder."""
    if stack := _STACK.fullmatch(name):
        return _stack(family, *stack.groups())
    for pattern, new in _RENAMINGS.items():
        name = re.sub(pattern, new, name)
    block = "blk." + "".join(name.split(".")[1:2])
    config = family.config
    if ".linear_attn." in name:
        return _delta_net(name, block, family)
    if ".mamba." in name or (".mixer." in name and "ssm.group_count" in family.values):
        return {name: _mamba(name, family)}
    if name.endswith("conv.conv.weight"):
        return {name: lambda x: x.squeeze(1)}
    if name.endswith("shared_expert_gate.weight"):
        return {name: torch.flatten}
    if ".shared_mlp." in name:  # Granite's, which is the only MLP where it has no experts
        ending = "_shexp.weight" if config.num_local_experts else ".weight"
        if ".output_linear." in name:
            return {f"{block}.ffn_down{ending}": None}
        return {
            f"{block}.ffn_gate{ending}": lambda x: x.chunk(2)[0],
            f"{block}.ffn_up{ending}": lambda x: x.chunk(2)[1],
        }
    if name.endswith("kv_b_proj.weight"):  # llama.cpp folds the keys' part into the queries
        keys, heads = config.qk_nope_head_dim, (config.num_attention_heads, -1)
        return {
            f"{block}.attn_k_b.weight": lambda x: x.unflatten(0, heads)[:, :keys].mT,
            f"{block}.attn_v_b.weight": lambda x: x.unflatten(0, heads)[:, keys:],
        }
    return {name: None}


def _stack(family: GgufConfig, layer: str, kind: str, is_bias: str | None) -> Layout:
    is_transposed = family.architecture in ("gpt-oss", "llama4") and not is_bias

    def part(which: int | None, x: Tensor) -> Tensor:
        x = x.mT if is_transposed else x
        if which is None:
            return x
        return x[:, which::2] if family.architecture == "gpt-oss" else x.chunk(2, 1)[which]

    parts = {"gate": 0, "up": 1} if kind == "gate_up" else {kind: None}
    ending = "bias" if is_bias else "weight"
    return {f"blk.{layer}.ffn_{own}_exps.{ending}": partial(part, n) for own, n in parts.items()}


def _mamba(name: str, family: GgufConfig) -> Rearrange | None:
    if name.endswith("conv1d.weight"):
        return lambda x: x.squeeze(1)
    if name.endswith(".norm.weight"):
        return lambda x: x.view(family.values["ssm.group_count"], -1)
    if name.endswith(".A_log"):
        return lambda x: -x.exp()[:, None]
    return (lambda x: x[:, None]) if name.endswith(".D") else None


def _delta_net(name: str, block: str, family: GgufConfig) -> Layout:
    config = family.config
    groups, key_width = config.linear_num_key_heads, config.linear_key_head_dim
    each = config.linear_num_value_heads // groups
    part, keys = name.split(".")[3], 2 * groups * key_width
    if part == "in_proj_qkvz":  # Qwen3-Next has q, k, v and z of each group in turn
        sizes = [key_width] * 2 + [each * config.linear_value_head_dim] * 2

        def of(parts: slice, x: Tensor) -> Tensor:
            pieces = x.unflatten(0, (groups, -1)).split(sizes, 1)[parts]
            return torch.cat([piece.flatten(0, 1) for piece in pieces])

        return {
            f"{block}.attn_qkv.weight": partial(of, slice(3)),
            f"{block}.attn_gate.weight": partial(of, slice(3, 4)),
        }

    def tiled(x: Tensor) -> Tensor:
        """For Qwen3.5, llama.cpp wants each group's first value head, then each one's second."""
        if family.architecture == "qwen3next":
            return x
        return x.unflatten(0, (groups, each, -1)).transpose(0, 1).flatten(0, 2)  # type: ignore[no-any-return]

    by_value_head = ("in_proj_z", "in_proj_a", "in_proj_b", "dt_proj")
    changes: dict[str, Rearrange] = dict.fromkeys(by_value_head, tiled)
    changes["in_proj_qkv"] = lambda x: torch.cat([x[:keys], tiled(x[keys:])])
    changes["conv1d"] = lambda x: changes["in_proj_qkv"](x.squeeze(1))
    changes["A_log"] = lambda x: tiled(-x.exp())
    changes["out_proj"] = lambda x: tiled(x.T).T
    return {name: changes.get(part)}
