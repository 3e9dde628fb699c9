"""The `parallel` and `memory` groups: where a run computes, and how it is made to fit there."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field, TypeAdapter, ValidationError

from tunesmith.config.base import Group, Options

Precision = Literal["fp32", "bf16", "fp16", "int16"]
Device = Literal["auto", "cpu", "cuda", "mps", "xla"]


def _bytes(size: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        return 0


def _checked_size(size: str) -> str:
    if _bytes(size) < 2**20:
        raise ValueError("it should be a size with its unit, as 3GiB or 800MB")
    return size


Budget = Annotated[
    str | None,
    AfterValidator(_checked_size),
    Field(
        description="The memory budget, as `3GiB`: of each CUDA device, or else of the whole "
        "process. Default: what is free."
    ),
]


class _Compute(Options):
    title = "Devices and mixed precision"

    device: Device = "auto"
    """The kind of device to compute on. `auto` takes CUDA, then MPS, then the CPU."""

    precision: Literal["auto", Precision] = "auto"
    """The dtype to compute in. All but fp32 are mixed precision: trainable weights stay in fp32.
    int16 is for CPUs, and is finer than bf16."""


class DeviceOptions(_Compute):
    """The options for the device, the precision and the memory budget of a loaded model."""

    memory: Budget = None

    @property
    def memory_bytes(self) -> int | None:
        """The memory budget in bytes, if one was given."""
        return _bytes(self.memory) if self.memory else None


class ParallelGroup(Group, _Compute):
    """The devices and workers of a run, and the code that computes on them."""

    devices: int | None = Field(None, ge=1, le=2**16)
    """The number of data-parallel workers (DDP or FSDP), each with a GPU or a share of the cores.
    Default: 1, or torchrun's world size."""

    ray: str | None = None
    """Run the workers on a Ray cluster: its address, `auto`, or `local` to start one."""

    path: Literal["auto", "plain"] = "auto"
    """The forward pass. `auto` uses sample packing and fused kernels once they have been checked
    against transformers; `plain` runs stock transformers on one example at a time."""

    matmul: Literal["auto", "torch", "onednn", "native"] = "auto"
    """The matmul backend. `native` is tunesmith's own, for CPUs. `auto` takes the fastest."""


class MemoryGroup(Group):
    """A run's memory budget, and the `MemoryOptions` that the user has taken from the planner."""

    title = "Memory (the plan chooses what you leave out; none changes more than rounding)"

    budget: Budget = Field(None, alias="memory")

    pack_tokens: int | None = Field(None, ge=1)
    """Sample packing: the maximum number of tokens in one micro-batch."""

    narrow_weights: bool | None = None
    """Keep frozen weights in their stored 16-bit dtype, and upcast them at each use."""

    recompute_layers: int | None = Field(None, ge=0)
    """Gradient checkpointing: how many layers recompute their activations in the backward pass.
    Default: as few as fit."""

    tile_tokens: int | None = Field(None, ge=0)
    """Tiled MLPs: the most tokens that go through an MLP or its experts at once, each tile with
    gradient checkpointing of its own. 0 is off."""

    offload_activations: bool | None = None
    """Activation offloading: move the inputs of checkpointed layers to host memory or disk."""

    offload_optimizer: bool | None = None
    """Optimizer offloading: keep the optimizer's state in host memory."""

    stream_layers: int | None = Field(None, ge=0)
    """Weight offloading: how many layers fetch their frozen weights for each use. They also use
    gradient checkpointing."""

    stream_from: Literal["files", "host"] | None = None
    """Where streamed layers' weights are kept: in the model's files, or in host memory."""

    shard: bool | None = None
    """Shard the weights, gradients and optimizer state over the workers (FSDP), rather than
    replicating them (DDP)."""


@dataclass(frozen=True, slots=True)
class MemoryOptions:
    """The options that trade time for memory, and change the result only by rounding."""

    pack_tokens: int = 1
    narrow_weights: bool = False
    recompute_layers: int = 0
    offload_activations: bool = False
    offload_optimizer: bool = False
    stream_layers: int = 0
    stream_from: str = "files"
    shard: bool = False
    tile_tokens: int = 0

    def tile(self, tokens: int) -> int:
        """How many of a pack's `tokens` go through an MLP at once."""
        return min(tokens, max(2, self.tile_tokens)) if self.tile_tokens else tokens

    def recomputed(self, depth: int, fullness: float) -> int:
        """How many of `depth` layers to checkpoint for a pack that is `fullness` (0 to 1) full."""
        kept = int((depth - self.recompute_layers) / min(1, fullness))
        return max(self.stream_layers, depth - kept)


MEMORY_OPTIONS = {field.name for field in fields(MemoryOptions)}
