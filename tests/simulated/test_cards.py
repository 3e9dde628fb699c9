"""Runs every test that needs a device, in one child process for each simulated card."""

import subprocess
import sys

import pytest

from tests.simulated.cards import CARDS


@pytest.mark.parametrize("name", CARDS)
def test_the_device_tests_pass_on(name, tmp_path, pytestconfig):
    options = ["--simulate", name, "--basetemp", tmp_path, "-p", "no:cacheprovider", "--tb=short"]
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout + child.stderr
