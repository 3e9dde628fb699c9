"""Compiling a C file of kernels for this CPU, and running them on torch's own threads."""

import ctypes
import logging
import os
import platform
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tunesmith import storage
from tunesmith.backends.base import host_fingerprint

log = logging.getLogger(__name__)

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as `vectors.h` numbers them

_NUMBERS = {int: "q", bool: "q", float: "d"}
_HEADER = Path(__file__).with_name("vectors.h")
_FLAGS = "-O2 -shared -fPIC -ffp-contract=fast -fno-strict-aliasing -fno-math-errno"
_TORCH_LIBRARIES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}

REMEDY = (
    "The CPU kernels need torch 2.10 or later, a compiler, which `pip install ziglang` adds, "
    "and TUNESMITH_KERNELS not set to `reference`."
)


class UnavailableError(RuntimeError):
    """The kernels cannot be built or loaded here. The message says why."""


class Library:
    """The kernels of one C file."""

    def __init__(self, path: Path) -> None:
        self._kernels, self._parallel_for = ctypes.CDLL(str(path)), _parallel_for()

    def launch(self, kernel: str, items: int, grain: int, *arguments: Any) -> None:
        """Divide `items` among the threads, at least `grain` to each, and wait for them."""
        if items:
            function = getattr(self._kernels, kernel)
            self._parallel_for(0, items, grain, function, as_struct(*arguments))


def as_struct(*fields: Any) -> bytes:
    """A C struct with an `Array` for each tensor or None, and 64 bits for each number."""
    codes = ""
    values: list[Any] = []
    for field in fields:
        if field.__class__ in _NUMBERS:
            codes += _NUMBERS[field.__class__]
            values.append(field)
        elif field is None:
            codes += "16x"
        else:
            assert field.is_cpu
            codes += "Pq"
            values += field.data_ptr(), DTYPES.get(field.dtype, -1)
    return struct.pack(codes, *values)


@cache
def load(source: Path, *flags: str) -> Library:
    """The kernels of `source`, which is compiled unless the cache has it."""
    if os.environ.get("TUNESMITH_KERNELS") == "reference":
        raise UnavailableError("TUNESMITH_KERNELS is `reference`")
    _parallel_for()
    arguments = [*_FLAGS.split(), *_target(), *flags]
    texts = [path.read_text("utf-8") for path in (source, _HEADER)]
    name = f"{source.stem}-{storage.digest(texts, arguments, host_fingerprint())}"
    cached = storage.cache_folder() / "kernels" / name / "kernels.so"
    with suppress(OSError):  # the cached library is missing or damaged
        return Library(cached)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch, cached.name)
        build([*compiler(), *arguments], source, built)
        with suppress(OSError):  # without a cache we only compile again
            with storage.staged(cached.parent) as folder:
                shutil.copy(built, folder)
            return Library(cached)
        try:
            return Library(built)
        except OSError as error:
            raise UnavailableError(f"they cannot be loaded ({error})") from None


def build(command: list[str], source: Path, output: Path) -> None:
    """Run a compiler's `command` on a file of kernels."""
    command = [*command, f"-I{_HEADER.parent}", str(source), "-o", str(output), "-lm"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UnavailableError(f"{command[0]} cannot be run ({error.strerror})") from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise UnavailableError(f"{command[0]} failed ({next(iter(errors), done.returncode)})")


def compiler() -> list[str]:
    """The command of a C compiler: the one in CC, the one from the `cpu` extra, or the system's."""
    if named := os.environ.get("CC"):
        return shlex.split(named, posix=os.name == "posix")
    if find_spec("ziglang"):
        log.info("Compiling CPU kernels. The first time, ziglang can take a minute or two.")
        return [sys.executable, "-m", "ziglang", "cc"]
    # On Windows, GCC misaligns vectors on the stack. A bare Mac's `cc` only opens a dialog.
    is_usable = sys.platform != "win32"
    if sys.platform == "darwin":
        is_usable = subprocess.run(["xcode-select", "-p"], capture_output=True).returncode == 0
    for name in ("cc", "gcc", "clang"):
        if is_usable and shutil.which(name):
            return [name]
    raise UnavailableError("there is no C compiler")


def _target() -> list[str]:
    """The flags for this CPU. Like torch, it can be held to AVX2 with ATEN_CPU_CAPABILITY."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return []
    capability = torch.backends.cpu.get_cpu_capability()
    if not capability.startswith("AVX"):
        raise UnavailableError("this CPU has neither AVX2 nor NEON")
    return ["-march=native", *(["-mno-avx512f"] if capability == "AVX2" else [])]


@cache
def _parallel_for() -> Any:
    """`at::parallel_for`, from torch's stable C interface. A second pool would compete with it."""
    name = _TORCH_LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    try:
        function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
    except (AttributeError, OSError):
        raise UnavailableError("they need torch 2.10 or later") from None
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]
    return function
