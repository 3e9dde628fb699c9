"""Runs every test that needs a device, in one child process for each simulated card."""

import subprocess
import sys

import pytest

from tests.simulated.cards import CARDS

# A T4 differs from an H100 in its attention and in fp16, which these have no more to say about.
SKIPPED = {
    "t4": [
        "tests/backends/cuda/test_triton.py",
        "tests/training/test_memory_options.py",
        "tests/models/forward/test_probe.py",
    ]
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "t4")) for name in CARDS]
)
def test_the_device_tests_pass_on(name, tmp_path, pytestconfig):
    options = ["--simulate", name, "--basetemp", tmp_path, "-p", "no:cacheprovider", "--tb=short"]
    options += [f"--ignore={path}" for path in SKIPPED.get(name, ())]
    if name == "t4":  # the slow card takes the slow tests too, and Triton's kernels in whole runs
        options += ["-m", "not hosts", "--interpret"]
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout + child.stderr
