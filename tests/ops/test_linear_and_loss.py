import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests import tiny
from tunesmith.backends import HOST
from tunesmith.ops import loss
from tunesmith.ops.linear import Gate, Lora, Projection, linear
from tunesmith.ops.loss import Shaping
from tunesmith.ops.pack import Pack
from tunesmith.ops.rowwise import GateKernel, keep_mask


@pytest.fixture(params=["torch", "onednn", "native"])
def backend(request):
    if request.param not in HOST.working_matmuls("fp32"):
        pytest.skip(f"{request.param} does not work here")
    return HOST.matmul(request.param, "fp32")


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
    (ours,) = linear(x, [Projection(weight, bias, a, b)], backend, Lora(1.5, keep))
    theirs = F.linear(x, weight, bias) + 1.5 * (x * keep if dropped else x) @ a.T @ b.T
    assert_same_with_gradients(ours, theirs, inputs)


def test_layers_that_share_a_node_may_differ_in_rank_and_in_having_a_branch(backend):
    shapes = [(1, 7, 5), (6, 5), (3, 5), (6, 3), (4, 5), 4, (2, 5), (1, 5), (2, 1)]
    x, q, a_q, b_q, k, bias, v, a_v, b_v = inputs = leaves(*shapes)
    layers = [Projection(q, None, a_q, b_q), Projection(k, bias), Projection(v, None, a_v, b_v)]
    theirs = [x @ (q + 1.5 * b_q @ a_q).T, F.linear(x, k, bias), x @ (v + 1.5 * b_v @ a_v).T]
    ours = linear(x, layers, backend, Lora(1.5))
    assert_same_with_gradients(torch.cat(ours, -1), torch.cat(theirs, -1), inputs)


@pytest.mark.parametrize("inputs_learn", [True, False])
@pytest.mark.parametrize("name", ["silu", "gelu_tanh"])
def test_a_gated_input_is_made_again_for_the_backward_pass(backend, name, inputs_learn):
    gate, up, weight, a, b = inputs = leaves((1, 7, 5), (1, 7, 5), (6, 5), (3, 5), (6, 3))
    if not inputs_learn:
        gate, up, inputs = gate.detach(), up.detach(), inputs[2:]
    layer, saved = Projection(weight, None, a, b), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        (ours,) = linear(up, [layer], backend, Lora(1.5), Gate(gate, name, GateKernel()))
    product = (F.silu(gate) if name == "silu" else F.gelu(gate, approximate="tanh")) * up
    assert_same_with_gradients(ours, product @ (weight + 1.5 * b @ a).T, inputs)
    assert sum(x.shape == (7, 5) for x in saved) == 2


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.3, None), (0.3, 2.0)])
@pytest.mark.parametrize("rows_in_chunk", [1, 7, 1000])
def test_chunked_loss_equals_cross_entropy(backend, monkeypatch, rows_in_chunk, scale, softcap):
    monkeypatch.setattr(HOST, "chunk_logits", 300 * rows_in_chunk)
    pack = Pack.of(tiny.sequences())
    hidden, weight, bias = inputs = leaves((len(pack.ids), 8), (300, 8), 300)
    head = loss.Head(weight, bias, Shaping(scale, softcap), backend)
    logits = F.linear(hidden, weight, bias)[pack.target_rows] * scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    losses = F.cross_entropy(logits, pack.labels, reduction="none")
    targets, weights = pack.targets, torch.randn_like(losses).round()
    for ours, theirs in [
        (loss.cross_entropy(hidden, head, targets), losses.sum()),
        (loss.cross_entropy(hidden, head, targets, weights), (losses * weights).sum()),
        (loss.logprobs(hidden, head, targets), -losses),
    ]:
        assert_same_with_gradients(ours, theirs, inputs)
    frozen = loss.Head(weight.detach(), bias.detach(), Shaping(scale, softcap), backend)
    assert_same_with_gradients(loss.logprobs(hidden, frozen, targets), -losses, [hidden])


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


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**20), st.floats(0.001, 0.999))
def test_dropout_is_the_hash_that_stored_runs_resume_with(key, position, rate):
    def mix(word):
        for _ in range(2):
            word = (word ^ word >> 16) * 0x45D9F3B % 2**32
        return word

    row = mix(position ^ key % 2**32)
    expected = [mix(row ^ mix(column ^ key >> 32)) >= round(rate * 2**32) for column in range(40)]
    assert keep_mask(key, torch.tensor([position]), 40, rate)[0].tolist() == expected


def test_the_cpus_matmul_in_bf16_does_not_round_the_logits(cpu_kernels):
    weight, hidden = torch.tensor([[20.0, 0.01], [20.0, 0.0]]).bfloat16(), torch.ones(1, 2)
    head = loss.Head(weight, matmul=HOST.matmul("native", "bf16"), dtype=torch.bfloat16)
    torch.testing.assert_close(head.logits(hidden.bfloat16()), hidden @ weight.float().T)
