"""NVIDIA's GPUs, and AMD's through ROCm. Their kernels are torch's attention and our Triton."""

import importlib
import os
import platform
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tunesmith.backends import installation
from tunesmith.backends.base import Backend, Candidate
from tunesmith.backends.cuda import experts, recurrence
from tunesmith.backends.cuda.attention import Varlen
from tunesmith.backends.cuda.flex import NARROWEST_HEAD, Flex
from tunesmith.backends.cuda.offloading import ActivationOffloader
from tunesmith.backends.cuda.recording import Recorder
from tunesmith.config import Precision
from tunesmith.ops.kernels import Sizes

_DECODING_ROWS = 128
_ALLOCATOR_VARIABLES = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}


class CudaBackend(Backend):
    """One GPU for each worker."""

    name = "cuda"
    has_own_memory = True
    has_pinned_memory = True
    fuses_blocks = True
    always_fuses_norms = True
    has_fused_attention = True
    has_varlen_attention = True
    chunk_logits = 2**27
    upcast_values = 2**27
    fewest_int8_rows = 32
    most_4bit_rows = 512
    pack_tokens = (16384, 16384)
    most_rows = 512
    row_buckets = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512)
    timed_matmul = (4096, 4096, 8192)
    fragmentation = 0.15
    memory_speed = 600e9
    link_speed = 12e9
    peer_speed = 25e9
    utilization = 0.4
    process_group = "cpu:gloo,cuda:nccl"  # counts and flags use gloo, and so never wait for a GPU
    collective_timeout = timedelta(minutes=10)  # NCCL is used only in a pass that all have begun
    ray_resource = "GPU"

    def is_present(self) -> bool:
        return torch.cuda.is_available() and installation.has_kernels()

    def count(self) -> int:
        return torch.cuda.device_count()

    def select(self, local_rank: int) -> None:
        torch.cuda.set_device(local_rank % self.count())

    def configure(self) -> None:
        """Suit torch to packs of many sizes, which would fragment segments that cannot grow."""
        # From torch 2.11, SDPA prefers cuDNN on an H100, which builds a plan for each new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if not _ALLOCATOR_VARIABLES & os.environ.keys() and _can_expand_segments():
            # torch may have read its environment by now, and has no public function for this.
            newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
            (newer or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def is_native(self, precision: Precision) -> bool:
        if precision == "bf16":  # torch's own check also says yes to slow emulation
            return bool(torch.version.hip) or torch.cuda.get_device_capability() >= (8, 0)
        return super().is_native(precision)

    def default_precision(
        self, stored: torch.dtype | None, may_round: bool, matmul: str
    ) -> Precision:
        if self.is_native("bf16"):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability() >= (7, 0) else "fp32"

    def has_int8_matmul(self) -> bool:
        return True

    def kernels(self, dtype: torch.dtype, sizes: Sizes) -> list[Candidate]:
        found = [
            Candidate("attention", name, partial(Varlen, is_flash))
            for name, is_flash in [("flash", True), ("memory-efficient", False)]
            if Varlen(is_flash).suits(self.device, dtype, sizes.key_dim, sizes.value_dim)
        ]
        if sizes.has_softcap and sizes.key_dim >= NARROWEST_HEAD:
            found = [Candidate("attention", "FlexAttention", partial(Flex, dtype, sizes.key_dim))]
        if sizes.experts and experts.suits(dtype, sizes):
            found.append(Candidate("experts", "CUTLASS", lambda: experts.experts, False))
        for operation in sizes.operations:
            if operation in ("delta_rule", "convolution"):
                found += recurrence.candidates(operation) if dtype != torch.float32 else []
            elif operation != "attention":
                # These two save launches and waits, which a trial's few experts would not show.
                is_timed = operation not in ("experts", "dequantize")
                found.append(Candidate(operation, "Triton", partial(_triton, operation), is_timed))
        return found

    def recorder(self) -> Recorder:
        return Recorder()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached

    def held_bytes(self) -> int:
        return torch.cuda.memory_allocated()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved()

    def budget(self, workers: int) -> int:
        """All workers follow one plan, so it is for the smallest of their GPUs.

        Their free memory is not asked for, which would leave this process a context on each.
        """
        others = range(min(workers, self.count())) if workers > 1 else ()
        own, *sizes = (torch.cuda.get_device_properties(n).total_memory for n in (None, *others))
        return super().budget(workers) - (own - min([own, *sizes]))

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
        super().empty_cache()

    def offloading(self) -> torch.autograd.graph.saved_tensors_hooks:
        offloader = ActivationOffloader(self.device)
        return torch.autograd.graph.saved_tensors_hooks(offloader.offload, offloader.fetch)


def _can_expand_segments() -> bool:
    """With them, the first allocation fails under WSL and on a Jetson. Windows has none."""
    is_linux = platform.system() == "Linux" and "microsoft" not in platform.release().lower()
    return is_linux and not (torch.version.hip or Path("/etc/nv_tegra_release").exists())


def _triton(operation: str) -> Any:
    """Triton is imported only now, since it may be missing or broken."""
    kernel = getattr(importlib.import_module("tunesmith.backends.cuda.triton_ops"), operation)
    if operation == "experts" and torch.cuda.get_device_capability() < (8, 0):
        return replace(kernel, most_rows=_DECODING_ROWS)  # `tl.dot` gets no tensor cores there
    return kernel
