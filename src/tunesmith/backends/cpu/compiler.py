"""Having `cpu_kernels` compiled for this CPU, and running them on torch's own threads.

Numba runs in a process of its own, and only its machine code is cached. So a later run neither
imports Numba nor unpickles anything, and a compiler that crashes costs no more than speed.
"""

import ctypes
import logging
import os
import platform
import re
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from math import ceil
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
import torch

from tunesmith import cpu_kernels, storage
from tunesmith.backends.base import cpu_features
from tunesmith.cpu_kernels import BF16, FP16, FP32, LINE, SCRATCH_WORDS
from tunesmith.errors import gist

log = logging.getLogger(__name__)

DTYPES = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
REMEDY = (
    "The CPU kernels need torch 2.10 or later, a Numba that works (`pip install -U numba`), "
    "and TUNESMITH_KERNELS not set to `reference`."
)

_NUMBERS = {int: "q", bool: "q", float: "d"}
_TORCH_LIBRARIES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
# Every model needs these, so they compile side by side.
_USUAL = ("attention", "decoding", "matmul", "rowwise")
_OMP_PAUSE_SOFT = 1
_JOB = struct.Struct("3q")
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
_own = threading.local()  # the scratch of the workers that this thread starts, and its recording


class UnavailableError(RuntimeError):
    """The kernels cannot be built or loaded here. The message says why."""


class Scratch:
    """The memory in which each worker of a launch computes. What it does not touch is free."""

    def __init__(self) -> None:
        self.workers = torch.get_num_threads()
        self._memory = np.empty(self.workers * SCRATCH_WORDS + LINE, np.float32)
        self.address = (self._memory.ctypes.data | 63) + 1  # the start of a cache line


