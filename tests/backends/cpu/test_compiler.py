"""Compiling the CPU kernels, for this CPU and for others, and caching their machine code."""

import os
import subprocess
import sys

import pytest
import torch

from tunesmith.backends.cpu import compiler

pytestmark = pytest.mark.usefixtures("cpu_kernels")

USE = """
import sys, torch
from tunesmith.backends.cpu import kernels
x = torch.linspace(-3, 3, 50)
expected = torch.nn.functional.gelu(x, approximate="tanh")
assert torch.allclose(kernels.gelu_tanh(x), expected, atol=1e-6)
assert "numba" not in sys.modules
"""


def run(*arguments, cwd=None, **variables):
    command = [sys.executable, *arguments]
    child = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stdout + child.stderr


def test_machine_code_is_reused_and_compiled_again_if_it_is_damaged():
    run("-c", USE)
    (file,) = compiler._folder("rowwise").iterdir()
    code, written = file.read_bytes(), file.stat().st_mtime_ns
    run("-c", USE)
    assert file.stat().st_mtime_ns == written

    for damaged in (code[: len(code) // 2], code[:2000] + bytes(2000) + code[4000:]):
        file.write_bytes(damaged)
        run("-c", USE, NUMBA_DISABLE_JIT="1", PATH="")  # with no compiler, whatever Numba is told
        (file,) = compiler._folder("rowwise").iterdir()
        assert file.read_bytes() != damaged


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "file"))
    assert compiler._compiled.__wrapped__("delta_rule")
    assert compiler._cached("delta_rule") is None


def test_a_misnamed_kernel_is_an_error_and_not_a_crash():
    with pytest.raises(LookupError, match="rop is not among"):
        compiler.launch("rowwise.rop", 1, 1, b"")


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512",
    reason="these have run as AVX2 or NEON already",
)
def test_the_kernels_pass_as_avx2_too(pytestconfig):
    tests = [f"tests/backends/cpu/test_{name}.py" for name in ("kernels", "matmul")]
    pytest_itself = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
    run(*pytest_itself, *tests, cwd=pytestconfig.rootpath, ATEN_CPU_CAPABILITY="avx2")
