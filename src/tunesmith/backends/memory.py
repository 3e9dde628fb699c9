"""Free, used and peak memory, OOM detection, and control of the allocators' caches."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

CPU = torch.device("cpu")

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroup v2, then v1: the limit file, the usage file, and the keys of memory.stat that count
# reclaimable page cache.
_CGROUP_FILES = [
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
]
_GRAPH_BYTES = 2**28  # what MPS may always add to a pass's own needs before its caches are emptied
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# torch raises a plain RuntimeError on CPU and MPS, and oneDNN does not say why it failed.
_OUT_OF_MEMORY = ["allocate memory", "not enough memory", "out of memory", "bad_alloc"]
_OUT_OF_MEMORY += [
    "could not execute a primitive",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "RESOURCE_EXHAUSTED",
]


def free_bytes(device: torch.device) -> int:
    """The bytes that this process could still allocate. MPS shares the system's memory."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = min([psutil.virtual_memory().available, *_container_room()])
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    return free


def held_bytes(device: torch.device) -> int:
    """The bytes that this process holds now: allocated on CUDA, and otherwise resident."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    resident = psutil.Process().memory_info().rss
    return resident + (torch.mps.driver_allocated_memory() if device.type == "mps" else 0)


def peak_bytes(device: torch.device) -> int:
    """This process's peak memory: reserved on CUDA, resident on a CPU, and current on MPS."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":
        return held_bytes(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    with suppress(OSError, IndexError):
        # getrusage would also count what the parent process held when it started this one.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an exception is an OOM, on any device."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    text = str(error)
    is_named = text == "could not create a primitive" or any(s in text for s in _OUT_OF_MEMORY)
    return isinstance(error, RuntimeError | OSError) and is_named


def keep_freed_pages(keep: bool = True) -> None:
    """Tell glibc to keep freed pages for reuse, or to return them to the system at once.

    Keeping them saves a page fault for every page of every tensor, but fragments the heap.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30 if keep else 2**18)
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if keep else 2**23)  # -1 is never


def release(device: torch.device) -> None:
    """Collect garbage, and return the allocators' cached memory to the system."""
    gc.collect()
    _empty_cache(device)


def release_after_failure(device: torch.device) -> None:
    """Free memory after an OOM, including the tensors of a backward pass that failed.

    Those stay in autograd's queue until the next backward pass, so a trivial one is run.
    """
    with torch.enable_grad():
        torch.zeros((), device=device, requires_grad=True).exp().backward()
    release(device)


def keep_below(device: torch.device, limit: int) -> None:
    """On a CPU, hand freed pages back if this process holds more than `limit` bytes.

    Packs of many sizes make glibc's heap grow slowly.
    """
    if device.type == "cpu" and held_bytes(device) > limit:
        _empty_cache(device)


@dataclass(slots=True)
class MpsCacheLimit:
    """Empties the caches of MPS before a forward pass, once the process holds over `limit` bytes.

    MPS keeps a compiled graph for every shape that an operation has seen, and buffers of every
    size. Emptying the cache drops the graphs too from torch 2.13 on.
    """

    limit: int = sys.maxsize
    _needed: int | None = 0  # held after the first pass with empty caches; None during that pass

    def watch(self, embedding: torch.nn.Module) -> None:
        """Check before each pass of the model that has this input embedding."""
        embedding.register_forward_pre_hook(lambda *_: self.check())

    def check(self) -> None:
        """Empty the caches if that is due. Graphs that every pass needs are not made over again."""
        held = held_bytes(mps := torch.device("mps"))
        if self._needed is None:
            self._needed = held
        elif held > max(self.limit, self._needed + _GRAPH_BYTES):
            _empty_cache(mps)
            self._needed = None


def _empty_cache(device: torch.device) -> None:
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _container_room() -> Iterator[int]:
    """The free bytes under each memory limit of this process's cgroup and its ancestors."""
    groups = {Path()}
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            groups |= {group, *group.parents}
    for folder in (root / group for root in (_CGROUPS, _CGROUPS / "memory") for group in groups):
        for limit, usage, caches in _CGROUP_FILES:
            with suppress(OSError, ValueError):  # no such group, or a limit of "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + sum(int(stats.get(name, 0)) for name in caches)
