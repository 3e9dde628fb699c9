"""Merging an adapter into its base model's files, one tensor at a time."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunesmith.errors import ExportError
from tunesmith.models.adapters.lora import AdapterPart, ExpertLora, TokenRows
from tunesmith.models.sources import Target
from tunesmith.models.structure import expert_stacks, linear_layers
from tunesmith.models.weights.files import WeightFiles
from tunesmith.models.weights.stored import StoredTensor
from tunesmith.ops.quantized import Nf4

log = logging.getLogger(__name__)

_LEAST_KEPT = 0.95  # of the adapter's update, after rounding to 16 bits
_SAMPLED_LAYERS = 7
_BLOCK_VALUES = 2**22


@dataclass(frozen=True, slots=True)
class Merge:
    """One tensor of a merged model: a stored tensor, and the adapter's part for it, if any."""

    stored: StoredTensor
    branch: AdapterPart | None = None
    transposed: bool = False  # whether the file's layout is the transpose of the part's
    quantized: bool = False  # the adapter was trained against this weight's NF4 values

    def result(self, dtype: torch.dtype | None) -> Tensor:
        """The merged tensor, in `dtype` or as stored. It is summed in fp32 and rounded once."""
        if not (self.branch or self.quantized):
            return self.stored.mapped().to(self.stored.cast(dtype), copy=True)
        output = torch.empty(self.stored.shape, dtype=self.stored.cast(dtype))
        places = output.mT if self.transposed else output
        rows = max(1, _BLOCK_VALUES // places[0].numel())
        for place, block in zip(places.split(rows), self.blocks(rows), strict=True):
            place.copy_(block)
        return output

    def blocks(self, rows: int) -> Iterator[Tensor]:
        """The merged tensor in blocks of `rows`, in the part's layout."""
        is_stack = len(self.stored.shape) == 3
        held = self.stored.mapped() if self.stored.decode else None
        if self.quantized and not is_stack:
            held = Nf4.of(self.stored.mapped()).dense()
        axis = 1 if self.transposed and not is_stack else 0
        for start in range(0, self.stored.shape[axis], rows):
            whole = self.stored.mapped() if held is None else held  # mapped anew, to free its pages
            span = slice(start, start + rows)
            block = (whole.mT if self.transposed else whole)[span]
            if self.quantized and is_stack:
                block = torch.stack([Nf4.of(expert.contiguous()).dense() for expert in block])
            if self.branch:
                block = self.branch.merged(block.to(torch.float32, copy=True), span)
            yield block


def plan_merge(target: Target, skeleton: nn.Module) -> list[Merge]:
    """Pair each of the base model's stored tensors with the adapter's part for it."""
    files = WeightFiles(target.base, skeleton)
    parts = dict(target.adapter.branches) if target.adapter else {}
    tables = [part for part in parts.values() if isinstance(part, TokenRows)]
    parts |= {table.tied_to: table for table in tables if table.tied_to}
    rounded = {f"{name}.weight" for name in linear_layers(skeleton)} if target.quantize else set()
    rounded |= expert_stacks(skeleton).keys() if target.quantize_experts else set()

    merges = {tensor.key: Merge(tensor) for tensor in files.tensors}
    for name in files.parts.keys() & {*parts, *rounded, *expert_stacks(skeleton)}:
        part, is_rounded = parts.get(name), name in rounded and not files.is_quantized(name)
        if experts := files.by_expert(name):
            for expert, pieces in enumerate(experts):
                ends = list(accumulate((piece.shape[0] for piece in pieces), initial=0))
                for piece, rows in zip(pieces, starmap(slice, pairwise(ends)), strict=True):
                    own = part.of_expert(expert, rows) if isinstance(part, ExpertLora) else None
                    merges[piece.key] = Merge(piece, own, quantized=is_rounded)
        elif (transposed := files.is_transposed(name)) is not None:
            transposed ^= isinstance(skeleton.get_submodule(name.rpartition(".")[0]), Conv1D)
            stored = files.parts[name][0]
            merges[stored.key] = Merge(stored, part, transposed, is_rounded)
        elif part or is_rounded:
            raise ExportError(
                f"{name} is not stored as one tensor in the base model's files, so the "
                "adapter cannot be merged into them.",
                "Export with --to adapter, and merge that with PEFT's `merge_and_unload`.",
            )
    return list(merges.values())


def dtype_that_keeps_the_tune(merges: list[Merge]) -> torch.dtype | None:
    """fp32 if rounding to the stored dtype would lose over 5% of the update, or else None."""
    adapted = [one for one in merges if one.branch and not isinstance(one.branch, TokenRows)]
    tuned = [merge for merge in adapted if merge.stored.dtype != torch.float32]
    tuned = [merge for merge in tuned if len(merge.stored.shape) == 2] or tuned  # stacks are large
    kept = whole = 0.0
    for merge in tuned[:: len(tuned) // _SAMPLED_LAYERS + 1]:
        base = replace(merge, branch=None).result(torch.float32)
        change = merge.result(torch.float32).sub_(base)
        kept += float(merge.result(None).float().sub_(base).mul_(change).sum())
        whole += float(change.square_().sum())
    if kept >= _LEAST_KEPT * whole:
        return None
    log.info(
        f"Rounding to 16 bits would lose {1 - kept / whole:.0%} of this tune, so it is merged in "
        "fp32. For half the size all the same, use --dtype bf16."
    )
    return torch.float32
