"""Each Triton kernel against its reference, in the interpreter or on a GPU if there is one."""

import os
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import pytest
import torch

from tunesmith.backends.kernels import TOLERANCE, error_of
from tunesmith.ops.indices import Targets
from tunesmith.ops.kernels import TRIALS, Sizes
from tunesmith.ops.loss import Shaping

triton_ops = pytest.importorskip("tunesmith.backends.cuda.triton_ops")

OPERATIONS = [name for name in TRIALS if name not in ("attention", "delta_rule")]
# No size is a power of two. The first has many rows to a tile, and the second many tiles to a row.
SMALL, LARGE = Sizes(40, 72, 6, 3, 24, 24, 301), Sizes(4104, 328, 33, 3, 136, 136, 8200)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        (SMALL, torch.float32),
        (SMALL, torch.float16),
        (SMALL, torch.bfloat16),
        (LARGE, torch.float32),
    ],
    ids=["fp32", "fp16", "bf16", "large"],
)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_results_and_gradients_match_the_reference(cuda, operation, sizes, dtype):
    kernel = getattr(triton_ops, operation)
    assert error_of(operation, kernel, torch.device(cuda), dtype, sizes) <= TOLERANCE[dtype]


def test_a_label_that_is_nearly_certain_keeps_its_small_gradient(cuda):
    logits = torch.tensor([[8.0, 0.0, 0.0, 0.0]])
    expected = 2 * (logits.softmax(-1) - torch.eye(4)[:1])  # one row, with the same label twice
    targets = Targets.of(torch.tensor([0, 0]), torch.tensor([0, 0]))
    targets = Targets(*(x.to(cuda) for x in astuple(targets)[:4]), targets.host_starts)
    products, weights = logits.to(cuda, torch.float16), torch.ones(2, device=cuda)
    _, grad = triton_ops.cross_entropy(products, Shaping(), targets, 0, weights, True)
    torch.testing.assert_close(grad.float().cpu(), expected, rtol=0.005, atol=0)


def test_every_kernel_compiles_for_turing_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_all.py")]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    kernels = {"rms_norm_forward", "rms_norm_backward", "rope", "gate_forward", "gate_backward"}
    kernels |= {"cross_entropy", "keep_mask"}
    expected = {f"{name} sm_{arch}" for name in kernels for arch in (75, 80, 90)}
    assert set(child.stdout.splitlines()) == expected
