"""Machine descriptions for planning: this machine as measured, or another from its data sheet."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tunesmith.backends import BACKENDS, HOST, Backend
from tunesmith.backends.cpu.matmul import objection
from tunesmith.backends.devices import Compute, int8_rate
from tunesmith.backends.memory import USABLE_SHARE
from tunesmith.config import Precision, suggest
from tunesmith.errors import ConfigError

GIB = 2**30

_IMPORTED = 0.6 * GIB  # held by a process that has imported everything
_CUDA_HOST = 1.5 * GIB  # CUDA's libraries, in the host's memory
_DISK_SPEED = 1.5e9  # of an SSD, in bytes per second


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
    disk_speed: float = _DISK_SPEED  # assumed, for what the file cache has no room for
    lacks_bf16: bool = False  # a GPU from before Ampere, which only emulates it
    has_cpu_kernels: bool = False
    fp32_flops: float = 0  # of a CPU, whose other work does not speed up with a narrower matmul

    @property
    def backend(self) -> Backend:
        """The back end of the machine's device, which need not be present here."""
        return BACKENDS[self.kind]


class DataSheet(NamedTuple):
    """The published figures of a device, for planning without access to it."""

    kind: str
    gib: float  # device memory that a process can use
    host_gib: float  # assumed: what such a machine is usually rented or built with
    precision: Precision  # what `auto` takes there
    half_tflops: float  # dense
    fp32_tflops: float
    disk_speed: float = _DISK_SPEED


DATA_SHEETS = {
    "h100-80gb": DataSheet("cuda", 78.5, 128, "bf16", 989, 67),
    "a100-80gb": DataSheet("cuda", 78.5, 128, "bf16", 312, 19.5),
    "a100-40gb": DataSheet("cuda", 39, 80, "bf16", 312, 19.5),
    "rtx4090": DataSheet("cuda", 23, 64, "bf16", 165, 82.6),
    "t4": DataSheet("cuda", 14.5, 12, "fp16", 65, 8.1, 0.2e9),  # as on Colab
    "tpu-v5e": DataSheet("xla", 15, 45, "bf16", 197, 33),
    "m1-16gb": DataSheet("mps", 10.6, 10.6, "fp32", 2.6, 2.6),  # macOS lends its GPU two thirds
}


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


def other_machine(name: str, precision: Precision | None, budget: int | None) -> Machine:
    """The machine that `--hardware` names, from its data sheet."""
    if (sheet := DATA_SHEETS.get(name.lower())) is None:
        raise ConfigError(f"Unknown hardware {name!r}.", suggest(name.lower(), DATA_SHEETS))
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
