"""TPUs, through torch_xla in SPMD mode: one program, with tensors sharded over the chips."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from importlib import import_module
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith import extras
from tunesmith.backends.base import Backend
from tunesmith.backends.cpu import HOST
from tunesmith.config import Precision
from tunesmith.ops.attention import AttentionSpec, eager_attention
from tunesmith.ops.device import power_of_two
from tunesmith.ops.pack import Pack

_CHIP_BYTES = 16 * 2**30  # the least that a TPU since v3 has; SPMD mode cannot ask
_SMALLEST_BUCKET = 128
_GENERATION = ["questions", "other_questions", "tasks", "samples"]
_UNCOMPILED = ["dropout", "quantize", "add_tokens", "train_embeddings", "preserve"]
_UNCOMPILED += ["narrow_weights", "offload_activations", "offload_optimizer", "stream_layers"]
_UNCOMPILED += ["optimizer adamw8bit", "precision fp16", "path plain", "tile_tokens"]


class XlaBackend(Backend):
    """All of a TPU's chips as one device. XLA compiles a program for each sequence of shapes."""

    name = "xla"
    unsupported = {  # noqa: RUF012
        **dict.fromkeys(_UNCOMPILED, "XLA needs fixed shapes, and runs only its own kernels"),
        **dict.fromkeys(_GENERATION, "XLA only trains, and `tunesmith evaluate` can ask later"),
    }
    has_fixed_shapes = True
    has_own_memory = True
    upcast_values = 2**27
    pack_tokens = (1024, 2048)
    memory_speed = 800e9
    link_speed = 12e9
    peer_speed = 45e9
    utilization = 0.4
    ray_resource = "TPU"

    @cached_property
    def _xla(self) -> Any:
        library = extras.require("torch_xla", "torch_xla (it needs the same torch)", "--device xla")
        library.runtime.use_spmd()  # before any tensor is made there
        return library

    @cached_property
    def _spmd(self) -> Any:
        return import_module("torch_xla.distributed.spmd")

    @cached_property
    def _mesh(self) -> Any:
        return self._spmd.Mesh(np.arange(self.chips()), (self.chips(),), ("chips",))

    @property
    def _is_tpu(self) -> bool:
        """False if the chips are simulated on the CPU."""
        return bool(self._xla.runtime.device_type() != "CPU")

    @cached_property
    def device(self) -> torch.device:
        return torch.device(self._xla.device())

    def is_present(self) -> bool:
        return False  # looking would start the chips, so they are used only when named

    def chips(self) -> int:
        return int(self._xla.runtime.global_runtime_device_count())

    def fingerprint(self) -> str:
        return f"{super().fingerprint()}-{self.chips()}-{self._is_tpu}"

    def default_precision(
        self, stored: torch.dtype | None, may_round: bool, matmul: str
    ) -> Precision:
        return "bf16" if self._is_tpu else "fp32"

    def held_bytes(self) -> int:
        return 0

    def budget(self, workers: int) -> int:
        return _CHIP_BYTES if self._is_tpu else HOST.budget(workers)

    def checkpoint(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """With torch's own checkpoint, XLA would merge the two passes and keep the activations."""
        arguments[0].requires_grad_()
        checkpoint = import_module("torch_xla.utils.checkpoint").checkpoint
        return checkpoint(function, *arguments, preserve_rng_state=False)

    def shard(self, tensor: Tensor) -> Tensor:
        """A matrix is divided along its first dimension, and a vector stays replicated."""
        if tensor.ndim > 1:
            partition = ("chips", *[None] * (tensor.ndim - 1))
            self._spmd.mark_sharding(tensor, self._mesh, partition)
        return tensor

    def to_host(self, tensor: Tensor) -> Tensor:
        """On one host the shards are copied directly: `cpu()` would compile each gather."""
        is_local = tensor.ndim > 1 and self._xla.runtime.process_count() == 1
        if not (is_local and self._xla._XLAC._get_xla_sharding_spec(tensor)):
            return super().to_host(tensor)
        self._xla.sync(wait=True)  # unlike `cpu()`, reading the shards does not wait for them
        whole = torch.empty(tensor.shape, dtype=tensor.dtype)
        for shard in self._spmd.XLAShardedTensor(tensor).local_shards:
            place = shard.indices if shard.indices is ... else tuple(shard.indices)
            whole[place] = shard.unpadded_data
        return whole

    def flush(self) -> None:
        self._xla.sync()


@dataclass(frozen=True, slots=True)
class Grid:
    """Packs side by side, one lane for each chip, padded to one of a few sizes.

    Each tensor is [lanes, size], except `visible`, which is [lanes, size, size].
    """

    ids: Tensor
    positions: Tensor
    visible: Tensor  # whether a query may see a key; padding sees itself alone
    target_rows: Tensor
    labels: Tensor
    targets: Tensor  # each one's number in the pack that the lanes divide, or -1 for padding

    @classmethod
    def of(cls, whole: Pack, lanes: int) -> Self:
        """Lay out a pack's lanes. The size is a power of two, so that a run compiles only a few."""
        packs = whole.lanes or (whole,)
        needed = max(max(len(pack.ids), len(pack.labels)) for pack in packs)
        size = max(_SMALLEST_BUCKET, power_of_two(needed))

        def padded(rows: list[Tensor], value: int = 0) -> Tensor:
            block = torch.stack([F.pad(row, (0, size - len(row)), value=value) for row in rows])
            return F.pad(block, (0, 0, 0, lanes - len(rows)), value=value)

        # The lanes and the whole pack list their targets in one order when that is by sequence.
        by_sequence = whole.owners.argsort(stable=True).split([len(p.labels) for p in packs])
        targets = [
            numbers[pack.owners.argsort(stable=True).argsort()]
            for numbers, pack in zip(by_sequence, packs, strict=True)
        ]

        visible = torch.eye(size, dtype=torch.bool).repeat(lanes, 1, 1)
        for lane, pack in zip(visible, packs, strict=False):
            for rows in pack.lineage.split(pack.lengths):
                causal = torch.ones(len(rows), len(rows), dtype=torch.bool).tril()
                lane[rows[:, None], rows] = causal
        return cls(
            ids=padded([pack.ids for pack in packs]),
            positions=padded([pack.positions for pack in packs]),
            visible=visible,
            target_rows=padded([pack.target_rows for pack in packs]),
            labels=padded([pack.labels for pack in packs]),
            targets=padded(targets, -1),
        )

    def placed(self, place: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `place` applied to each tensor."""
        return type(self)(*(place(getattr(self, field.name)) for field in fields(self)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Causal attention within each sequence. All tensors are [lanes, heads, size, width]."""
        seen = self.visible
        if spec.window is not None:
            seen = seen & (self.positions[:, :, None] - self.positions[:, None] < spec.window)
        mask = torch.zeros_like(seen, dtype=value.dtype).masked_fill(~seen, -torch.inf)
        query, key = query.to(value.dtype), key.to(value.dtype)
        return eager_attention(query, key, value, mask[:, None], spec)
