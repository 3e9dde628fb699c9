"""Choosing kernels: each is checked against its reference and timed, on the device itself."""

import logging
import os
from collections import defaultdict
from dataclasses import astuple, dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tunesmith import storage
from tunesmith.backends.base import Backend
from tunesmith.backends.devices import without_tf32
from tunesmith.backends.memory import CPU, is_out_of_memory
from tunesmith.errors import ConfigError, gist
from tunesmith.ops.kernels import REFERENCE, TRIALS, Kernels, Sizes, TrialInputs

log = logging.getLogger(__name__)

# A few roundings of the dtype. A window that is one token too long gives 0.1 or more.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 1.6e-2}
_MODES = ("auto", "fused", "reference")
_CHECKED_TOKENS, _ROUNDS = 72, 5
_TIMED_VALUES = 2**25  # as in a real pack's tensors, or a timing would measure only the launches


@dataclass(slots=True)
class KernelCheck:
    """The result of checking and timing one kernel."""

    operation: str
    name: str
    kernel: Any = None
    fault: str | None = None  # why the kernel cannot be used
    speedup: float | None = None  # over the reference, if it was timed


def choose_kernels(backend: Backend, dtype: torch.dtype, sizes: Sizes) -> Kernels:
    """For each operation, the fastest implementation that gives the right results here."""
    sound = [check for check in check_kernels(backend, dtype, sizes) if not check.fault]
    best: dict[str, KernelCheck] = {}
    for check in sorted(sound, key=lambda check: check.speedup or 1, reverse=True):
        if (check.speedup or 1) >= 1:
            best.setdefault(check.operation, check)
    names = {operation: best[operation].name for operation in TRIALS if operation in best}
    return Kernels(**{operation: best[operation].kernel for operation in best}, names=names)


def check_kernels(backend: Backend, dtype: torch.dtype, sizes: Sizes) -> list[KernelCheck]:
    """Check and time each of the back end's kernels, once in a process.

    With TUNESMITH_KERNELS=fused they are checked but not timed, and with `reference` none is tried.
    """
    mode = os.environ.get("TUNESMITH_KERNELS") or "auto"
    if mode not in _MODES:
        raise ConfigError(f"TUNESMITH_KERNELS is {mode!r}.", f"Use one of {', '.join(_MODES)}.")
    return [] if mode == "reference" else _check_all(backend, dtype, sizes, mode == "auto")


@without_tf32()
def error_of(
    operation: str, kernel: Any, device: torch.device, dtype: torch.dtype, sizes: Sizes
) -> float:
    """A kernel's largest error in any row of any result, as a share of that result's largest row.

    The kernel is compared with the reference on the CPU in fp32.
    """
    trial = partial(TRIALS[operation], sizes)
    found = trial(TrialInputs(_CHECKED_TOKENS, dtype, device, dtype))(kernel)
    reference = getattr(REFERENCE, operation)
    expected = trial(TrialInputs(_CHECKED_TOKENS, dtype, CPU, torch.float32))(reference)

    def largest_row(x: Tensor) -> Any:
        return torch.linalg.vector_norm(torch.atleast_2d(x), dim=-1).max()

    errors = [
        largest_row(ours.detach().cpu().float() - theirs.float()) / largest_row(theirs.float())
        for ours, theirs in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).detach().max())


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def _check_all(
    backend: Backend, dtype: torch.dtype, sizes: Sizes, is_timed: bool
) -> list[KernelCheck]:
    """Only timings are kept on disk: a kernel can stop compiling, and a failure can pass."""
    checks, failed = list[KernelCheck](), defaultdict(list)
    for operation, name, load, may_be_slower, is_spare in backend.kernels(dtype, sizes):
        if is_spare and not checks[-1].fault:
            continue
        check, is_right = KernelCheck(operation, name), False
        try:
            check.kernel = load()
            error = error_of(operation, check.kernel, backend.device, dtype, sizes)
            is_right = error <= TOLERANCE[dtype]
            if not is_right:
                check.fault = f"the result is wrong by {error:.1%}"
            elif is_timed and may_be_slower:
                check.speedup = _speedup(check, backend, dtype, sizes)
        except Exception as error:  # of Triton, its compiler or the driver
            if not (is_right and is_out_of_memory(error)):  # with no room to time it, use it
                check.fault = gist(error)
        checks.append(check)
        if check.fault:
            failed[name, check.fault].append(operation)
    for (name, fault), operations in failed.items():
        log.warning(
            f"The {name} kernel is not used for {', '.join(operations)}: {fault}. "
            "The next best takes its place, with the same results and less speed."
        )
    if checks and backend.has_own_memory:
        backend.release()
    return checks


def _speedup(check: KernelCheck, backend: Backend, dtype: torch.dtype, sizes: Sizes) -> float:
    def measure() -> float:
        width = sizes.inner if check.operation == "gate" else sizes.width
        tokens = min(backend.timed_tokens, _TIMED_VALUES // width)
        trial = TRIALS[check.operation](sizes, TrialInputs(tokens, dtype, backend.device, dtype))
        runs = [partial(trial, getattr(REFERENCE, check.operation)), partial(trial, check.kernel)]
        reference_seconds, kernel_seconds = backend.best_seconds(runs, _ROUNDS)
        return reference_seconds / kernel_seconds

    what = (check.operation, check.name, str(dtype), astuple(sizes))
    key = storage.digest(storage.code_digest(), backend.fingerprint(), what)
    return storage.remembered("timings", key, measure)
