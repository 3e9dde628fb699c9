"""Each C kernel against its reference in torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.test_pack import sequence
from tunesmith.hardware.memory import CPU
from tunesmith.ops.attention import AttentionSpec, attend
from tunesmith.ops.cross_entropy import Shaping
from tunesmith.ops.indices import Targets
from tunesmith.ops.kernels import cpu_ops
from tunesmith.ops.kernels.choice import TOLERANCE, error_of
from tunesmith.ops.kernels.trials import Sizes
from tunesmith.ops.pack import Pack

pytestmark = pytest.mark.usefixtures("cpu_kernels")

# In the first, nothing is a whole number of vectors. The second has the widest head.
ODD, WIDE = Sizes(41, 77, 6, 3, 10, 10, 301), Sizes(576, 1536, 4, 1, 256, 256, 8200)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("sizes", [ODD, WIDE], ids=["odd", "wide"])
@pytest.mark.parametrize("operation", ["attention", "rms_norm", "rope", "gate", "cross_entropy"])
def test_results_and_gradients_match_the_reference(operation, sizes, dtype):
    assert error_of(operation, getattr(cpu_ops, operation), CPU, dtype, sizes) <= TOLERANCE[dtype]


@given(
    branches=st.lists(st.tuples(st.integers(0, 230), st.integers(1, 230)), min_size=1, max_size=4),
    heads=st.sampled_from([(1, 1), (3, 1), (6, 3), (80, 1)]),
    window=st.none() | st.integers(1, 200),
    threads=st.integers(1, 4),
)
def test_attention_matches_over_many_blocks_on_any_threads(
    on_threads, branches, heads, window, threads
):
    rows = [[*range(shared), *[300 + n] * own] for n, (shared, own) in enumerate(branches)]
    pack, spec = Pack.of([sequence(ids) for ids in sorted(rows)]), AttentionSpec(0.7, window)
    torch.manual_seed(0)
    qkv = [torch.randn(len(pack.ids), n, 12, requires_grad=True) for n in (*heads, heads[1])]
    grad = torch.randn_like(qkv[0])

    def results(kernel):
        output = kernel(*qkv, pack, spec)
        return [output, *torch.autograd.grad(output, qkv, grad)]

    with on_threads(threads):
        ours = results(cpu_ops.attention)
    for found, expected in zip(ours, results(attend), strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm() + 1e-3


def test_a_label_that_is_nearly_certain_keeps_its_small_gradient():
    logits = torch.tensor([[8.0, 0.0, 0.0, 0.0]])
    expected = 2 * (logits.softmax(-1) - torch.eye(4)[:1])  # one row, with the same label twice
    targets = Targets.of(torch.tensor([0, 0]), torch.tensor([0, 0]))
    _, grad = cpu_ops.cross_entropy(logits.bfloat16(), Shaping(), targets, 0, torch.ones(2), True)
    torch.testing.assert_close(grad.float(), expected, rtol=0.005, atol=0)


def test_a_label_outside_the_vocabulary_raises_as_in_torch():
    targets = Targets.of(torch.tensor([0]), torch.tensor([4]))
    with pytest.raises(IndexError):
        cpu_ops.cross_entropy(torch.zeros(1, 4), Shaping(), targets, 0, torch.ones(1), True)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_loss(bad):
    x = torch.ones(3, 1, 20)
    x[1, 0, 7] = bad
    pack, targets = Pack.of([sequence([1, 2, 3])]), Targets.of(torch.arange(3), torch.arange(3))
    assert (
        not cpu_ops.attention(torch.ones_like(x), x, torch.ones_like(x), pack, AttentionSpec(1))[1:]
        .isfinite()
        .any()
    )
    assert not cpu_ops.gate.forward(x[:, 0], torch.ones(3, 20), "silu")[1, 7].isfinite()
    assert not cpu_ops.cross_entropy(x[:, 0], Shaping(), targets, 0, torch.ones(3), False)[
        0
    ].isfinite()


def test_large_gates_saturate():
    gate = torch.tensor([[-1e4, -90.0, 90.0, 1e4]])
    for activation in ("silu", "gelu_tanh"):
        product, grad_gate, _ = cpu_ops.gate.backward(
            torch.ones(1, 4), gate, torch.ones(1, 4), activation
        )
        torch.testing.assert_close(product, gate.relu())
        torch.testing.assert_close(grad_gate, (gate > 0).float())
