"""Machine descriptions for planning: this machine as measured, or another from its data sheet."""

from dataclasses import dataclass

import torch

from tunesmith.backends import matmul, memory, xla
from tunesmith.backends.cpu.matmul import objection
from tunesmith.backends.devices import Compute, has_native_bf16
from tunesmith.config import Precision, suggest
from tunesmith.errors import ConfigError

GIB = 2**30

# What running adds to a process that has imported everything: code pages, kernels, workspaces.
_RUNTIME = {"cpu": 0.09 * GIB, "mps": 0.5 * GIB, "cuda": 0.5 * GIB, "xla": 0.5 * GIB}
_IMPORTED = 0.6 * GIB
_CUDA_HOST = 1.5 * GIB  # CUDA's libraries, in the host's memory
_RESERVED_SHARE = 0.05  # of the free memory, for the rest of the system
# Bytes a second: through the device's own memory, and to it from the host or the file cache.
_SPEEDS = {"cpu": (8e9, 4e9), "mps": (60e9, 3e9), "cuda": (600e9, 12e9), "xla": (800e9, 12e9)}
_DISK_SPEED = 1.5e9  # of an SSD, for what the file cache has no room for
_PEER_SPEEDS = {"cpu": 0.7e9, "mps": 0.7e9, "cuda": 25e9, "xla": 45e9}  # from another worker


@dataclass(frozen=True, slots=True)
class Machine:
    """The memory budgets (in bytes) and speeds of one worker's device and host."""

    name: str
    kind: str  # cpu, cuda, mps or xla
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
    disk_speed: float = _DISK_SPEED  # assumed, in bytes per second
    lacks_bf16: bool = False  # a GPU from before Ampere, which only emulates it
    has_cpu_kernels: bool = False
    fp32_flops: float = 0  # of a CPU, whose other work does not speed up with a narrower matmul

    @property
    def has_own_memory(self) -> bool:
        """Whether the device's memory is separate from the host's."""
        return self.kind in ("cuda", "xla")

    @property
    def memory_speed(self) -> float:
        """The assumed bandwidth of the device's memory, in bytes per second."""
        return _SPEEDS[self.kind][0]

    @property
    def link_speed(self) -> float:
        """The assumed bandwidth to the device from the host's memory, in bytes per second."""
        return _SPEEDS[self.kind][1]

    @property
    def peer_speed(self) -> float:
        """The assumed bandwidth between workers, in bytes per second."""
        return _PEER_SPEEDS[self.kind]


@dataclass(frozen=True, slots=True)
class DataSheet:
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
    device, kind = compute.device, compute.device.type
    flops = compute.rate
    memory.release(device)

    def available(where: torch.device) -> int:
        free = int((1 - _RESERVED_SHARE) * memory.free_bytes(where))
        if workers > 1 and where.type != "cuda":
            return free // workers  # the launching process keeps what it holds
        return memory.held_bytes(where) + free

    held = 0 if kind == "xla" else memory.held_bytes(device)
    return Machine(
        name=torch.cuda.get_device_name(device) if kind == "cuda" else f"this machine's {kind}",
        kind=kind,
        precision=compute.precision,
        flops=flops / (workers if kind == "cpu" else 1),
        fp32_flops=Compute(device, "fp32", compute.matmul).rate / workers if kind == "cpu" else 0,
        budget=budget or (kind == "xla" and xla.chip_bytes()) or available(device),
        host_budget=available(memory.CPU),
        baseline=int(held + _RUNTIME[kind]),
        host_baseline=int(memory.held_bytes(memory.CPU) + _RUNTIME["cpu"]),
        measured=True,
        matmul=compute.matmul,
        int8_gain=matmul.int8_rate(device) / flops,
        chips=xla.chips() if kind == "xla" else 0,
        lacks_bf16=kind == "cuda" and not has_native_bf16(device),
        has_cpu_kernels=kind == "cpu" and not objection(),
    )


def other_machine(name: str, precision: Precision | None, budget: int | None) -> Machine:
    """The machine that `--hardware` names, from its data sheet."""
    if (sheet := DATA_SHEETS.get(name.lower())) is None:
        raise ConfigError(f"Unknown hardware {name!r}.", suggest(name.lower(), DATA_SHEETS))
    if precision == "int16":
        raise ConfigError(f"int16 is for CPUs, and {name} is not one.", "Use --precision auto.")
    precision = precision or sheet.precision
    lacks_bf16 = sheet.precision == "fp16"
    is_full_width = precision == "fp32" or (precision == "bf16" and lacks_bf16)
    return Machine(
        name=name.lower(),
        kind=sheet.kind,
        precision=precision,
        flops=1e12 * (sheet.fp32_tflops if is_full_width else sheet.half_tflops),
        budget=budget or int(sheet.gib * GIB),
        host_budget=int((1 - _RESERVED_SHARE) * sheet.host_gib * GIB),
        baseline=int(_RUNTIME[sheet.kind] + (_IMPORTED if sheet.kind == "mps" else 0)),
        host_baseline=int(_IMPORTED + _CUDA_HOST),
        measured=False,
        chips=int(sheet.kind == "xla"),
        disk_speed=sheet.disk_speed,
        lacks_bf16=lacks_bf16,
    )
