import pytest
import torch
from torch.nn import functional as F

from tests import tiny
from tunesmith.hardware import matmul
from tunesmith.ops import loss
from tunesmith.ops.dropout import keep_mask
from tunesmith.ops.linear import Lora, linear
from tunesmith.ops.pack import Pack


@pytest.fixture(params=matmul.BACKENDS)
def backend(request):
    if request.param not in matmul.rates(torch.device("cpu"), torch.float32):
        pytest.skip(f"{request.param} does not work here")
    return matmul.BACKENDS[request.param]


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    grad = torch.randn_like(ours)
    gradients = (torch.autograd.grad(x, inputs, grad, retain_graph=True) for x in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("dropped", [False, True])
def test_the_fused_layer_equals_its_formula(backend, dropped, tokens):
    x, weight, bias, a, b = inputs = leaves((1, tokens, 5), (6, 5), 6, (3, 5), (6, 3))
    keep = torch.rand(tokens, 5) > 0.5 if dropped else None
    ours = linear(x, weight, bias, backend, Lora(a, b, 1.5, keep))
    theirs = F.linear(x, weight, bias) + 1.5 * (x * keep if dropped else x) @ a.T @ b.T
    assert_same_with_gradients(ours, theirs, inputs)


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.3, None), (0.3, 2.0)])
@pytest.mark.parametrize("rows_in_chunk", [1, 7, 1000])
def test_chunked_loss_equals_cross_entropy(backend, monkeypatch, rows_in_chunk, scale, softcap):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 300 * rows_in_chunk)
    pack = Pack.of(tiny.sequences())
    hidden, weight, bias = inputs = leaves((len(pack.ids), 8), (300, 8), 300)
    head = loss.Head(weight, bias, scale, softcap, backend)
    logits = F.linear(hidden, weight, bias)[pack.target_rows] * scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    losses = F.cross_entropy(logits, pack.labels, reduction="none")
    targets, weights = loss.Targets(pack.target_rows, pack.labels), torch.randn_like(losses).round()
    for ours, theirs in [
        (loss.cross_entropy(hidden, head, targets), losses.sum()),
        (loss.cross_entropy(hidden, head, targets, weights), (losses * weights).sum()),
        (loss.logprobs(hidden, head, targets), -losses),
    ]:
        assert_same_with_gradients(ours, theirs, inputs)


def test_dropout_depends_on_the_key_and_the_position_alone():
    key, positions = 0xFEDCBA9876543210, torch.arange(400)
    mask = keep_mask(key, positions, 500, 0.3)
    assert mask.float().mean() == pytest.approx(0.7, abs=0.005)
    assert torch.equal(keep_mask(key, torch.tensor([9, 3, 9]), 500, 0.3), mask[[9, 3, 9]])
    for other in (
        keep_mask(0x1234567890ABCDEF, positions, 500, 0.3),
        mask.roll(1, 0),
        mask.roll(1, 1),
    ):
        assert (mask & other).float().mean() == pytest.approx(0.49, abs=0.01)
