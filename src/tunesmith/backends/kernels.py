"""Choosing kernels: each is checked against its reference and timed, on the device itself."""

import importlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from tunesmith import storage
from tunesmith.backends.cpu import kernels as cpu_ops
from tunesmith.backends.cpu.compiler import REMEDY
from tunesmith.backends.cpu.matmul import objection
from tunesmith.backends.cuda.attention import Varlen
from tunesmith.backends.identity import identify
from tunesmith.backends.memory import CPU, is_out_of_memory, release
from tunesmith.errors import ConfigError, gist
from tunesmith.ops.delta_rule import by_fla
from tunesmith.ops.kernels.table import REFERENCE, Kernels
from tunesmith.ops.kernels.trials import TRIALS, Inputs, Sizes

log = logging.getLogger(__name__)

# A few roundings of the dtype. A window that is one token too long gives 0.1 or more.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 1.6e-2}
_MODES = ("auto", "fused", "reference")
_CHECKED_TOKENS, _ROUNDS = 72, 5
# A timing's tensors are as large as a real pack's, or it would measure only the launches.
_TIMED_VALUES, _MOST_TIMED_TOKENS = 2**25, {"cpu": 2**9, "cuda": 2**14}


@dataclass(frozen=True, slots=True)
class Verdict:
    """What became of one implementation of one operation."""

    operation: str
    name: str
    kernel: Any = None
    fault: str | None = None  # why it cannot be used
    speedup: float | None = None  # over the reference, if it was timed

    @property
    def gain(self) -> float:
        return 1.0 if self.speedup is None else self.speedup


def choose_kernels(device: torch.device, dtype: torch.dtype, sizes: Sizes) -> Kernels:
    """For each operation, the fastest implementation that gives the right results here."""
    best: dict[str, Verdict] = {}
    for verdict in judge(device, dtype, sizes):
        rival = best.get(verdict.operation)
        if not verdict.fault and verdict.gain >= 1 and not (rival and rival.gain >= verdict.gain):
            best[verdict.operation] = verdict
    names = {operation: verdict.name for operation, verdict in best.items()}
    return Kernels(
        **{operation: verdict.kernel for operation, verdict in best.items()}, names=names
    )


def judge(device: torch.device, dtype: torch.dtype, sizes: Sizes) -> list[Verdict]:
    """Check and time each implementation that suits the device, once in a process.

    With TUNESMITH_KERNELS=fused they are checked but not timed, and with `reference` none is tried.
    """
    mode = os.environ.get("TUNESMITH_KERNELS") or "auto"
    if mode not in _MODES:
        raise ConfigError(f"TUNESMITH_KERNELS is {mode!r}.", f"Use one of {', '.join(_MODES)}.")
    if device.type not in ("cpu", "cuda") or mode == "reference":
        return []
    return _judged(device, dtype, sizes, mode == "auto")


def error_of(
    operation: str, kernel: Any, device: torch.device, dtype: torch.dtype, sizes: Sizes
) -> float:
    """A kernel's largest error in any row of any result, against the reference on the CPU in fp32.

    It is a share of the largest row of that result.
    """
    trial = partial(TRIALS[operation], sizes)
    found = trial(Inputs(_CHECKED_TOKENS, dtype, device, dtype))(kernel)
    reference = getattr(REFERENCE, operation)
    expected = trial(Inputs(_CHECKED_TOKENS, dtype, CPU, torch.float32))(reference)

    def largest_row(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(torch.atleast_2d(x), dim=-1).max()  # type: ignore[no-any-return]

    errors = [
        largest_row(ours.detach().cpu().float() - theirs.float()) / largest_row(theirs.float())
        for ours, theirs in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).detach().max())


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def _judged(
    device: torch.device, dtype: torch.dtype, sizes: Sizes, is_timed: bool
) -> list[Verdict]:
    if device.type == "cpu" and (reason := objection()):
        log.warning(
            f"Running without the CPU kernels, at about half the speed: {reason}.\n{REMEDY}"
        )
        return []
    verdicts = []
    for operation, name, load in _candidates(device, dtype, sizes):
        verdict, is_checked = Verdict(operation, name), False
        try:  # only timings are cached: a kernel can stop compiling, and a failure can pass
            verdict = replace(verdict, kernel=load())
            error = error_of(operation, verdict.kernel, device, dtype, sizes)
            if not (is_checked := error <= TOLERANCE[dtype]):
                verdict = replace(verdict, fault=f"the result is wrong by {error:.1%}")
            elif is_timed and _may_be_slower(operation, device, dtype):
                verdict = replace(verdict, speedup=_speedup(verdict, device, dtype, sizes))
        except Exception as error:  # of Triton, its compiler or the driver
            if not (is_checked and is_out_of_memory(error)):  # with no room to time it, use it
                verdict = replace(verdict, fault=gist(error))
        verdicts.append(verdict)
    _tell_faults(verdicts)
    if device.type != "cpu":
        release(device)
    return verdicts


