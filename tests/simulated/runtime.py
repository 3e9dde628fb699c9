"""Installs a card in this process: `torch.cuda` or `torch.mps`, autocast, threads and Triton."""

import importlib.util
import platform
import sys
import threading
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from tests.simulated import flex, graphs, streams, tensors
from tests.simulated.cards import Card
from tests.simulated.dispatch import DeviceMode
from tests.simulated.memory import allocator, on_device

# CUDA's autocast runs these in fp32, and the CPU's, which stands in for it, does not.
_AUTOCAST_TO_FP32 = "exp expm1 log log1p log2 reciprocal rsqrt softplus logsumexp layer_norm"
_AUTOCAST_TO_FP32 += " pow.Tensor_Scalar softmax.int log_softmax.int sum sum.dim_IntList cumsum"

_kept_alive: list[object] = []


def install(card: Card) -> None:
    """Simulate `card` for the rest of this process.

    Import bitsandbytes first, since it loads the native library for whichever GPU it finds.
    """
    allocator.capacity = card.memory
    tensors.install(card)
    torch.Event = streams.Event
    {"cuda": _install_cuda, "mps": _install_mps}[card.kind](card)
    _install_autocast(card)
    _install_generator(card)
    _enter_on_every_thread(card)


def _set(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _constant(value: object):
    return lambda *args, **kwargs: value


def _install_cuda(card: Card) -> None:
    properties = SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory,
        multi_processor_count=card.multiprocessors,
        memory_clock_rate=card.memory_clock_khz,
        memory_bus_width=card.memory_bus_bits,
    )
    _set(
        torch.cuda,
        is_available=_constant(True),
        device_count=_constant(1),
        current_device=_constant(0),
        set_device=_constant(None),
        device=_constant(nullcontext()),
        get_arch_list=_constant(["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"]),
        get_device_name=_constant(card.name),
        get_device_capability=_constant(card.capability),
        get_device_properties=_constant(properties),
        is_bf16_supported=lambda including_emulation=True: (
            including_emulation or card.is_ampere_or_newer
        ),
        is_current_stream_capturing=lambda: bool(streams.current_stream().capture),
        CUDAGraph=graphs.CUDAGraph,
        graph_pool_handle=graphs.graph_pool_handle,
        get_sync_debug_mode=lambda: streams.SyncDebugMode.level,
        set_sync_debug_mode=streams.SyncDebugMode.set,
        mem_get_info=lambda device=None: (allocator.capacity - allocator.allocated, card.memory),
        memory_allocated=lambda device=None: allocator.allocated,
        memory_reserved=lambda device=None: allocator.allocated,
        max_memory_allocated=lambda device=None: allocator.peak,
        max_memory_reserved=lambda device=None: allocator.peak,
        reset_peak_memory_stats=lambda device=None: _set(allocator, peak=allocator.allocated),
        empty_cache=_constant(None),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.use_stream,
        current_stream=streams.current_stream,
        default_stream=_constant(streams.COMPUTE_STREAM),
        synchronize=streams.synchronize,
    )
    torch._C._cuda_clearCublasWorkspaces = _constant(None)
    torch.version.cuda = "12.8"
    flex.install()
    if sys.modules.get("fla", True) is None:  # hidden by a model that was built with no card
        del sys.modules["fla"]
    torch.backends.cuda.is_flash_attention_available = _constant(True)  # of the build, not the card
    if importlib.util.find_spec("triton"):
        importlib.import_module("tests.simulated.triton_launches").install()


def _install_mps(card: Card) -> None:
    _set(
        torch.mps,
        is_available=_constant(True),
        device_count=_constant(1),
        recommended_max_memory=lambda: allocator.capacity,
        current_allocated_memory=lambda: allocator.allocated,
        driver_allocated_memory=lambda: allocator.allocated,
        empty_cache=_constant(None),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        synchronize=streams.synchronize,
    )
    torch.backends.mps.is_available = _constant(True)
    platform.mac_ver = _constant(("26.0", ("", "", ""), "arm64"))
    if "bitsandbytes" in sys.modules:
        importlib.import_module("bitsandbytes.backends.mps.ops")
    # MPS has no fused attention to train with. This switch is also the one for the CPU's.
    torch.backends.cuda.enable_flash_sdp(False)


def _install_autocast(card: Card) -> None:
    def as_cpu(kind: str) -> str:
        return "cpu" if kind == card.kind else kind

    start, is_enabled = torch.autocast.__init__, torch.is_autocast_enabled
    dtype_of = torch.get_autocast_dtype
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: start(
        self, as_cpu(device_type), *args, **kwargs
    )
    torch.is_autocast_enabled = lambda device_type="cuda": is_enabled(as_cpu(device_type))
    torch.get_autocast_dtype = lambda device_type: dtype_of(as_cpu(device_type))

    _kept_alive.append(library := torch.library.Library("aten", "IMPL"))
    for name in _AUTOCAST_TO_FP32.split():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(operator, partial(_in_fp32, operator), "AutocastCPU")


def _in_fp32(operator, *args, **kwargs):
    def widened(x):
        is_half = isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16)
        return x.float() if is_half and on_device(x) else x

    autocast = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    with torch._C._ExcludeDispatchKeyGuard(autocast):
        return operator(*map(widened, args), **kwargs)


def _install_generator(card: Card) -> None:
    stock = torch.Generator

    class AnyGenerator(type(stock)):
        def __instancecheck__(cls, instance):
            return isinstance(instance, stock)

    class Generator(stock, metaclass=AnyGenerator):
        """A CPU generator that remembers which device it was made for."""

        device = None

        def __new__(cls, device="cpu"):
            return super().__new__(cls)

        def __init__(self, device="cpu"):
            self.device = torch.device(device)

    torch.Generator = Generator


def _enter_on_every_thread(card: Card) -> None:
    """A dispatch mode belongs to one thread, and weights are prefetched on another."""
    start = threading.Thread.start

    def start_on_the_device(thread):
        run = thread.run

        def run_on_the_device():
            with DeviceMode(card):
                run()

        thread.run = run_on_the_device
        start(thread)

    threading.Thread.start = start_on_the_device
    DeviceMode(card).__enter__()
