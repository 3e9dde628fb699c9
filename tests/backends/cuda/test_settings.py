"""torch's settings: those that a user has made, and those that tunesmith makes."""

import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tunesmith.backends import BACKENDS
from tunesmith.backends.cuda.offloading import CopyStream

TF32 = """
import contextlib, torch
from tunesmith.backends.devices import without_tf32

def switches():
    found = [torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision]
    with contextlib.suppress(RuntimeError):
        found.append(torch.get_float32_matmul_precision())
    return found

for allow in [
    lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    lambda: torch.set_float32_matmul_precision("medium"),
]:
    allow()
    before = switches()
    with without_tf32():
        assert switches() == ["ieee", "ieee", "highest"], switches()
    assert switches() == before != ["ieee", "ieee", "highest"], (switches(), before)
"""


def test_tf32_is_switched_off_and_back_whichever_way_it_was_allowed():
    child = subprocess.run([sys.executable, "-c", TF32], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize(
    ("release", "variable", "expands"),
    [
        ("6.8.0-generic", None, True),
        ("6.6.87.2-microsoft-standard-WSL2", None, False),
        ("6.8.0-generic", "PYTORCH_ALLOC_CONF", False),
    ],
)
def test_segments_expand_where_that_works_unless_the_user_has_set_the_allocator(
    monkeypatch, release, variable, expands
):
    given = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", given.append, raising=False)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr("os.environ", {variable: "max_split_size_mb:64"} if variable else {})
    BACKENDS["cuda"].configure()
    assert given == ["expandable_segments:True"] * expands


def test_a_prefetching_thread_takes_its_workers_gpu(card, cuda, monkeypatch):
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "gpu", device))
    stream = CopyStream(torch.device("cuda", 3))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(stream.load, lambda: current.gpu).result().index == 3
