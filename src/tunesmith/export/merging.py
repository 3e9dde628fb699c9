"""Merging an adapter into its base model's files, one tensor at a time."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunesmith import progress
from tunesmith.errors import ExportError
from tunesmith.models.adapters.lora import LoraWeights
from tunesmith.models.layers import linear_layers
from tunesmith.models.targets import Target
from tunesmith.models.weights.files import StoredTensor, WeightFiles
from tunesmith.models.weights.writing import write_tensors
from tunesmith.ops.nf4 import Nf4

log = logging.getLogger(__name__)

_LEAST_KEPT = 0.95
_SAMPLED_LAYERS = 7
_BLOCK_ROWS = 1024


@dataclass(frozen=True, slots=True)
class Merge:
    """One tensor of a merged model: a stored tensor, and any LoRA matrices to add to it."""

    stored: StoredTensor
    branch: LoraWeights | None
    transposed: bool
    quantized: bool = False  # the adapter was trained against this weight's NF4 values

    def result(self, dtype: torch.dtype | None) -> Tensor:
        """The merged tensor, in `dtype` or as stored. It is summed in fp32 and rounded once."""
        tensor = self.stored.mapped()
        if self.quantized:
            tensor = Nf4.of(tensor).dense()
        output = tensor.to(self.stored.cast(dtype), copy=True)
        if self.branch:
            source, target = (x.T if self.transposed else x for x in (tensor, output))
            a, b = self.branch.a.float(), self.branch.b.float()
            for start in range(0, len(b), _BLOCK_ROWS):
                rows = slice(start, start + _BLOCK_ROWS)
                target[rows] = torch.addmm(
                    source[rows].float(), b[rows], a, alpha=self.branch.scale
                )
        return output

    def blocks(self, rows: int) -> Iterator[Tensor]:
        """The merged tensor in blocks of `rows`, each mapped anew to keep memory low."""
        assert not self.transposed
        rounded = Nf4.of(self.stored.mapped()).dense() if self.quantized else None
        for start in range(0, self.stored.shape[0], rows):
            span = slice(start, start + rows)
            block = (self.stored.mapped() if rounded is None else rounded)[span]
            if branch := self.branch:
                a, b = branch.a.float(), branch.b[span].float()
                block = block.to(torch.float32, copy=True).addmm_(b, a, alpha=branch.scale)
            yield block


def plan_merge(target: Target, skeleton: nn.Module) -> list[Merge]:
    """Pair each of the base model's stored tensors with the adapter's matrices for it."""
    if adapter := target.adapter:
        adapter.check_fits(skeleton)
    stored = WeightFiles(target.base, skeleton).tensors
    branches = {f"{name}.weight": b for name, b in (adapter.branches if adapter else {}).items()}
    rounded = linear_layers(skeleton) if adapter and adapter.quantize else {}
    merges = []
    for tensor in stored:
        branch = None if tensor.pattern else branches.pop(tensor.parameter, None)
        name = tensor.parameter.removesuffix(".weight")
        transposed = branch is not None and isinstance(skeleton.get_submodule(name), Conv1D)
        merges.append(Merge(tensor, branch, transposed, name in rounded))
    if branches:
        raise ExportError(
            f"{min(branches)} is not stored as one tensor in the base model's files, so the "
            "adapter cannot be merged into them.",
            "Export with --to adapter, and merge that with PEFT's `merge_and_unload`.",
        )
    return merges


def dtype_that_keeps_the_tune(merges: list[Merge]) -> torch.dtype | None:
    """fp32 if rounding to the stored dtype would lose over 5% of the update, or else None."""
    tuned = [merge for merge in merges if merge.branch and merge.stored.dtype != torch.float32]
    kept = whole = 0.0
    for merge in tuned[:: len(tuned) // _SAMPLED_LAYERS + 1]:
        base = replace(merge, branch=None).result(torch.float32)
        change = merge.result(torch.float32).sub_(base)
        kept += float(merge.result(None).float().sub_(base).mul_(change).sum())
        whole += float(change.square_().sum())
    if kept >= _LEAST_KEPT * whole:
        return None
    log.info(
        f"Rounding to 16 bits would lose {1 - kept / whole:.0%} of this tune, so the export is in "
        "fp32. For half the size all the same, use --dtype bf16."
    )
    return torch.float32


def write_merged(merges: list[Merge], folder: Path, dtype: torch.dtype | None) -> None:
    """Write the merged tensors as safetensors, holding one shard at a time."""

    def merged() -> Iterator[tuple[str, Tensor]]:
        with progress.task("Writing", len(merges)) as task:
            for merge in merges:
                yield merge.stored.key, merge.result(dtype)
                task.advance()

    write_tensors(folder, "model", merged())
