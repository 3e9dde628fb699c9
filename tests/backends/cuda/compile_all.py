"""Compiles and names each kernel, as it is launched for Llama-3-8B, with no GPU."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget

from tunesmith.backends.cuda import triton_ops
from tunesmith.ops.kernels import TRIALS, Sizes, TrialInputs

LLAMA = Sizes(4096, 14336, 32, 8, 128, 128, 128256, experts=(128, 768))
DTYPES = {75: torch.float16, 80: torch.bfloat16, 90: torch.bfloat16}
MOST_SHARED_BYTES = {75: 64 * 1024, 80: 99 * 1024, 90: 99 * 1024}  # a T4's, and an RTX card's


class Driver:
    """What Triton asks of a GPU before it compiles. Each architecture is a device of its own."""

    arch = 0

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def compile_only(kernel, *arguments, warmup, **options):
    compiled = launch(kernel, *arguments, warmup=True, **options)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= MOST_SHARED_BYTES[driver.arch]
    print(compiled.name, re.search(r"\.target (sm_\d+)", compiled.asm["ptx"])[1])


launch, triton.JITFunction.run = triton.JITFunction.run, compile_only
triton.runtime.driver.set_active(driver := Driver())
for driver.arch, dtype in DTYPES.items():
    for operation in TRIALS.keys() - {"attention", "delta_rule", "convolution"}:
        inputs = TrialInputs(24, dtype, torch.device("cpu"), dtype)
        TRIALS[operation](LLAMA, inputs)(getattr(triton_ops, operation))
