"""Where llama.cpp names, splits or orders a tensor otherwise than gguf's name maps alone say."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tunesmith.exporters.gguf.family import Family

Rearrange = Callable[[Tensor], Tensor]
"""From a whole tensor, or from some experts of a stack, to what llama.cpp has of it."""

Layout = dict[str, Rearrange | None]
"""What one of the model's tensors becomes: each by its name in GGUF, or one that the maps know."""

_DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe")
# Names that transformers has changed since the maps were made, or that they spell otherwise.
_RENAMINGS = {
    r"dt_bias$": "dt_proj.bias",
    r"e_score_correction_bias$": "e_score_correction.bias",
    r"(layer_scalar|sinks)$": r"\1.weight",
    r"block_sparse_moe\.router\.weight$": "block_sparse_moe.gate.weight",
    r"^layers\.(\d+)\.router\.scale$": r"blk.\1.ffn_gate_inp.scale",
    r"^layers\.(\d+)\.router\.per_expert_scale$": r"blk.\1.ffn_down_exps.scale",
}
_STACK = re.compile(r"layers\.(\d+)\..*experts\.(gate_up|up|down)_proj(_bias)?")


def layout_of(name: str, family: Family) -> Layout:
    """The layout of the tensor that has this name within the decoder."""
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
        return {name: _squeezed}
    if name.endswith("shared_expert_gate.weight"):
        return {name: torch.flatten}
    if ".shared_mlp." in name:  # Granite's, which is the only MLP where it has no experts
        ending = "_shexp.weight" if config.num_local_experts else ".weight"
        if ".output_linear." in name:
            return {f"{block}.ffn_down{ending}": None}
        return {
            f"{block}.ffn_{part}{ending}": partial(_half, n, 0)
            for n, part in enumerate(("gate", "up"))
        }
    if name.endswith("kv_b_proj.weight"):  # llama.cpp folds the keys' part into the queries
        keys, heads = config.qk_nope_head_dim, (config.num_attention_heads, -1)
        return {
            f"{block}.attn_k_b.weight": lambda x: x.unflatten(0, heads)[:, :keys].mT,
            f"{block}.attn_v_b.weight": lambda x: x.unflatten(0, heads)[:, keys:],
        }
    return {name: None}


def adds_one(name: str, family: Family) -> bool:
    """Whether the model adds 1 to this norm's weight, which llama.cpp does not."""
    is_offset = family.architecture in ("gemma2", "gemma3", *_DELTA_NETS)
    return is_offset and name.endswith("norm.weight") and not name.endswith("ssm_norm.weight")


def _stack(family: Family, layer: str, kind: str, is_bias: str | None) -> Layout:
    is_transposed = family.architecture in ("gpt-oss", "llama4") and not is_bias

    def part(which: int | None, x: Tensor) -> Tensor:
        x = x.mT if is_transposed else x
        if which is None:
            return x
        return x[:, which::2] if family.architecture == "gpt-oss" else _half(which, 1, x)

    parts = {"gate": 0, "up": 1} if kind == "gate_up" else {kind: None}
    ending = "bias" if is_bias else "weight"
    return {f"blk.{layer}.ffn_{own}_exps.{ending}": partial(part, n) for own, n in parts.items()}


def _mamba(name: str, family: Family) -> Rearrange | None:
    if name.endswith("conv1d.weight"):
        return _squeezed
    if name.endswith(".norm.weight"):
        return lambda x: x.view(int(family.values["ssm.group_count"]), -1)  # type: ignore[arg-type]
    columns: dict[str, Rearrange] = {
        "A_log": lambda x: -x.exp()[:, None],
        "D": lambda x: x[:, None],
    }
    return columns.get(name.rpartition(".")[2])


def _delta_net(name: str, block: str, family: Family) -> Layout:
    config: Any = family.config
    groups, key_width = config.linear_num_key_heads, config.linear_key_head_dim
    each = config.linear_num_value_heads // groups
    part, keys = name.split(".")[3], 2 * groups * key_width
    if part == "in_proj_qkvz":  # Qwen3-Next has q, k, v and z of each group in turn
        sizes = [key_width] * 2 + [each * config.linear_value_head_dim] * 2

        def of(parts: slice, x: Tensor) -> Tensor:
            return torch.cat(
                [p.flatten(0, 1) for p in x.unflatten(0, (groups, -1)).split(sizes, 1)[parts]]
            )

        return {
            f"{block}.attn_qkv.weight": partial(of, slice(3)),
            f"{block}.attn_gate.weight": partial(of, slice(3, 4)),
        }

    def tiled(x: Tensor) -> Tensor:
        """For Qwen3.5, llama.cpp wants each group's first value head, then each one's second."""
        if family.architecture == "qwen3next":
            return x
        return x.unflatten(0, (groups, each, -1)).transpose(0, 1).flatten(0, 2)  # type: ignore[no-any-return]

    changes: dict[str, Rearrange] = dict.fromkeys(
        ("in_proj_z", "in_proj_a", "in_proj_b", "dt_proj"), tiled
    )
    changes["in_proj_qkv"] = lambda x: torch.cat([x[:keys], tiled(x[keys:])])
    changes["conv1d"] = lambda x: changes["in_proj_qkv"](_squeezed(x))
    changes["A_log"] = lambda x: tiled(-x.exp())
    changes["out_proj"] = lambda x: tiled(x.T).T
    return {name: changes.get(part)}


def _half(which: int, dim: int, x: Tensor) -> Tensor:
    return x.chunk(2, dim)[which]


def _squeezed(x: Tensor) -> Tensor:
    return x.squeeze(1)
