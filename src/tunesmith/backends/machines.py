"""Machine descriptions for planning: this machine as measured, or another from its data sheet."""

from dataclasses import dataclass, replace

from tunesmith.backends import BACKENDS, HOST, Backend
from tunesmith.backends.cpu.matmul import objection
from tunesmith.backends.devices import Compute, int8_rate
from tunesmith.backends.memory import USABLE_SHARE
from tunesmith.config import Precision
from tunesmith.config.hardware import DISK_SPEED, data_sheet
from tunesmith.errors import ConfigError

GIB = 2**30

_IMPORTED = 0.6 * GIB  # held by a process that has imported everything
_CUDA_HOST = 1.5 * GIB  # CUDA's libraries, in the host's memory


@dataclass(frozen=True, slots=True)
class Machine:
    """The memory budgets (in bytes) and speeds of one worker's device and host."""

    name: str
    kind: str  # the name of its back end
    precision: Precision
    flops: float  # FLOP/s of a large matmul in that precision
    budget: int  # on the device; on a CPU or a Mac, for the whole process
    host_budget: int  # where the device has memory of its own
    baseline: int  # held on the device before any weights
    host_baseline: int
    measured: bool
    matmul: str = "torch"
    int8_gain: float = 0  # its 8-bit matmul's rate over `flops`, where that was measured
    chips: int = 0  # XLA devices over all hosts, or 0 without XLA
    disk_speed: float = DISK_SPEED  # assumed, for what the file cache has no room for
    lacks_bf16: bool = False  # a GPU from before Ampere, which only emulates it
    has_cpu_kernels: bool = False
    fp32_flops: float = 0  # of a CPU, whose other work does not speed up with a narrower matmul

    @property
    def backend(self) -> Backend:
        """The back end of the machine's device, which need not be present here."""
        return BACKENDS[self.kind]


def this_machine(compute: Compute, budget: int | None, workers: int = 1) -> Machine:
    """Measure this machine for one of `workers` workers, which share its cores and host memory."""
    backend, flops = compute.backend, compute.rate
    backend.release()
    return Machine(
        name=backend.describe(),
        kind=backend.name,
        precision=compute.precision,
        flops=flops / workers if backend.is_host else flops,
        fp32_flops=replace(compute, precision="fp32").rate / workers if backend.is_host else 0,
        budget=budget or backend.budget(workers),
        host_budget=HOST.budget(workers),
        baseline=backend.held_bytes() + backend.runtime_bytes,
        host_baseline=HOST.held_bytes() + HOST.runtime_bytes,
        measured=True,
        matmul=compute.matmul,
        int8_gain=int8_rate(backend) / flops,
        chips=backend.chips(),
        lacks_bf16=backend.has_own_memory and not backend.is_native("bf16"),
        has_cpu_kernels=backend.is_host and not objection(),
    )


def other_machine(
    name: str, precision: Precision | None, budget: int | None, stored_bytes: int = 2
) -> Machine:
    """The machine that `--hardware` names, for a model whose weights have `stored_bytes` each."""
    sheet = data_sheet(name)
    if sheet.kind == "mps" and stored_bytes > 2:  # as `auto` does on a Mac
        precision = precision or "fp32"
    if precision == "int16":
        raise ConfigError(f"int16 is for CPUs, and {name} is not one.", "Use --precision auto.")
    backend, precision = BACKENDS[sheet.kind], precision or sheet.precision
    lacks_bf16 = sheet.precision == "fp16"
    is_full_width = precision == "fp32" or (precision == "bf16" and lacks_bf16)
    return Machine(
        name=name.lower(),
        kind=sheet.kind,
        precision=precision,
        flops=1e12 * (sheet.fp32_tflops if is_full_width else sheet.half_tflops),
        budget=budget or int(sheet.gib * GIB),
        host_budget=int(USABLE_SHARE * sheet.host_gib * GIB),
        baseline=int(backend.runtime_bytes + (0 if backend.has_own_memory else _IMPORTED)),
        host_baseline=int(_IMPORTED + _CUDA_HOST),
        measured=False,
        chips=int(backend.has_fixed_shapes),
        disk_speed=sheet.disk_speed,
        lacks_bf16=lacks_bf16,
    )
