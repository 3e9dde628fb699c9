"""Each Triton kernel against its reference, in the interpreter or on a GPU if there is one."""

import os
import subprocess
import sys
from dataclasses import astuple, replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from tunesmith.backends.kernels import TOLERANCE, error_of
from tunesmith.ops.attention import AttentionSpec, Places
from tunesmith.ops.indices import Targets
from tunesmith.ops.kernels import TRIALS, Sizes
from tunesmith.ops.loss import Shaping

triton_ops = pytest.importorskip("tunesmith.backends.cuda.triton_ops")

OPERATIONS = [name for name in TRIALS if name not in ("attention", "delta_rule", "convolution")]
# No size is a power of two. The first has many rows to a tile, and the second many tiles to a row.
SMALL = Sizes(40, 72, 6, 3, 24, 24, 301, experts=(4, 24))
LARGE = Sizes(4104, 328, 33, 3, 136, 136, 8200, experts=(4, 136))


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
    if operation == "experts":  # the interpreter would take a minute
        sizes = replace(sizes, width=min(sizes.width, 136))
    assert error_of(operation, kernel, torch.device(cuda), dtype, sizes) <= TOLERANCE[dtype]


def test_a_label_that_is_nearly_certain_keeps_its_small_gradient(cuda):
    logits = torch.tensor([[8.0, 0.0, 0.0, 0.0]])
    expected = 2 * (logits.softmax(-1) - torch.eye(4)[:1])  # one row, with the same label twice
    targets = Targets.of(torch.tensor([0, 0]), torch.tensor([0, 0]))
    targets = Targets(*(x.to(cuda) for x in astuple(targets)[:4]), targets.host_starts)
    products, weights = logits.to(cuda, torch.float16), torch.ones(2, device=cuda)
    _, grad = triton_ops.cross_entropy(products, Shaping(), targets, 0, weights, True)
    torch.testing.assert_close(grad.float().cpu(), expected, rtol=0.005, atol=0)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_dim", "value_dim", "dtype", "window", "programs"),
    [
        (6, 2, 24, 12, torch.float32, None, 1),
        (2, 2, 8, 40, torch.float16, 70, 8),
        (19, 1, 16, 16, torch.bfloat16, None, 30),
        (2, 1, 16, 16, torch.float32, 1, 2048),
    ],
    ids=["one split", "window", "wide group", "own key alone"],
)
def test_paged_attention_is_sdpa_on_each_rows_own_slots(
    cuda, monkeypatch, heads, kv_heads, key_dim, value_dim, dtype, window, programs
):
    """Rows 2 and 3 are one sequence, row 1 is its start, and every other slot holds NaN."""
    monkeypatch.setattr(triton_ops, "_BUSY_PROGRAMS", programs)
    torch.manual_seed(0)
    order, lanes = torch.randperm(300), torch.tensor([3, 0, 2, 1])
    slots = [order[:1], order[1:68], order[1:201], order[1:201]]
    table = order[-1].repeat(4, 210).int()
    for lane, own in zip(lanes, slots, strict=True):
        table[lane, : len(own)] = own
    new, positions = [own[-1] for own in slots], torch.tensor([len(own) - 1 for own in slots])
    query = torch.randn(4, heads, key_dim).to(dtype)
    whole = [torch.randn(300, kv_heads, dim).to(dtype) for dim in (key_dim, value_dim)]
    caches = [x.index_fill(0, order[[0, *range(200, 300)]], torch.nan).to(cuda) for x in whole]

    inputs = [x.to(cuda) for x in (query, *(x[torch.stack(new)] for x in whole))]
    places = Places(table.to(cuda), lanes.to(cuda), positions.to(cuda), 210)
    found = triton_ops.paged_attention(*inputs, *caches, places, AttentionSpec(0.3, window))

    for row, own in enumerate(slots):
        k, v = (x[own[-(window or 999) :]].float().transpose(0, 1) for x in whole)
        expected = F.scaled_dot_product_attention(
            query[row, :, None].float(), k, v, scale=0.3, enable_gqa=True
        )
        close = {"atol": TOLERANCE[dtype], "rtol": TOLERANCE[dtype]}
        torch.testing.assert_close(found[row].cpu().float(), expected[:, 0], **close)
    for cache, x in zip(caches, whole, strict=True):
        expected = x.index_fill(0, order[201:], torch.nan)
        torch.testing.assert_close(cache.cpu(), expected, atol=0, rtol=0, equal_nan=True)


def test_paged_attention_reaches_slots_past_32_bits_of_offset(cuda):
    """Only the pages that are used take any of the host's memory."""
    if torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("needs 5 GiB of the GPU's memory")
    cache = torch.empty(2**24 + 2, 1, 128, dtype=torch.float16, device=cuda)
    cache[-2] = 1
    table = torch.tensor([[2**24, 2**24 + 1]], dtype=torch.int32, device=cuda)
    zero, new = table.new_zeros(1, dtype=torch.long), cache.new_full((1, 1, 128), 3)
    places, spec = Places(table, zero, zero + 1, 2), AttentionSpec(1.0)
    found = triton_ops.paged_attention(0 * new, new, new, cache, cache, places, spec)
    assert found.flatten().tolist() == [2] * 128
    assert cache[-1].flatten().tolist() == [3] * 128


def test_every_kernel_compiles_for_turing_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_all.py")]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    kernels = {"rms_norm_forward", "rms_norm_backward", "rope", "gate_forward", "gate_backward"}
    kernels |= {"cross_entropy", "keep_mask", "attend_split", "join_splits"}
    kernels |= {"grouped_product", "grouped_gradient", "dequantize"}
    expected = {f"{name} sm_{arch}" for name in kernels for arch in (75, 80, 90)}
    assert set(child.stdout.splitlines()) == expected
