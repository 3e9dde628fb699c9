"""The CPU. Its kernels are compiled for the machine on first use, and all are optional."""

import logging
import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional as F

from tunesmith.backends.base import DTYPES, Backend, Candidate, Step, cpu_features
from tunesmith.backends.cpu import compiler, kernels, matmul, recording
from tunesmith.config import Precision
from tunesmith.ops.kernels import Sizes
from tunesmith.ops.matmul import Matmul

log = logging.getLogger(__name__)


class CpuBackend(Backend):
    """The host's own cores."""

    name = "cpu"
    is_host = True
    fuses_blocks = True
    has_fused_attention = True
    chunk_logits = 2**24  # a CPU is at full speed with fewer rows than a GPU needs
    upcast_values = 2**22  # oneDNN copies the weight that it is given, so this bounds that too
    hashed_values = 2**17  # they stay in the cache through all eight passes
    pack_tokens = (2048, 2048)  # a pack costs as much as 150 more tokens would
    most_rows = 512
    row_buckets = (
        1,
        2,
        4,
        6,
        12,
        18,
        24,
        36,
        48,
        60,
        72,
        84,
        96,
    )  # with more, Python matters little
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
        if precision == "int16":  # on Arm it is no faster than fp32
            return not (compiler.is_arm() or matmul.objection())
        return precision == "fp32" or (precision == "bf16" and _has("avx512_bf16", "bf16"))

    def default_precision(
        self, stored: torch.dtype | None, may_round: bool, matmul: str
    ) -> Precision | None:
        """On x86 the instruction set decides, since a timing would follow the machine's load."""
        if matmul not in ("auto", "native") or not self.is_native("int16"):
            return None
        if stored not in (torch.bfloat16, torch.float16):
            return "fp32"
        if may_round and _has("amx_bf16") and matmul == "auto":
            return None
        # Only AMD, which alone has SSE4a, multiplies as fast in bf16. That spares the rounding.
        is_as_fast = compiler.has_bf16_products() and _has("sse4a")
        return "bf16" if may_round and is_as_fast else "int16"

    def matmul(self, name: str, precision: Precision) -> Matmul:
        if name == "native":
            return matmul.NATIVE[precision]
        return matmul.onednn if name == "onednn" else F.linear

    def working_matmuls(self, precision: Precision) -> list[str]:
        ours = ["native"] if precision in matmul.NATIVE and not matmul.objection() else []
        if precision == "int16":
            return ours
        return ["torch", *["onednn"] * matmul.onednn_works(DTYPES[precision]), *ours]

    def contenders(self, precision: Precision) -> list[str]:
        has_unit = _has_matrix_unit(DTYPES[precision])
        is_ours = precision in matmul.NATIVE and not (has_unit or matmul.objection())
        return ["native"] if is_ours else self.working_matmuls(precision)

    def recorder(self) -> Callable[[Step], Step] | None:
        return None if matmul.objection() else recording.Recorder()

    def has_int8_matmul(self) -> bool:
        return any("vnni" in name or "amx" in name for name, has in cpu_features().items() if has)

    def kernels(self, dtype: torch.dtype, sizes: Sizes) -> list[Candidate]:
        if reason := matmul.objection():
            problem = f"Running without the CPU kernels, at about half the speed: {reason}."
            log.warning(f"{problem}\n{compiler.REMEDY}")
            return []
        timed = ["attention"] if dtype != torch.float32 and _has_matrix_unit(dtype) else []
        return [
            Candidate(operation, "Numba", partial(getattr, kernels, operation), operation in timed)
            for operation in sizes.operations
            if hasattr(kernels, operation)
        ]


def _has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether torch may outrun our kernels, on Intel's AMX or on what Arm and Apple have."""
    return compiler.is_arm() or (dtype == torch.bfloat16 and _has("amx_bf16"))


def _has(*any_of: str) -> bool:
    return any(map(cpu_features().get, any_of))


HOST = CpuBackend()
