"""Runs every test that needs a device, in one child process for each simulated card."""

import subprocess
import sys

import pytest

# A T4 differs from an H100 in its attention and in fp16, which these have no more to say about.
NOT_ON_A_T4 = [
    "tests/backends/cuda/test_triton.py",
    "tests/training/test_memory_options.py",
    "tests/models/forward/test_probe.py",
]
# The T4 takes the slow tests of CUDA too, and Triton's kernels in whole runs.
ON_A_T4 = ["-m", "not hosts", "--interpret", *(f"--ignore={path}" for path in NOT_ON_A_T4)]


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        pytest.param("h100", [], id="h100"),
        pytest.param("m1", [], id="m1"),
        pytest.param("t4", ON_A_T4, id="t4", marks=pytest.mark.slow),
        pytest.param("m1", ["-m", "slow"], id="m1-slow", marks=pytest.mark.slow),
    ],
)
def test_the_device_tests_pass_on(name, chosen, tmp_path, pytestconfig):
    options = ["--simulate", name, "--basetemp", tmp_path, "-p", "no:cacheprovider", "--tb=short"]
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options, *chosen],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout + child.stderr
