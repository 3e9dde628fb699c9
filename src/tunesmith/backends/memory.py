"""The host's memory: how much is free and used, glibc's heap, spilling to disk, and OOM errors."""

import ctypes
import platform
import re
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import product
from pathlib import Path

import psutil
import torch
from torch import Tensor

from tunesmith import storage
from tunesmith.errors import FitError

CPU = torch.device("cpu")
USABLE_SHARE = 0.95  # of the free memory; the rest is left to the system

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroup v2, then v1: the limit's file, the usage's file, and the prefix of memory.stat's keys.
_CGROUP_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
ONEDNN_OUT_OF_MEMORY = "could not create a primitive"
# torch raises a plain RuntimeError on CPU and MPS, and oneDNN does not say why it failed.
_OUT_OF_MEMORY = (
    "allocate memory|not enough memory|out of memory|bad_alloc|could not execute a primitive|"
    f"^{ONEDNN_OUT_OF_MEMORY}$|CUBLAS_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an exception means that memory ran out, on any device."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and bool(re.search(_OUT_OF_MEMORY, str(error)))


@contextmanager
def needing_room(device: str, purpose: str) -> Iterator[None]:
    """Turn running out of memory in a small trial into a FitError. `purpose` begins with a verb."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise FitError(
            f"There is too little free memory on {device} to {purpose}.",
            "Close other programs, and run the command again.",
        ) from error


def free_on_host() -> int:
    """The bytes that this process could still allocate, within its container's limits."""
    return min([psutil.virtual_memory().available, *_container_room()])


def resident_bytes() -> int:
    """The bytes of this process that are in memory now."""
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """The most bytes that this process has had in memory."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    with suppress(OSError, IndexError):
        # getrusage would also count what the parent process held when it started this one.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def keep_freed_pages(keep: bool = True) -> None:
    """Tell glibc to keep freed pages for reuse, or to return them to the system at once.

    Keeping them saves a page fault for every page of every tensor, but fragments the heap.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30 if keep else 2**18)
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if keep else 2**23)  # -1 is never


def trim_heap() -> None:
    """Return glibc's free pages to the system."""
    if libc := _glibc():
        libc.malloc_trim(0)


def spilling_to_disk() -> torch.autograd.graph.saved_tensors_hooks:
    """A reusable context in which tensors saved for the backward pass wait in temporary files."""
    return torch.autograd.graph.saved_tensors_hooks(_SpilledTensor, _SpilledTensor.read)


class _SpilledTensor:
    """A tensor in a file with no name, which goes when it is closed or the process dies."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        folder = storage.cache_folder()  # the system's temporary folder is often in memory
        with storage.explained(folder, "or point TUNESMITH_CACHE at another folder"):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.write(_bytes_of(tensor.detach().cpu().contiguous()))
            self._file.flush()

    def read(self) -> Tensor:
        tensor = torch.empty(self._shape, dtype=self._dtype)
        self._file.seek(0)
        self._file.readinto(_bytes_of(tensor))
        return tensor.to(self._device)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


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
    for root, group, files in product((_CGROUPS, _CGROUPS / "memory"), groups, _CGROUP_FILES):
        folder, (limit, usage, prefix) = root / group, files
        with suppress(OSError, ValueError):  # no such group, or a limit of "max"
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            reclaimable = (f"{prefix}active_file", f"{prefix}inactive_file")  # the page cache
            yield room + sum(int(stats.get(name, 0)) for name in reclaimable)
