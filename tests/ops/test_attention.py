import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tunesmith.backends.cuda.attention import Varlen
from tunesmith.ops import attention
from tunesmith.ops.attention import AttentionSpec, attend
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence


def by_definition(q, k, v, scale, window):
    """The queries are the last of the keys."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    outputs = []
    for end, query in enumerate(q, len(k) - len(q) + 1):
        seen = slice(max(0, end - (window or end)), end)
        weights = (torch.einsum("hd,khd->hk", query, k[seen]) * scale).softmax(-1)
        outputs.append(torch.einsum("hk,khd->hd", weights, v[seen]))
    return torch.stack(outputs) if outputs else q


def expected(q, k, v, pack, spec):
    paths = zip(pack.segments, pack.lineage.split(pack.lengths), strict=True)
    return torch.cat(
        [
            by_definition(q[path[s.inherited :]], k[path], v[path], spec.scale, spec.window)
            for s, path in paths
        ]
    )


def inputs(pack):
    torch.manual_seed(0)
    return [torch.randn(len(pack.ids), heads, 8, requires_grad=True) for heads in (4, 2, 2)]


def check(qkv, pack, spec):
    ours, theirs = attend(*qkv, pack, spec), expected(*qkv, pack, spec)
    torch.testing.assert_close(ours, theirs)
    grad = torch.randn_like(ours)
    gradients = (torch.autograd.grad(x, qkv, grad) for x in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("window", [None, 1, 6, 25, 100])
def test_attention_and_its_gradients_follow_the_definition(window, is_long, monkeypatch):
    if is_long:
        monkeypatch.setattr(attention, "LONGEST_TILED", 4)
    pack = Pack.of(tiny.sequences())
    check(inputs(pack), pack, AttentionSpec(0.4, window))


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(0, 140), st.integers(0, 140)), min_size=1, max_size=3),
    st.sampled_from([1, 2, 4]),
)
def test_tiles_cover_any_tree_of_sequences(parts, key_heads):
    rows = [[0] * (2 + shared) + [n] * own for n, (shared, own) in enumerate(parts, 1)]
    pack = Pack.of([TokenSequence(np.array(r, np.int32), np.ones(len(r), bool)) for r in rows])
    torch.manual_seed(0)
    shapes = [(4, 8), (key_heads, 8), (key_heads, 6)]
    qkv = [torch.randn(len(pack.ids), *shape, requires_grad=True) for shape in shapes]
    check(qkv, pack, AttentionSpec(0.4))


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_flash", [True, False])
def test_one_call_on_cuda_follows_the_definition(cuda, is_flash, dtype, window):
    kernel, device = Varlen(is_flash), torch.device(cuda)
    if not kernel.suits(device, dtype, 8, 8):
        pytest.skip("this GPU has no such kernel")
    pack, spec = Pack.of(tiny.sequences()), AttentionSpec(0.4, window)
    qkv, tolerance = inputs(pack), max(1e-4, 8 * torch.finfo(dtype).eps)
    ours = kernel(*(x.to(device, dtype) for x in qkv), pack.to(device), spec).float().cpu()
    theirs, grad = expected(*qkv, pack, spec), torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    gradients = (torch.autograd.grad(x, qkv, grad) for x in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=3 * tolerance, rtol=tolerance)


def test_every_gpu_since_the_t4_has_a_kernel_for_its_half_precision(cuda):
    device = torch.device(cuda)
    assert Varlen(is_flash=False).suits(device, torch.float16, 128, 128)
    assert Varlen(is_flash=False).suits(device, torch.float16, 512, 512)
    assert not Varlen(is_flash=True).suits(device, torch.float16, 512, 512)
