"""The simulated device refuses and counts what a real one would."""

import pytest
import torch
from torch.nn import functional as F

from tests.simulated.attention import CAUSAL_FROM_BOTTOM_RIGHT
from tests.simulated.counts import counted
from tests.simulated.memory import RaceError, allocator

aten = torch.ops.aten
QUERIES, KEYS = [0, 5, 5, 12], [0, 5, 8, 19]  # the last sequence inherits four keys


def test_mixed_devices_are_refused_but_for_scalars_and_indices(accelerator):
    there, here = torch.ones(3, device=accelerator), torch.ones(3)
    for mixed in (
        lambda: there + here,
        lambda: torch.cat([here, there]),
        lambda: here[there.long()],
        lambda: there.index_select(0, here.long()),
    ):
        with pytest.raises(RuntimeError, match=r"device|CPU|MPS"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    assert (there[here.long()] * here.sum()).tolist() == [3, 3, 3]


def test_results_and_gradients_stay_on_their_device(accelerator):
    weight = torch.ones(4, 4, requires_grad=True)
    moved = weight.to(accelerator)
    moved.retain_grad()
    result = F.pad(moved[1:], (1, 1)).softmax(-1)
    result[:, 0].sum().backward()
    assert result.device.type == moved.grad.device.type == accelerator
    assert weight.grad.is_cpu
    assert result.new_zeros(2, device="cpu").is_cpu


def test_launches_bytes_and_waits_are_counted(card):
    x = torch.ones(8, 16, device=card.kind)
    with counted() as counts:
        (x.T.exp() @ x).view(-1)[0].item()
        x[x > 0]
        torch.tensor([1.0], device=card.kind)
    launches = sorted(site.operation for site in counts.launches)
    assert launches == ["copy to device", "exp", "gt", "index", "mm"]
    assert counts.matmul_bytes.total() == 4 * (128 + 128 + 256)
    assert counts.elementwise_bytes.total() == 4 * 256 + 5 * 128 + 9 * 128
    assert counts.host_waits.total() == 3


def test_memory_is_counted_and_runs_out(card, monkeypatch):
    monkeypatch.setattr(allocator, "capacity", allocator.allocated + 1000)
    held = torch.empty(200, device=card.kind)
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
    del held
    torch.empty(250, device=card.kind)


def test_races_between_streams_are_refused(card, cuda):
    x, side = torch.ones(4, device=cuda), torch.cuda.Stream()
    with torch.cuda.stream(side):
        with pytest.raises(RaceError):
            x.to("cpu", non_blocking=True)
        side.wait_stream(torch.cuda.default_stream())
        copied = x.to("cpu", non_blocking=True)
    for too_soon in (copied.sum, x.zero_):
        with pytest.raises(RaceError):
            too_soon()
    side.synchronize()
    assert copied.sum() == 4

    with torch.cuda.stream(side):
        y = torch.ones(4, device=cuda)
    torch.cuda.current_stream().wait_stream(side)
    x.add_(y)
    del y
    with pytest.raises(RaceError, match="record_stream"):
        x.zero_()


def attention_inputs(device, kv_heads, keys=KEYS):
    torch.manual_seed(0)
    shapes = [(QUERIES[-1], 4, 8), (keys[-1], kv_heads, 8), (keys[-1], kv_heads, 8)]
    inputs = [torch.randn(shape).to(device, torch.float16).requires_grad_() for shape in shapes]
    return inputs, [torch.tensor(x, dtype=torch.int32, device=device) for x in (QUERIES, keys)]


def assert_as_sdpa(output, inputs, window):
    """The output and its gradients, against torch's SDPA on the CPU under one mask."""
    mask = torch.zeros(QUERIES[-1], KEYS[-1], dtype=torch.bool)
    for sequence in range(3):
        for query in range(QUERIES[sequence], QUERIES[sequence + 1]):
            last = KEYS[sequence + 1] - (QUERIES[sequence + 1] - query)
            mask[query, max(KEYS[sequence], last - window + 1) : last + 1] = True
    wide = [x.detach().cpu().float().requires_grad_() for x in inputs]
    by_head = (x.transpose(0, 1) for x in wide)
    expected = F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(0, 1)
    ours, theirs = (
        [out, *torch.autograd.grad(out.float().sin().sum(), leaves)]
        for out, leaves in ((output, inputs), (expected, wide))
    )
    torch.testing.assert_close([x.cpu().float() for x in ours], theirs, atol=0.01, rtol=0.01)


def test_flash_attention_takes_grouped_heads_and_a_window_from_ampere_on(cuda):
    inputs, offsets = attention_inputs(cuda, kv_heads=2)

    def flash():
        window = {"window_size_left": 2, "window_size_right": 0}
        return aten._flash_attention_forward(*inputs, *offsets, 7, 11, 0, True, False, **window)[0]

    if torch.cuda.get_device_capability() >= (8, 0):
        assert_as_sdpa(flash(), inputs, window=3)
    else:
        with pytest.raises(RuntimeError, match="Ampere"):
            flash()


def test_efficient_attention_needs_equal_heads_and_loses_its_window_in_autograd(card, cuda):
    def efficient(kv_heads, window):
        inputs, offsets = attention_inputs(cuda, kv_heads)
        options = (*offsets, 7, 11, 0, CAUSAL_FROM_BOTTOM_RIGHT, True)
        batched = (x[None] for x in inputs)
        output = aten._efficient_attention_forward(*batched, None, *options, window_size=window)
        assert_as_sdpa(output[0][0], inputs, window or 99)

    efficient(kv_heads=4, window=None)
    with pytest.raises(RuntimeError, match="head counts"):
        efficient(kv_heads=2, window=None)
    with pytest.raises(AssertionError, match=r"item \[1\]"):  # the first gradient
        efficient(kv_heads=4, window=3)


def test_a_grouped_matmul_waits_except_in_bf16_on_hopper(card, cuda):
    offsets = torch.tensor([8, 16], dtype=torch.int32, device=cuda)
    for dtype in (torch.bfloat16, torch.float32):
        x, weights = (torch.ones(s, dtype=dtype, device=cuda) for s in ((16, 8), (2, 8, 8)))
        with counted() as counts:
            torch._grouped_mm(x, weights, offsets)
        has_kernel = dtype == torch.bfloat16 and card.capability == (9, 0)
        assert counts.host_waits.total() == (not has_kernel)


def test_a_triton_kernel_is_one_launch(card, cuda):
    triton = pytest.importorskip("triton")
    global tl  # the interpreter looks for the language among the kernel's globals
    tl = triton.language

    @triton.jit
    def double(source, destination):
        tl.store(destination + tl.program_id(0), 2 * tl.load(source + tl.program_id(0)))

    x, y = torch.ones(4, device=cuda), torch.empty(4, device=cuda)
    with counted() as counts:
        double[(4,)](x, y)
    assert (counts.launches.total(), counts.elementwise_bytes.total()) == (1, 32)
    assert y.tolist() == [2] * 4
    with pytest.raises(ValueError, match="cpu tensor"):
        double[(4,)](x.cpu(), y)
