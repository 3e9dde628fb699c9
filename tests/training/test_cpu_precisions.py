"""Whole runs in int16 and bf16 on the CPU kernels, and where those cannot be compiled."""

import os
import subprocess
import sys

import pytest

import tunesmith
from tests import tiny
from tests.tiny import STOPPABLE

pytestmark = pytest.mark.usefixtures("cpu_kernels")


def column(folder, key):
    return [row[key] for row in tiny.metrics_of(folder) if key in row]


@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 3e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_training_follows_stock_transformers_in_fp32(train, method, precision, tolerance):
    exact = train("exact", method=method, matmul="torch", path="plain")
    ours = train(method=method, precision=precision, matmul="native")
    assert ours.summary.path == "tuned"
    for key in ("loss", "grad_norm"):
        assert column(ours.path, key) == pytest.approx(column(exact.path, key), rel=tolerance)


@pytest.mark.parametrize("precision", ["int16", "bf16"])
def test_a_stopped_run_resumes_bit_for_bit(train, stopped, precision):
    options = {"precision": precision, "matmul": "native"}
    whole = train(**STOPPABLE, **options)
    tiny.assert_same_run(whole.path, tunesmith.resume(stopped(7, **options)).path)


def test_with_a_broken_numba_a_run_goes_on_in_fp32_and_says_what_to_install(
    train, stopped, tmp_path
):
    whole, folder = train(**STOPPABLE, precision="int16"), stopped(7, precision="int16")
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    bare = os.environ | {"PYTHONPATH": str(tmp_path), "TUNESMITH_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "tunesmith", "resume", folder]
    child = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    told = " ".join(child.stderr.split())
    assert all(words in told for words in ("needs an older NumPy", "pip install -U numba"))
    assert column(folder, "loss") == pytest.approx(column(whole.path, "loss"), rel=0.01)
