"""The matmul back ends, and which of them is fastest on this machine."""

import os
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith import storage
from tunesmith.backends.cpu import matmul as native
from tunesmith.backends.identity import cpu_features, identify
from tunesmith.backends.memory import is_out_of_memory
from tunesmith.errors import ConfigError, FitError

# oneDNN keeps about 0.7 MB for each shape that it has seen, and every pack has new ones. Its two
# caches read these on first use; by default they would grow to 1,024 entries each.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

T = TypeVar("T")

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""`x @ weight.T + bias`, outside autograd."""


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.backends.mkldnn.enabled:
        return F.linear(x, weight, bias)
    # Pre-packing the weight gains about 5% more, but needs a copy for each direction.
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


BACKENDS: dict[str, Matmul] = {"torch": F.linear, "onednn": _onednn}
BACKENDS["native"] = native.NativeMatmul(is_int16=False)
INT16 = native.NativeMatmul(is_int16=True)

# What a back end's rate is multiplied by before they are compared. Timings are noisy, and a tie
# should go to the public function. Ours also spares a step the passes for LoRA and for upcasting.
_HANDICAPS = {"torch": 1.0, "onednn": 0.9, "native": 1.25}
# Rows, inputs and outputs. A GPU needs large matrices to show its rate.
_SHAPES = {"cpu": (512, 768, 1536), "mps": (2048, 2048, 2048), "cuda": (4096, 4096, 8192)}
_SHAPES["xla"] = _SHAPES["mps"]
_ROUNDS, _SECONDS = 15, 1.0


def choose(asked: str, device: torch.device, dtype: torch.dtype) -> str:
    """The name of the back end to use: the one that was asked for, or else the fastest."""
    if asked == "torch" or (asked == "auto" and device.type != "cpu"):
        return "torch"
    measured = rates(device, dtype)
    if asked == "auto":
        return max(measured, key=lambda name: measured[name] * _HANDICAPS[name])
    if asked not in measured:
        raise ConfigError(
            f"The {asked} matmul does not work on {device.type} in {dtype} here.",
            "Use --matmul auto.",
        )
    return asked


def give_up_onednn(error: BaseException) -> bool:
    """Turn oneDNN off if this error is its own OOM, after which it makes no more kernels."""
    if str(error) != "could not create a primitive":
        return False
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    return True


def rates(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The FLOP/s of each back end that works here."""
    return {name: rate for name, rate in _rates(device, dtype).items() if name in BACKENDS}


def int16_rate(device: torch.device) -> float:
    """The operations a second of the int16 matmul, or 0 where there is none."""
    return _rates(device, torch.float32).get("int16", 0)


def _rates(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The timings are cached. Whether a back end works is tried each time: a failure may pass."""
    names = ["torch", *(["onednn"] if device.type == "cpu" and _has_onednn(dtype) else [])]
    if device.type == "cpu" and dtype == torch.float32 and not native.objection():
        names += ["native", "int16"]
    return _timed(device, [dtype, names], partial(_measure, device, dtype, names))


def int8_rate(device: torch.device) -> float:
    """The operations a second of `torch._int_mm`, or 0 where the hardware has nothing for it."""
    has_it = any("vnni" in name or "amx" in name for name, has in cpu_features().items() if has)
    if not (device.type == "cuda" or (device.type == "cpu" and has_it)):
        return 0
    try:
        return _timed(device, [torch.int8], partial(_measure_int8, device))
    except RuntimeError:  # a GPU that is too old
        return 0


def _timed(device: torch.device, what: list[object], measure: Callable[[], T]) -> T:
    key = storage.digest(storage.code_digest(), identify(device), torch.get_num_threads(), what)
    try:
        return storage.remembered("timings", key, measure)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise FitError(
            f"There is too little free memory on {device.type} to time even one matmul.",
            "Close other programs, and run the command again.",
        ) from error


@torch.no_grad()
def _measure(device: torch.device, dtype: torch.dtype, names: list[str]) -> dict[str, float]:
    rows, inputs, outputs = _SHAPES[device.type]
    generator = torch.Generator().manual_seed(0)
    x, weight, grad = (
        torch.randn(shape, generator=generator).to(device, dtype)
        for shape in [(rows, inputs), (outputs, inputs), (rows, outputs)]
    )

    def seconds(matmul: Matmul) -> float:
        start = time.perf_counter()
        matmul(x, weight, None)
        matmul(grad, weight.T, None)[0, 0].item()  # reading a value waits for the device
        return time.perf_counter() - start

    best = dict.fromkeys(names, float("inf"))
    deadline = time.perf_counter() + _SECONDS
    for done in range(_ROUNDS):
        best = {
            name: min(so_far, seconds(BACKENDS.get(name, INT16))) for name, so_far in best.items()
        }
        if done and time.perf_counter() > deadline:
            break
    return {name: 4 * rows * inputs * outputs / taken for name, taken in best.items()}


def _measure_int8(device: torch.device) -> float:
    rows, inputs, outputs = _SHAPES[device.type]
    x, weight = (torch.ones(n, inputs, dtype=torch.int8, device=device) for n in (rows, outputs))
    taken = timeit.repeat(lambda: torch._int_mm(x, weight.T)[0, 0].item(), number=1, repeat=8)
    return 2 * rows * inputs * outputs / min(taken)


def _has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.enabled:
        return False
    x, weight = (torch.linspace(-1, 1, rows * 64).view(rows, 64).to(dtype) for rows in (8, 32))
    try:
        product = BACKENDS["onednn"](x, weight, None)
        return torch.allclose(product, F.linear(x, weight), rtol=0.02, atol=0.1)
    except (AttributeError, RuntimeError):  # oneDNN's operator is private, and not in every build
        return False
