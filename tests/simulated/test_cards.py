"""Runs every test that needs a device, in one child process for each simulated card."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulated.cards import CARDS
from tests.simulated.plugin import FIXTURES

TESTS = Path(__file__).parents[1]
ASKS_FOR_A_DEVICE = re.compile(rf"(def \w+|usefixtures)\([^)]*\b({'|'.join(FIXTURES)})\b")


@pytest.mark.parametrize("name", CARDS)
def test_the_device_tests_pass_on(name, tmp_path):
    files = sorted(TESTS.rglob("test_*.py"))  # collecting them all would take longer than the run
    files = [path for path in files if ASKS_FOR_A_DEVICE.search(path.read_text("utf-8"))]
    options = ["--simulate", name, "--basetemp", tmp_path, "-p", "no:cacheprovider", "--tb=short"]
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options, *files],
        cwd=TESTS.parent,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout + child.stderr