def _candidates(
    device: torch.device, dtype: torch.dtype, sizes: Sizes
) -> list[tuple[str, str, Callable[[], Any]]]:
    """Each operation's implementations by name, the likeliest to be fastest first."""
    used = [name for name in TRIALS if name != "delta_rule" or sizes.delta_rule]
    if device.type == "cpu":
        return [(n, "C", partial(getattr, cpu_ops, n)) for n in used if hasattr(cpu_ops, n)]
    attention = {"flash": Varlen(is_flash=True), "memory-efficient": Varlen(is_flash=False)}
    candidates: list[tuple[str, str, Callable[[], Any]]] = [
        ("attention", name, partial(attention.get, name))
        for name, kernel in attention.items()
        if kernel.suits(device, dtype, sizes.key_dim, sizes.value_dim)
    ]
    if "delta_rule" in used and dtype != torch.float32 and find_spec("fla"):
        candidates.append(("delta_rule", "flash-linear-attention", by_fla))
    others = (name for name in used if name not in ("attention", "delta_rule"))
    return candidates + [(name, "Triton", partial(_by_triton, name)) for name in others]


def _may_be_slower(operation: str, device: torch.device, dtype: torch.dtype) -> bool:
    """On a CPU only attention may be, where torch's can use bf16 instructions. Ours is in fp32."""
    return device.type != "cpu" or (operation == "attention" and dtype != torch.float32)


def _by_triton(operation: str) -> Any:
    return getattr(importlib.import_module("tunesmith.backends.cuda.triton_ops"), operation)


def _speedup(verdict: Verdict, device: torch.device, dtype: torch.dtype, sizes: Sizes) -> float:
    def measure() -> float:
        width = sizes.inner if verdict.operation == "gate" else sizes.width
        tokens = min(_MOST_TIMED_TOKENS[device.type], _TIMED_VALUES // width)
        inputs = Inputs(tokens, dtype, device, dtype)
        wait = getattr(torch, device.type).synchronize
        trial = TRIALS[verdict.operation](sizes, inputs)

        def seconds(kernel: Any) -> float:
            wait(device)
            start = perf_counter()
            trial(kernel)
            wait(device)
            return perf_counter() - start

        pair = (getattr(REFERENCE, verdict.operation), verdict.kernel)
        theirs, ours = zip(*([seconds(k) for k in pair] for _ in range(_ROUNDS)), strict=True)
        return float(min(theirs) / min(ours))

    what = (verdict.operation, verdict.name, str(dtype), astuple(sizes))
    key = storage.digest(storage.code_digest(), identify(device), what)
    return storage.remembered("timings", key, measure)


def _tell_faults(verdicts: list[Verdict]) -> None:
    operations = defaultdict(list)
    for verdict in verdicts:
        if verdict.fault:
            operations[verdict.name, verdict.fault].append(verdict.operation)
    for (name, fault), names in operations.items():
        log.warning(
            f"The {name} kernel is not used for {', '.join(names)}: {fault}. "
            "The next best takes its place, with the same results and less speed."
        )
