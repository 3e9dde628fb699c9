import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tests import tiny
from tests.simulated.counts import counted
from tunesmith.backends import BACKENDS
from tunesmith.backends.cuda.attention import Varlen
from tunesmith.ops import attention
from tunesmith.ops.attention import AttentionSpec, attend
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence


def by_definition(q, k, v, spec):
    """The queries are the last of the keys."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    outputs = []
    for end, query in enumerate(q, len(k) - len(q) + 1):
        seen = slice(max(0, end - (spec.window or end)), end)
        scores = torch.einsum("hd,khd->hk", query, k[seen]) * spec.scale
        weights = (spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores).exp()
        total = weights.sum(-1) + (0 if spec.sinks is None else spec.sinks.exp())
        outputs.append(torch.einsum("hk,khd->hd", weights / total[:, None], v[seen]))
    return torch.stack(outputs) if outputs else v.new_empty(0, *v.shape[1:])


def expected(q, k, v, pack, spec):
    paths = zip(pack.segments, pack.lineage.split(pack.lengths), strict=True)
    return torch.cat([by_definition(q[p[s.inherited :]], k[p], v[p], spec) for s, p in paths])


def pack_of(rows):
    return Pack.of([TokenSequence(np.array(r, np.int32), np.ones(len(r), bool)) for r in rows])


def prefill():
    """Ten tokens and twelve cached keys. The third prompt goes on from the first."""
    inherited = [np.arange(10, 19), np.r_[10:12, 19:22], np.r_[10:19, 0:2], np.arange(0)]
    lengths = [len(known) + own for known, own in zip(inherited, (4, 1, 3, 2), strict=True)]
    prompts = [TokenSequence(np.zeros(n, np.int32), np.zeros(n, bool)) for n in lengths]
    return Pack.following(prompts, inherited)


def check(kernel, pack, window=None, softcap=None, has_sinks=False, *, key_heads=2, dims=(8, 8),
          device="cpu", dtype=torch.float32):  # fmt: skip
    """Compare a kernel's output and all its gradients with the definition."""
    torch.manual_seed(0)
    keys = int(pack.lineage.max()) + 1
    shapes = [(len(pack.ids), 4, dims[0]), *((keys, key_heads, dim) for dim in dims)]
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes + [(4,)] * has_sinks]
    moved = [x.to(device, dtype) for x in leaves]
    on_device = pack.to(torch.device(device))
    ours = kernel(*moved[:3], on_device, AttentionSpec(0.4, window, softcap, *moved[3:]))
    theirs = expected(*leaves[:3], pack, AttentionSpec(0.4, window, softcap, *leaves[3:]))
    ours, tolerance = ours.float().cpu(), max(2e-5, 8 * torch.finfo(dtype).eps)
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    grad = torch.randn_like(ours)
    gradients = (torch.autograd.grad(x, leaves, grad) for x in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=3 * tolerance, rtol=tolerance)


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("window", [None, 1, 6, 25, 100])
@pytest.mark.parametrize("extras", [(), (1.5,), (None, True), (1.5, True)])
def test_attention_and_its_gradients_follow_the_definition(window, is_long, extras, monkeypatch):
    if is_long:
        monkeypatch.setattr(attention, "MOST_KEYS", 4)
    check(attend, Pack.of(tiny.sequences()), window, *extras)
    check(attend, prefill(), window, *extras)


def test_long_sequences_that_share_little_follow_the_definition(monkeypatch):
    monkeypatch.setattr(attention, "MOST_KEYS", 4)
    monkeypatch.delattr(attention, "_InBlocks")  # torch's own kernel takes them
    check(attend, pack_of([[0, *[1] * 9], [0, 1], [0, *[2] * 12], [3] * 5]))


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=4),
    st.sampled_from([1, 2, 4]),
    st.none() | st.integers(1, 40),
    st.booleans(),
)
def test_blocks_cover_any_tree_of_sequences(parts, key_heads, window, is_host):
    pack = pack_of([[0] * (2 + shared) + [n] * own for n, (shared, own) in enumerate(parts, 1)])
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"HOST_BLOCK": 7, "DEVICE_BLOCK": 4, "MOST_KEYS": 12}.items():
            patch.setattr(attention, name, size)
        patch.setattr(BACKENDS["cpu"], "is_host", is_host)
        check(attend, pack, window, key_heads=key_heads, dims=(8, 6))


def test_blocks_keep_no_scores_and_skip_what_is_hidden():
    def work(lengths, window=None):
        pack, saved = pack_of([[n] * length for n, length in enumerate(lengths)]), []
        q, k, v = torch.randn(3, sum(lengths), 2, 8, requires_grad=True).clone()
        spec = AttentionSpec(0.4, window, 30.0, torch.zeros(2))
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), id)
        with hooks, FlopCounterMode(display=False) as counter:
            attend(q, k, v, pack, spec)
        assert sum(saved) < 5 * q.numel()
        return counter.get_total_flops() / (2 * 2 * q.numel() * len(q))

    assert 0.5 < work([2048]) < 0.55
    assert work([256] * 8) < 0.1
    assert work([2048], window=128) < 0.1


def test_blocks_on_a_device_have_few_shapes_and_never_wait(card, accelerator):
    def graphs(lengths):
        pack = pack_of([[n] * length for n, length in enumerate(lengths)]).to(device)
        qkv = [torch.randn(2048, n, 8, device=device, requires_grad=True) for n in (2, 1, 1)]
        with counted() as counts:
            output = attend(*qkv, pack, AttentionSpec(0.4, None, 30.0))
            torch.autograd.grad(output, qkv, torch.ones_like(output))
        assert all(site.operation == "copy to device" for site in counts.host_waits)
        return counts.graphs

    device = torch.device(accelerator)
    known = graphs([2048]) | graphs([100, 200, 500, 1248]) | graphs([900, 1148])
    assert graphs([77, 1001, 3, 967]) | graphs([1500, 548]) <= known


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_flash", [True, False])
def test_one_call_on_cuda_follows_the_definition(cuda, is_flash, dtype, window, has_sinks):
    kernel = Varlen(is_flash)
    if not kernel.suits(torch.device(cuda), dtype, 8, 8):
        pytest.skip("this GPU has no such kernel")
    for pack in (Pack.of(tiny.sequences()), prefill()):
        check(kernel, pack, window, None, has_sinks, device=cuda, dtype=dtype)


def test_a_long_packs_backward_pass_takes_one_kv_head_at_a_time(cuda, monkeypatch):
    if not Varlen(True).suits(torch.device(cuda), torch.float16, 8, 8):
        pytest.skip("this GPU has no such kernel")
    monkeypatch.setattr("tunesmith.backends.cuda.attention.LONG_PACK", 0)
    check(Varlen(True), Pack.of(tiny.sequences()), 6, None, True, device=cuda, dtype=torch.float16)


@pytest.mark.parametrize("window", [None, 6])
def test_flash_attention_is_right_with_rocms_windows(card, cuda, window, monkeypatch):
    if not card.is_ampere_or_newer:
        pytest.skip("this GPU has no such kernel")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    check(Varlen(True), Pack.of(tiny.sequences()), window, device=cuda, dtype=torch.float16)


def test_every_gpu_since_the_t4_has_a_kernel_for_its_half_precision(cuda):
    device = torch.device(cuda)
    assert Varlen(is_flash=False).suits(device, torch.float16, 128, 128)
    assert Varlen(is_flash=False).suits(device, torch.float16, 512, 512)
    assert not Varlen(is_flash=True).suits(device, torch.float16, 512, 512)
