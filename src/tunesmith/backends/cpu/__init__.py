"""The CPU. Its kernels are in C, compiled for the machine on first use, and all are optional."""

import logging
import math
from collections.abc import Mapping
from functools import partial

import torch
from torch.nn import functional as F

from tunesmith.backends.base import Backend, Candidate, cpu_features
from tunesmith.backends.cpu import compiler, kernels, matmul
from tunesmith.config import Precision
from tunesmith.ops.kernels import Sizes
from tunesmith.ops.matmul import Matmul

log = logging.getLogger(__name__)


class CpuBackend(Backend):
    """The host's own cores."""

    name = "cpu"
    matmuls: Mapping[str, Matmul] = {
        "torch": F.linear,
        "onednn": matmul.onednn,
        "native": matmul.NativeMatmul(is_int16=False),
        "int16": matmul.NativeMatmul(is_int16=True),
    }
    is_host = True
    fuses_blocks = True
    has_fused_attention = True
    chunk_logits = 2**24  # a CPU is at full speed with fewer rows than a GPU needs
    upcast_values = 2**22  # oneDNN copies the weight that it is given, so this bounds that too
    hashed_values = 2**17  # they stay in the cache through all eight passes
    pack_tokens = (2048, 2048)  # a pack costs as much as 150 more tokens would
    most_rows = 512
    timed_matmul = (512, 768, 1536)
    timed_tokens = 2**9
    runtime_bytes = int(0.09 * 2**30)
    fragmentation = 0.0
    memory_speed = 8e9
    link_speed = 4e9
    utilization = 0.9
    ray_resource = "CPU"

    def is_present(self) -> bool:
        return True

    def count(self) -> float:
        return math.inf

    def is_native(self, precision: Precision) -> bool:
        if precision == "int16":
            return not matmul.objection()
        if precision == "bf16":
            return any(map(cpu_features().get, ("avx512_bf16", "amx_bf16", "bf16")))
        return precision == "fp32"

    def working_matmuls(self, dtype: torch.dtype) -> list[str]:
        names = ["torch", "onednn"] if matmul.onednn_works(dtype) else ["torch"]
        if dtype == torch.float32 and not matmul.objection():
            names += ["native", "int16"]
        return names

    def has_int8_matmul(self) -> bool:
        return any("vnni" in name or "amx" in name for name, has in cpu_features().items() if has)

    def kernels(self, dtype: torch.dtype, sizes: Sizes) -> list[Candidate]:
        if reason := matmul.objection():
            problem = f"Running without the CPU kernels, at about half the speed: {reason}."
            log.warning(f"{problem}\n{compiler.REMEDY}")
            return []
        # Our attention computes in fp32, so torch's may beat it with bf16 instructions.
        timed = [] if dtype == torch.float32 else ["attention"]
        return [
            Candidate(operation, "C", partial(getattr, kernels, operation), operation in timed)
            for operation in sizes.operations
            if hasattr(kernels, operation)
        ]


HOST = CpuBackend()
