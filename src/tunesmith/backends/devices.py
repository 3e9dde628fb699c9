"""Choosing the device and the precision."""

import logging
import platform
from dataclasses import dataclass

import torch

from tunesmith.backends import installation, matmul, xla
from tunesmith.backends.cpu import compiler
from tunesmith.backends.cpu.matmul import objection
from tunesmith.backends.identity import cpu_features
from tunesmith.backends.matmul import Matmul
from tunesmith.config import Precision
from tunesmith.errors import ConfigError

log = logging.getLogger(__name__)

DTYPES: dict[str, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int16": torch.float32,  # only a matmul's operands are rounded, inside its kernel
}

# How many times as fast a matmul must be than the best finer one. In bf16, casts and LoRA's own
# passes would cancel a smaller gain.
_MIN_GAINS = {"int16": 1.15, "bf16": 1.4}


@dataclass(frozen=True, slots=True)
class Compute:
    """The device, precision and matmul back end that a model runs with."""

    device: torch.device
    precision: Precision
    matmul: str = "torch"

    @property
    def dtype(self) -> torch.dtype:
        """The torch dtype of the compute precision."""
        return DTYPES[self.precision]

    @property
    def is_half(self) -> bool:
        """Whether activations are held in 16 bits."""
        return self.dtype != torch.float32

    @property
    def multiply(self) -> Matmul:
        """The matmul function."""
        return matmul.INT16 if self.precision == "int16" else matmul.BACKENDS[self.matmul]

    @property
    def rate(self) -> float:
        """The FLOP/s of that function, as timed on the device."""
        if self.precision == "int16":
            return matmul.int16_rate(self.device)
        return matmul.rates(self.device, self.dtype)[self.matmul]

    def autocast(self) -> torch.autocast:
        """A mixed-precision context for the forward pass, which does nothing in fp32."""
        dtype = self.dtype if self.is_half else None
        # The cache would hold a cast copy of every weight for the whole forward pass.
        return torch.autocast(self.device.type, dtype, enabled=self.is_half, cache_enabled=False)

    def __str__(self) -> str:
        return f"{self.device.type}, {self.precision}, {self.matmul} matmul"


def choose_compute(
    device: str, precision: str, stored: torch.dtype | None, backend: str = "auto"
) -> Compute:
    """Resolve `auto` for device, precision and back end. `stored` is the checkpoint's dtype."""
    torch_device = choose_device(device)
    chosen = _choose_precision(precision, torch_device, stored, backend)
    if chosen == "int16":
        _require_int16(torch_device, backend)
        return Compute(torch_device, chosen, "native")
    return Compute(torch_device, chosen, matmul.choose(backend, torch_device, DTYPES[chosen]))


def present_devices() -> list[str]:
    """The device types that torch can use here, the fastest first."""
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    return [*(name for name in found if found[name]), "cpu"]


def choose_device(name: str) -> torch.device:
    """The device that `--device` names. Raises `ConfigError` if this machine has none."""
    if name == "auto":
        if idle := installation.idle_gpu():
            log.warning(f"Running on the CPU, which is far slower: {idle.problem}.\n{idle.remedy}")
        return torch.device(present_devices()[0])
    if name == "xla":
        return xla.device()
    if name == "cuda" and (idle := installation.idle_gpu()):
        raise ConfigError(f"There is no cuda device: {idle.problem}.", idle.remedy)
    if name not in present_devices():
        raise ConfigError(
            f"torch {torch.__version__} finds no {name} device on this machine.",
            f"Use --device auto, or install a build of torch with {name.upper()} support.",
        )
    return torch.device(name)


def check_count(device: torch.device, workers: int) -> None:
    """Raise `ConfigError` if this machine has fewer devices than local workers."""
    present = {"cpu": workers, "cuda": torch.cuda.device_count()}.get(device.type, 1)
    if workers > present:
        raise ConfigError(
            f"There are {workers} workers for {present} {device.type} device on this machine.",
            f"Use --devices {present}, or name a cluster with --ray.",
        )


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. torch's own check also says yes to slow emulation."""
    if device.type == "cuda":
        return torch.version.hip is not None or torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "mps":
        return int(platform.mac_ver()[0].partition(".")[0] or 0) >= 14
    features = cpu_features()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def is_native(precision: Precision, device: torch.device) -> bool:
    """Whether a device computes in a precision without slow emulation."""
    if precision == "int16":
        return device.type == "cpu" and not objection()
    if precision == "bf16":
        return has_native_bf16(device)
    return precision == "fp32" or device.type != "cpu"


def _require_int16(device: torch.device, backend: str) -> None:
    if device.type != "cpu":
        raise ConfigError(f"int16 is for CPUs, and this is {device.type}.", "Use --precision auto.")
    if backend not in ("auto", "native"):
        raise ConfigError(f"The {backend} matmul has no int16.", "Leave --matmul out.")
    if reason := objection():
        raise ConfigError(
            f"int16 needs tunesmith's CPU kernels, but {reason}.",
            f"Use --precision auto. {compiler.REMEDY}",
        )


def _choose_precision(
    name: str, device: torch.device, stored: torch.dtype | None, backend: str
) -> Precision:
    if name in DTYPES:
        return name  # type: ignore[return-value]
    if device.type == "xla":
        return "bf16" if xla.chip_bytes() else "fp32"
    if device.type == "cuda":
        if has_native_bf16(device):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    # Elsewhere fp32 is fast enough that weights published in it are not rounded for speed alone.
    may_be_bf16 = stored == torch.bfloat16 and has_native_bf16(device) and backend != "native"
    if stored not in (torch.bfloat16, torch.float16) or not (may_be_bf16 or device.type == "cpu"):
        return "fp32"
    coarser: dict[Precision, float] = {}
    if backend in ("auto", "native"):
        coarser["int16"] = matmul.int16_rate(device)
    if may_be_bf16:
        coarser["bf16"] = max(matmul.rates(device, torch.bfloat16).values())
    chosen: Precision = "fp32"
    best = max(matmul.rates(device, torch.float32).values())
    for precision, rate in coarser.items():
        if rate > _MIN_GAINS[precision] * best:
            chosen, best = precision, rate
    return chosen
