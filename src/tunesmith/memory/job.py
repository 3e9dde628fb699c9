"""The inputs of a memory plan: what is to run, and where."""

import math
from dataclasses import dataclass
from typing import Literal

from tunesmith.backends import Backend
from tunesmith.backends.devices import DTYPES
from tunesmith.backends.machines import Machine
from tunesmith.config import MemoryOptions
from tunesmith.memory.model_shape import ModelShape, VisionShape
from tunesmith.memory.workload import Workload
from tunesmith.models.adapters.targeting import expert_rank
from tunesmith.models.forward.blocks import BLOCKS
from tunesmith.ops.recurrence import STATE_BYTES

FP32 = 4


@dataclass(frozen=True, slots=True)
class PlannedJob:
    """All that an estimate depends on besides the memory options: model, data, machine, method."""

    shape: ModelShape
    workload: Workload
    machine: Machine
    method: Literal["lora", "full", "inference"]
    tuned: bool  # whether the model takes the packed forward pass
    rank: int = 0  # of LoRA
    dropout: bool = False
    quantize: str | None = None
    optimizer: str = "adamw"
    is_new: bool = False  # trained from scratch, so the whole model is initialised on the host
    workers: int = 1  # the world size; every estimate is for one worker
    quantize_experts: bool = True  # whether NF4 takes in the experts
    blocks: frozenset[str] = frozenset(BLOCKS)  # that the packed forward pass fuses
    trained_rows: int = 0  # values of the embeddings and the head that train beside LoRA
    trains_vision: bool = False  # or in inference, whether the tower has an adapter

    @property
    def backend(self) -> Backend:
        """The back end of the machine's device."""
        return self.machine.backend

    @property
    def trainable(self) -> int:
        """The number of trainable parameters, or in inference the number in the adapter."""
        shape, vision = self.shape, self.shape.vision if self.trains_vision else VisionShape()
        if self.method == "full":
            return shape.parameters + vision.parameters
        on_experts = self.rank and expert_rank(self.rank, shape.routed) * shape.expert_adapter
        return self.rank * (shape.adapter + vision.adapter) + on_experts + self.trained_rows

    @property
    def size(self) -> int:
        """Bytes per value in the compute precision."""
        return DTYPES[self.machine.precision].itemsize

    @property
    def stream_size(self) -> int:
        """Bytes per value of the residual stream, and of a weight that is not kept narrow."""
        return FP32 if self.method == "full" else self.size

    @property
    def cached_token_bytes(self) -> int:
        """The bytes that one token takes in the KV cache."""
        return 2 * self.shape.key_width * self.shape.depth * self.size

    @property
    def state_tokens(self) -> int:
        """The tokens of KV cache that take as much room as one row's recurrent state."""
        return math.ceil(self.shape.state * STATE_BYTES / self.cached_token_bytes)

    @property
    def groups_experts(self) -> bool:
        """Whether experts train in grouped matmuls, and not one by one. A T4's do not."""
        return self.tuned and self.backend.has_own_memory and not self.machine.lacks_bf16

    def shards(self, options: MemoryOptions) -> int:
        """The number of FSDP shards that the base weights are split into."""
        return self.workers if options.shard else 1

    def own_trainable(self, options: MemoryOptions) -> int:
        """The number of trainable parameters on one worker. Adapters and towers stay whole."""
        if self.method != "full":
            return self.trainable
        return (
            self.trainable - self.shape.parameters + self.shape.parameters // self.shards(options)
        )

    def offloads_optimizer(self, options: MemoryOptions) -> bool:
        """Whether the optimizer's state leaves the device, which needs memory of its own."""
        return options.offload_optimizer and self.backend.has_own_memory

    def full_pack(self, options: MemoryOptions) -> int:
        """The number of tokens in the largest pack, which is at least the longest sequence."""
        tokens = max(self.workload.longest, min(options.pack_tokens, self.workload.fullest))
        return self.backend.padded_size(tokens)