class Launches:
    """A list of launches, which one call then makes in turn."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._words = scratch, list[int]()
        self._held: list[object] = []  # what the words point to

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """Within the block, this thread's launches run as usual and are also listed."""
        _own.launches = self
        try:
            yield
        finally:
            del _own.launches

    def add(self, kernel: str, items: int, workers: int, arguments: bytes, held: object) -> None:
        workers = min(workers, self._scratch.workers)
        job = _JOB.pack(items, workers, self._scratch.address) + arguments
        self._held += [job, held]
        task, at = _address(kernel), _address_of(ctypes.c_char_p(job))
        if workers == 1:  # the last two words are ignored
            self._words += [task, 0, 1, at, 0, 0]
        else:
            self._words += [_address_of(_parallel_for()), 0, workers, 1, task, at]

    def cut(self) -> list[Callable[[], object]]:
        """The call that makes the launches since the last cut, if there are any."""
        words, self._words = np.array(self._words, np.int64), []
        self._held.append(words)
        job = _JOB.pack(len(words) // 6, 1, 0) + as_struct(words.ctypes.data)
        return [partial(_TASK(_address("decoding.replay")), 0, 1, job)] if len(words) else []


def launch(kernel: str, items: int, grain: int, arguments: bytes, held: object = None) -> None:
    """Divide `items` among the threads, at least `grain` to each, and wait for them.

    `kernel` is "module.function", and `arguments` are its own, from `as_struct`. If they point to
    anything but a tensor, a recording must keep that as `held`.
    """
    if not (workers := min(torch.get_num_threads(), ceil(items / (grain or 1)))):
        return
    if not hasattr(_own, "scratch") or workers > _own.scratch.workers:
        _own.scratch = Scratch()
    job = _JOB.pack(items, workers, _own.scratch.address) + arguments
    _parallel_for()(0, workers, 1, _address(kernel), job)
    if hasattr(_own, "launches"):
        _own.launches.add(kernel, items, workers, arguments, held)


def _address_of(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def dismiss_workers() -> None:
    """End the OpenMP workers of this thread, before another thread takes over the model.

    With more workers than cores, GNU OpenMP has them all sleep between launches. Waking them
    takes longer than a small model's decoding does. They start again when they are needed.
    """
    with suppress(AttributeError, OSError):  # another platform's threads
        ctypes.CDLL(_torch_library()).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _torch_library() -> str:
    name = _TORCH_LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    return str(Path(torch.__file__).parent / "lib" / name)


def as_struct(*fields: Any) -> bytes:
    """A C struct with an `Array` for each tensor or None. An address is given as a number."""
    codes = ""
    values: list[Any] = []
    for field in fields:
        if field.__class__ in _NUMBERS:
            codes += _NUMBERS[field.__class__]
            values.append(field)
        else:
            assert field is None or field.is_cpu
            codes += "qq"
            values += (0, -1) if field is None else (field.data_ptr(), DTYPES[field.dtype])
    return struct.pack(codes, *values)


def is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")


@cache
def target() -> tuple[str, str]:
    """LLVM's names for this CPU and its features, which ATEN_CPU_CAPABILITY can hold to AVX2."""
    try:
        from llvmlite import binding

        binding.check_jit_execution()
    except OSError as error:
        raise UnavailableError(f"LLVM cannot run here ({gist(error)})") from None
    if is_arm():
        return "generic", "+neon,+bf16" if cpu_features().get("bf16") else "+neon"
    capability = torch.backends.cpu.get_cpu_capability()
    if not capability.startswith("AVX"):
        raise UnavailableError("this CPU has neither AVX2 nor NEON")
    features = binding.get_host_cpu_features()
    if capability == "AVX2" and features["avx512f"]:
        return "haswell", "+avx2,+fma,+f16c"
    # Without this, LLVM splits VNNI's instruction in two on Intel, at half the speed.
    tuning = ",+fast-dpwssd" if binding.llvm_version_info >= (19,) else ""
    return binding.get_host_cpu_name(), features.flatten() + tuning


@cache
def has_bf16_products() -> bool:
    """Whether one instruction multiplies twice as many values in bf16 as in fp32."""
    return bool({"+avx512bf16", "+bf16"} & set(target()[1].split(",")))


@cache
def _address(kernel: str) -> int:
    module, function = kernel.split(".")
    if not (address := _engine(module).get_function_address(function)):
        raise LookupError(f"{function} is not among the KERNELS of cpu_kernels.{module}")
    return int(address)


@cache
def _engine(module: str) -> Any:
    """LLVM's linker, with a module's machine code loaded."""
    if os.environ.get("TUNESMITH_KERNELS") == "reference":
        raise UnavailableError("TUNESMITH_KERNELS is `reference`")
    _parallel_for()
    if not (code := _cached(module)):
        wanted = {module, *(name for name in _USUAL if not _cached(name))}
        log.info("Compiling the CPU kernels, which takes a few seconds, once.")
        with ThreadPoolExecutor() as pool:
            code = dict(zip(wanted, pool.map(_compiled, wanted), strict=True))[module]
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _folder(module: str) -> Path:
    source = storage.code_digest(Path(cpu_kernels.__file__).parent)
    key = storage.digest(source, llvmlite.__version__, sys.platform, target())
    return storage.cache_folder() / "kernels" / f"{module}-{key}"


def _cached(module: str) -> bytes | None:
    """The machine code from the cache. A file is named by its checksum, so damage is found."""
    with suppress(OSError):
        for path in _folder(module).iterdir():
            if path.stem == str(storage.checksum(path)):
                return path.read_bytes()
    return None


@cache
def _compiled(module: str) -> bytes:
    name, features = target()
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    settings = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_OPT": "0"}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "kernels.o")
        command = [sys.executable, "-m", cpu_kernels.__name__, module, str(built)]
        done = subprocess.run(
            command, cwd=scratch, env=inherited | settings, capture_output=True, errors="replace"
        )
        if done.returncode:
            errors = re.findall(r"(?im)^[\w. ]*error: .*", done.stderr)
            reason = errors[-1] if errors else f"exit status {done.returncode}"
            raise UnavailableError(f"Numba could not compile them ({reason})")
        code = built.read_bytes()
        with suppress(OSError), storage.staged(_folder(module)) as folder:  # or we compile again
            (folder / f"{storage.checksum(built)}.o").write_bytes(code)
    return code


@cache
def _parallel_for() -> Any:
    """`at::parallel_for`, from torch's stable C interface. A second pool would compete with it."""
    try:
        function = ctypes.CDLL(_torch_library()).torch_parallel_for
    except (AttributeError, OSError):
        raise UnavailableError("they need torch 2.10 or later") from None
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]
    return function
