"""Stored tensors as the model needs them: decoded if quantised, and with new tokens' rows."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tunesmith.errors import ModelError
from tunesmith.models.sources import ModelSource
from tunesmith.models.weights.stored import StoredTensor
from tunesmith.ops import quantized

# Scales for quantised activations. Ours are never quantised.
_UNUSED = ("input_scale", "activation_scale", "input_scale_ub", ".k_scale", ".v_scale")
_BLOCK_ROWS = 4096


def decoded(tensors: dict[str, StoredTensor], source: ModelSource) -> list[StoredTensor]:
    """The tensors by key, with each quantised one and its scales as one tensor in 16 bits."""
    found = list(_quantized(tensors, source))
    used = {part.key for tensor in found for part in tensor.raw}
    plain = [t for key, t in tensors.items() if key not in used and ".quant_state." not in key]
    plain = [t for t in plain if not (source.quantization and t.key.endswith(_UNUSED))]
    if bare := next((t for t in plain if t.dtype == torch.float8_e4m3fn), None):
        raise ModelError(
            f"{bare.file}: {bare.key} is quantised to FP8, and has no scale that is known.",
            "Use the model's 16-bit original.",
        )
    return sorted([*plain, *found], key=lambda tensor: (tensor.file, tensor.offset))


def with_new_rows(table: StoredTensor, rows: int, ids: tuple[int, ...]) -> StoredTensor:
    """A table grown to `rows`. Those that are added, and those of `ids`, are the mean of all.

    From the mean, a new token hardly changes what the model predicts (Hewitt, 2021).
    """

    def decode(old: Tensor) -> Tensor:
        mean = sum(block.float().sum(0) for block in old.split(_BLOCK_ROWS)) / len(old)
        new = torch.as_tensor(mean).to(old.dtype)
        grown = torch.cat([old, new.expand(rows - len(old), *old.shape[1:])])
        grown[list(ids)] = new
        return grown

    return replace(table, shape=(rows, *table.shape[1:]), raw=(table,), decode=decode)


def _quantized(tensors: dict[str, StoredTensor], source: ModelSource) -> Iterator[StoredTensor]:
    if not (how := source.quantization):
        return
    dtype = source.stored_dtype or torch.bfloat16

    def made(
        key: str, shape: tuple[int, ...], decode: Callable[..., Tensor], *raw: StoredTensor
    ) -> StoredTensor:
        return replace(raw[0], key=key, shape=shape, dtype=dtype, raw=raw, decode=decode)

    for key, tensor in tensors.items():
        name, has_state, _ = key.partition(".quant_state.bitsandbytes__")
        if has_state:
            state = json.loads(tensor.mapped().numpy().tobytes())
            parts = ["", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"]
            raw = [tensors[name + part] for part in parts if name + part in tensors]
            yield made(
                name,
                tuple(state["shape"]),
                partial(quantized.from_bitsandbytes, dtype, state),
                *raw,
            )
        elif (scales := tensors.get(key.removesuffix("_blocks") + "_scales")) and key.endswith(
            "_blocks"
        ):
            experts, outputs, groups, _ = tensor.shape
            decode = partial(quantized.from_mxfp4, dtype)
            yield made(
                key.removesuffix("_blocks"), (experts, 32 * groups, outputs), decode, tensor, scales
            )
        elif tensor.dtype == torch.float8_e4m3fn and (
            scales := tensors.get(f"{key}_scale_inv") or tensors.get(f"{key}_scale")
        ):
            decode = partial(quantized.from_fp8, dtype, how.block)
            yield made(key, tensor.shape, decode, replace(tensor, dtype=torch.uint8), scales)
