"""Choosing the device, the precision and the matmul. Where several would do, timings decide."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import psutil
import torch

from tunesmith import storage
from tunesmith.backends import BACKENDS, Backend, backend_of, installation
from tunesmith.backends.base import DTYPES as DTYPES
from tunesmith.backends.cpu import compiler
from tunesmith.backends.cpu.matmul import objection
from tunesmith.backends.memory import needing_room
from tunesmith.config import Precision
from tunesmith.errors import ConfigError
from tunesmith.ops.matmul import Matmul

log = logging.getLogger(__name__)

# How many times as fast a matmul in bf16 must be as the best finer one. Casts and LoRA's own
# passes would cancel a smaller gain.
_MIN_BF16_GAIN = 1.4
# What a matmul's rate is multiplied by before they are compared. Timings are noisy, and a tie
# should go to the public function. Ours also spares a step the passes for LoRA and for upcasting.
_HANDICAPS = {"torch": 1.0, "onednn": 0.9, "native": 1.25}
_ROUNDS = 15


@dataclass(frozen=True, slots=True)
class Compute:
    """The device, precision and matmul that a model runs with."""

    device: torch.device
    precision: Precision
    matmul: str = "torch"

    @property
    def backend(self) -> Backend:
        """The back end of the device."""
        return backend_of(self.device)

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
        return self.backend.matmul(self.matmul, self.precision)

    @property
    def rate(self) -> float:
        """The FLOP/s of the matmul function, as timed on the device."""
        return matmul_rates(self.backend, self.precision, [self.matmul])[self.matmul]

    def autocast(self) -> torch.autocast:
        """A mixed-precision context for the forward pass, which does nothing in fp32."""
        dtype = self.dtype if self.is_half else None
        # The cache would hold a cast copy of every weight for the whole forward pass.
        return torch.autocast(self.device.type, dtype, enabled=self.is_half, cache_enabled=False)

    def __str__(self) -> str:
        return f"{self.device.type}, {self.precision}, {self.matmul} matmul"


def choose_compute(
    device: str,
    precision: str,
    stored: torch.dtype | None,
    matmul: str = "auto",
    is_full: bool = False,
) -> Compute:
    """Resolve `auto` for device, precision and matmul.

    `stored` is the checkpoint's dtype, and `is_full` says that all of its weights will be tuned.
    """
    backend = choose_backend(device)
    # Rounding to bf16 would undo each weight's first small updates, which cost 2% in held-out loss
    # after 20 steps. A CPU has int16, which is nearly as fast.
    may_round = stored == torch.bfloat16 and not (is_full and backend.is_host)
    if precision == "auto":
        default = backend.default_precision(stored, may_round, matmul)
        precision = default or _timed(backend, may_round, matmul)
    if precision == "int16":
        _require_int16(backend)
    chosen = cast(Precision, precision)
    return Compute(backend.device, chosen, _choose_matmul(backend, chosen, matmul))


def present_backends() -> list[Backend]:
    """The kinds of device that torch can use here, the fastest first."""
    return [backend for backend in BACKENDS.values() if backend.is_present()]


def choose_backend(name: str) -> Backend:
    """The back end that `--device` names. Raises `ConfigError` if this machine lacks it."""
    idle = installation.idle_gpu() if name in ("auto", "cuda") else None
    if idle and name == "cuda":
        raise ConfigError(f"There is no cuda device: {idle.problem}.", idle.remedy)
    if idle:
        log.warning(f"Running on the CPU, which is far slower: {idle.problem}.\n{idle.remedy}")
    backend = present_backends()[0] if name == "auto" else BACKENDS[name]
    if not (backend.is_present() or backend.chips()):
        raise ConfigError(
            f"torch {torch.__version__} finds no {name} device on this machine.",
            f"Use --device auto, or install a build of torch with {name.upper()} support.",
        )
    backend.configure()
    return backend


@contextmanager
def without_tf32() -> Iterator[None]:
    """Within the block, matmuls in fp32 round nothing, whatever the user has allowed torch.

    torch has an older switch and newer ones, and raises if it finds that they disagree.
    """
    newer: list[Any] = [torch.backends.cuda.matmul, cast(Any, torch.backends.mkldnn).matmul]
    allowed, older = [switch.fp32_precision for switch in newer], "highest"
    with suppress(RuntimeError):  # only the newer ones have been set
        older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")  # which sets them all
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for switch, precision in zip(newer, allowed, strict=True):
            switch.fp32_precision = precision


def matmul_rates(backend: Backend, precision: Precision, names: list[str]) -> dict[str, float]:
    """The FLOP/s of some matmuls that work here. The timings are cached."""
    measure = partial(_time_matmuls, backend, precision, names)
    return _cached_rates(backend, [precision, names], measure)


def int8_rate(backend: Backend) -> float:
    """The operations per second of `torch._int_mm`, or 0 where the hardware has nothing for it."""
    if not backend.has_int8_matmul():
        return 0
    try:
        return _cached_rates(backend, [torch.int8], partial(_time_int8, backend))["int8"]
    except RuntimeError:  # a GPU that is too old
        return 0


def _timed(backend: Backend, may_round: bool, matmul: str) -> Precision:
    """bf16 if the weights may be so rounded and that is clearly faster, or else a finer one."""
    if not may_round or not backend.is_native("bf16"):
        return "fp32"
    finer: Precision = "int16" if matmul == "auto" and backend.is_native("int16") else "fp32"

    def best(precision: Precision) -> float:
        return max(matmul_rates(backend, precision, backend.contenders(precision)).values())

    return "bf16" if best("bf16") > _MIN_BF16_GAIN * best(finer) else finer


def _require_int16(backend: Backend) -> None:
    if not backend.is_host:
        raise ConfigError(f"int16 is for CPUs, not for {backend.name}.", "Use --precision auto.")
    if reason := objection():
        raise ConfigError(
            f"int16 needs tunesmith's CPU kernels, but {reason}.",
            f"Use --precision auto. {compiler.REMEDY}",
        )


def _choose_matmul(backend: Backend, precision: Precision, asked: str) -> str:
    """The matmul that was asked for, or else the fastest. A failure is not cached: it may pass."""
    if asked == "auto":
        names = backend.contenders(precision)
        if len(names) == 1:
            return names[0]
        rates = matmul_rates(backend, precision, names)
        return max(rates, key=lambda name: rates[name] * _HANDICAPS[name])
    if asked != "torch" and asked not in backend.working_matmuls(precision):
        raise ConfigError(
            f"The {asked} matmul does not work on {backend.name} in {precision} here.",
            "Use --matmul auto.",
        )
    return asked


def _cached_rates(
    backend: Backend, what: list[object], measure: Callable[[], dict[str, float]]
) -> dict[str, float]:
    conditions = [backend.fingerprint(), torch.get_num_threads(), backend.is_host and _is_busy()]
    key = storage.digest(storage.code_digest(), conditions, what)
    with needing_room(backend.name, "time even one matmul"):
        return storage.remembered("timings", key, measure)


@cache
def _is_busy() -> bool:
    """Whether other programs are computing. A timing from then must not serve an idle machine."""
    return psutil.cpu_percent(0.03) > 40


@torch.no_grad()
def _time_matmuls(backend: Backend, precision: Precision, names: list[str]) -> dict[str, float]:
    rows, inputs, outputs = backend.timed_matmul
    generator = torch.Generator().manual_seed(0)
    x, weight, grad = (
        torch.randn(shape, generator=generator).to(backend.device, DTYPES[precision])
        for shape in [(rows, inputs), (outputs, inputs), (rows, outputs)]
    )

    def both_passes(matmul: Matmul) -> None:
        matmul(x, weight, None)
        matmul(grad, weight.T, None)[0, 0].item()  # reading a value waits for the device

    runs = [partial(both_passes, backend.matmul(name, precision)) for name in names]
    seconds = zip(names, backend.best_seconds(runs, _ROUNDS), strict=True)
    return {name: 4 * rows * inputs * outputs / taken for name, taken in seconds}


def _time_int8(backend: Backend) -> dict[str, float]:
    rows, inputs, outputs = backend.timed_matmul
    x = torch.ones(rows, inputs, dtype=torch.int8, device=backend.device)
    weight = x.new_ones(outputs, inputs)
    (seconds,) = backend.best_seconds([partial(torch._int_mm, x, weight.T)], _ROUNDS)
    return {"int8": 2 * rows * inputs * outputs / seconds}
