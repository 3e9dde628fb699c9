"""`Backend`: everything that depends on the kind of device."""

import gc
import math
import platform
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tunesmith import storage
from tunesmith.backends import memory
from tunesmith.config import Precision
from tunesmith.ops.device import DeviceTraits
from tunesmith.ops.kernels import Sizes
from tunesmith.ops.matmul import Matmul

DTYPES: dict[str, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int16": torch.float32,  # only a matmul's operands are rounded, inside its kernel
}

_TIMING_SECONDS = 1.0


class Candidate(NamedTuple):
    """A kernel that a back end offers. It is used only if it passes its check on the device."""

    operation: str  # a field of `Kernels`
    name: str
    load: Callable[[], Any]
    may_be_slower: bool = True  # than the reference, and so has to be timed
    is_spare: bool = False  # it is compiled only if the candidate before it has failed


Step = Callable[[], Tensor]
"""A pass that reads its inputs from buffers that never move."""


class NotRecordableError(Exception):
    """A step cannot be recorded, as when the host reads a result. That is no fault."""


class Backend(DeviceTraits):
    """One kind of device. The defaults are those of a GPU that shares the host's memory.

    A subclass needs `is_present`, and the four fields that have no default. Methods act on this
    process's current device. `DeviceTraits` has the fields that `ops` reads.
    """

    name: str  # as in `torch.device` and `--device`
    # The options that do not work here, as "name" or "name value", each with the reason.
    unsupported: Mapping[str, str] = {}

    # What it can run.
    has_own_memory = False  # apart from the host's
    fuses_blocks = False  # whether the fused attention and MLP blocks are used
    always_fuses_norms = False  # in half precision too, even with no kernel for RMSNorm
    has_fused_attention = False  # with a backward pass, so that no scores are saved
    has_varlen_attention = False  # one call for a whole pack, with no mask for a window
    # Tokens in a pack. Matmuls get no faster past the first number, and a pack grows to the second
    # only to share a prefix.
    pack_tokens = (2048, 4096)
    most_rows = 128  # the largest batch for generation
    row_buckets: Sequence[int] = (
        1,
        4,
        8,
        16,
        32,
        64,
        96,
        128,
    )  # to which a decoding step is padded
    timed_matmul = (2048, 2048, 2048)  # rows, inputs and outputs: enough to show its full rate
    timed_tokens = 2**14  # in the pack that kernels are timed on

    # What the memory plan assumes. Speeds are in bytes per second.
    runtime_bytes = 2**29  # that running adds: code pages, compiled kernels, workspaces
    fragmentation = 0.25  # lost by the allocator, as a share of the short-lived tensors
    memory_speed: float
    link_speed: float  # to the device, from the host's memory or the file cache
    peer_speed = 0.7e9  # from another worker
    utilization: float  # the share of the matmul's rate that a whole step reaches (MFU)

    # How workers share it.
    process_group = "gloo"  # torch.distributed's back end
    collective_timeout: timedelta | None = None  # for a library that can hang silently
    ray_resource: str | None = None

    @property
    def device(self) -> torch.device:
        """The device that tensors are put on."""
        return torch.device(self.name)

    def is_present(self) -> bool:
        """Whether torch can use such a device here."""
        raise NotImplementedError

    def supports(self, option: str) -> bool:
        """Whether an option works here. It is named as in `unsupported`."""
        return option not in self.unsupported

    def count(self) -> float:
        """How many workers this machine has devices for."""
        return 1

    def select(self, local_rank: int) -> None:
        """Make a worker's own device the current one."""

    def configure(self) -> None:
        """Change torch's settings for this process, once the device has been chosen."""

    def chips(self) -> int:
        """How many devices one process's program is sharded over, or 0 if it runs on one."""
        return 0

    def describe(self) -> str:
        """The hardware's name, for people."""
        return f"this machine's {self.name}"

    def fingerprint(self) -> str:
        """A hash of the hardware and of torch, so that no cached measurement outlives either."""
        return storage.digest(host_fingerprint(), self.describe())

    # Precision and kernels

    def is_native(self, precision: Precision) -> bool:
        """Whether the hardware computes in a precision without slow emulation."""
        return precision != "int16"

    def default_precision(
        self, stored: torch.dtype | None, may_round: bool, matmul: str
    ) -> Precision | None:
        """What `--precision auto` means for a model so stored, or None if timings decide.

        `may_round` says that rounding the weights to bf16 loses nothing.
        """
        return None

    def matmul(self, name: str, precision: Precision) -> Matmul:
        """The function that `--matmul` names."""
        return F.linear

    def working_matmuls(self, precision: Precision) -> list[str]:
        """The names of the matmuls that work in a precision."""
        return [] if precision == "int16" else ["torch"]

    def contenders(self, precision: Precision) -> list[str]:
        """The working matmuls that may be the fastest. Timings choose among several."""
        return self.working_matmuls(precision)

    def has_int8_matmul(self) -> bool:
        """Whether the hardware has instructions for `torch._int_mm`."""
        return False

    def kernels(self, dtype: torch.dtype, sizes: Sizes) -> list[Candidate]:
        """The kernels that suit a model, with those likeliest to be fastest first."""
        return []

    def recorder(self) -> Callable[[Step], Step] | None:
        """A function that records steps and returns their replays, if this device can replay.

        It may run the step a few times, and raises `NotRecordableError`. One recorder's replays may
        share memory, so a result lasts until the next of them is called.
        """
        return None

    def synchronize(self) -> None:
        """Block until the device has finished its queued work."""

    def best_seconds(self, runs: Sequence[Callable[[], object]], rounds: int) -> list[float]:
        """The shortest time of each function. They take turns, so that noise hits all alike."""
        best = [math.inf] * len(runs)
        deadline = monotonic() + _TIMING_SECONDS
        for done in range(rounds):
            for index, run in enumerate(runs):
                self.synchronize()
                start = perf_counter()
                run()
                self.synchronize()
                best[index] = min(best[index], perf_counter() - start)
            if done and monotonic() > deadline:
                break
        return best

    # Memory

    def free_bytes(self) -> int:
        """The bytes that this process could still allocate."""
        return memory.free_on_host()

    def held_bytes(self) -> int:
        """The bytes that this process holds now."""
        return memory.resident_bytes()

    def peak_bytes(self) -> int:
        """The most bytes that this process has held."""
        return memory.peak_resident_bytes()

    def budget(self, workers: int) -> int:
        """The bytes that one of this machine's `workers` may plan to hold."""
        free = int(memory.USABLE_SHARE * self.free_bytes())
        if workers > 1 and not self.has_own_memory:
            return free // workers  # the launching process keeps what it holds
        return self.held_bytes() + free

    def empty_cache(self) -> None:
        """Return the allocators' cached memory to the system."""
        memory.trim_heap()

    def release(self, after_failure: bool = False) -> None:
        """Collect garbage, and empty the caches.

        The tensors of a backward pass that failed stay in autograd's queue until the next one, so
        `after_failure` runs a trivial backward pass first.
        """
        if after_failure:
            with torch.enable_grad():
                torch.zeros((), device=self.device, requires_grad=True).exp().backward()
        gc.collect()
        self.empty_cache()

    def limit_cache(self, embedding: nn.Module, limit: Callable[[], int]) -> None:
        """If caches grow with every pass through `embedding`, empty them past `limit()` bytes."""

    def offloading(self) -> torch.autograd.graph.saved_tensors_hooks:
        """A reusable context in which the tensors saved for the backward pass leave the device."""
        return memory.spilling_to_disk()

    def checkpoint(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` with gradient checkpointing."""
        # Not reentrant: that kind cuts the gradient when, as under LoRA, the input needs none.
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)

    # For a device whose compiler traces one program over several chips

    def shard(self, tensor: Tensor) -> Tensor:
        """Divide a tensor among the chips, in place."""
        return tensor

    def to_host(self, tensor: Tensor) -> Tensor:
        """The whole of a tensor in host memory, whether or not it is sharded."""
        return tensor.detach().cpu()

    def flush(self) -> None:
        """Run the operations that have been traced so far."""


def cpu_features() -> dict[str, object]:
    """The CPU's instruction sets, or nothing where torch is too old to tell."""
    return dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}


def host_fingerprint() -> str:
    """A hash of the CPU and of torch."""
    instructions = torch.backends.cpu.get_cpu_capability()
    return storage.digest(torch.__version__, cpu_features() or platform.node(), instructions)
