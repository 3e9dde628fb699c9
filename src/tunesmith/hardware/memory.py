"""How much memory there is, how much this process holds, and how the allocator gives it back."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

CPU = torch.device("cpu")

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files with the limit and the use, and the lines of memory.stat with the cache that is freed
# on demand: for control groups of version 2, then 1.
_CGROUP_FILES = [
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# torch raises a plain RuntimeError on CPU and MPS, and oneDNN does not say why it failed.
_OUT_OF_MEMORY = ["allocate memory", "not enough memory", "out of memory", "bad_alloc"]
_OUT_OF_MEMORY += [
    "could not execute a primitive",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "RESOURCE_EXHAUSTED",
]


def free_bytes(device: torch.device) -> int:
    """What this process could still take. A Mac's GPU shares its memory with all else."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = min([psutil.virtual_memory().available, *_container_room()])
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    return free


def held_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    resident = psutil.Process().memory_info().rss
    return resident + (torch.mps.driver_allocated_memory() if device.type == "mps" else 0)


def peak_bytes(device: torch.device) -> int:
    """The most that this process has held: on CUDA of the GPU's memory, else of the host's."""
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
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    text = str(error)
    is_named = text == "could not create a primitive" or any(s in text for s in _OUT_OF_MEMORY)
    return isinstance(error, RuntimeError | OSError) and is_named


def keep_freed_pages(keep: bool = True) -> None:
    """Whether glibc holds a freed tensor's pages for the next one, or hands them back at once.

    Holding them saves a page fault for every page of every tensor, and leaves gaps in the heap.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30 if keep else 2**18)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep else 2**23)


def release(device: torch.device) -> None:
    """Hand back all that the allocators hold for later."""
    gc.collect()
    _empty_cache(device)


def release_after_failure(device: torch.device) -> None:
    """A failed backward pass stays in autograd's queue, with its tensors, until the next one."""
    with torch.enable_grad():
        torch.zeros((), device=device, requires_grad=True).exp().backward()
    release(device)


def keep_below(device: torch.device, limit: int) -> None:
    """Packs of many sizes leave a cache that grows for ever on MPS, and slowly in glibc."""
    if device.type != "cuda" and held_bytes(device) > limit:
        _empty_cache(device)


def _empty_cache(device: torch.device) -> None:
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _container_room() -> Iterator[int]:
    """The room under each limit on this process's control group and those above it."""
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
