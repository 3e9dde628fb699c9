"""Each CPU kernel against its reference in torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.test_pack import sequence
from tunesmith.backends.cpu import kernels
from tunesmith.backends.kernels import TOLERANCE, error_of
from tunesmith.backends.memory import CPU
from tunesmith.ops.attention import AttentionSpec, Places, attend, attend_paged
from tunesmith.ops.indices import Targets
from tunesmith.ops.kernels import TRIALS, Sizes
from tunesmith.ops.loss import Shaping
from tunesmith.ops.pack import Pack
from tunesmith.ops.recurrence import Pieces, delta_rule

pytestmark = pytest.mark.usefixtures("cpu_kernels")

# In the first, nothing is a whole number of vectors. The second has the widest head.
ODD = Sizes(41, 77, 6, 3, 10, 10, 301, (2, 6, 21, 35))
WIDE = Sizes(576, 1536, 4, 1, 256, 256, 8200, (1, 1, 256, 256))


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("sizes", [ODD, WIDE], ids=["odd", "wide"])
@pytest.mark.parametrize("operation", [name for name in TRIALS if hasattr(kernels, name)])
def test_results_and_gradients_match_the_reference(operation, sizes, dtype):
    assert error_of(operation, getattr(kernels, operation), CPU, dtype, sizes) <= TOLERANCE[dtype]


@given(
    branches=st.lists(st.tuples(st.integers(0, 230), st.integers(1, 230)), min_size=1, max_size=4),
    heads=st.sampled_from([(1, 1), (3, 1), (6, 3), (80, 1)]),
    window=st.none() | st.integers(1, 200),
    threads=st.integers(1, 4),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    dim=st.sampled_from([7, 12, 80]),
)
def test_attention_matches_over_many_blocks_on_any_threads(
    on_threads, branches, heads, window, threads, dtype, dim
):
    rows = [[*range(shared), *[300 + n] * own] for n, (shared, own) in enumerate(branches)]
    pack, spec = Pack.of([sequence(ids) for ids in sorted(rows)]), AttentionSpec(0.7, window)
    torch.manual_seed(0)
    shapes = [(len(pack.ids), n, dim) for n in (heads[0], *heads, heads[1])]
    grad, *values = (torch.randn(shape).mul(dim**-0.25).to(dtype) for shape in shapes)

    def results(kernel, dtype):
        qkv = [x.to(dtype, copy=True).requires_grad_() for x in values]
        output = kernel(*qkv, pack, spec)
        return [output, *torch.autograd.grad(output, qkv, grad.to(dtype))]

    with on_threads(threads):
        ours = results(kernels.attention, dtype)
    for found, expected in zip(ours, results(attend, torch.float32), strict=True):
        assert (found - expected).norm() <= TOLERANCE[dtype] * (expected.norm() + 0.1 * grad.norm())


@given(
    tokens=st.sampled_from([1, 2, 65, 700]),
    rate=st.sampled_from([0.001, 1, 200]),
    goes_on=st.booleans(),
)
def test_the_delta_rule_matches_at_any_length_and_rate_of_decay(tokens, rate, goes_on):
    torch.manual_seed(0)
    qkv, (decay, beta) = torch.randn(3, tokens, 2, 8), torch.rand(2, tokens, 2)
    leaves = [x.requires_grad_() for x in (*qkv, decay * -rate, beta)]
    state, grad = torch.randn(1, 2, 8, 8) if goes_on else None, torch.randn_like(qkv[0])

    def results(kernel):
        output, last = kernel(*leaves, Pieces((tokens,), state))
        total = (output * grad).sum() + last.sum()
        return [output, last, *torch.autograd.grad(total, leaves)]

    for found, expected in zip(results(kernels.delta_rule), results(delta_rule), strict=True):
        assert (found - expected).norm() <= 1e-3 * expected.norm() + 1e-4


def test_a_label_that_is_nearly_certain_keeps_its_small_gradient():
    logits = torch.tensor([[8.0, 0.0, 0.0, 0.0]])
    expected = 2 * (logits.softmax(-1) - torch.eye(4)[:1])  # one row, with the same label twice
    targets = Targets.of(torch.tensor([0, 0]), torch.tensor([0, 0]))
    _, grad = kernels.cross_entropy(logits.bfloat16(), Shaping(), targets, 0, torch.ones(2), True)
    torch.testing.assert_close(grad.float(), expected, rtol=0.005, atol=0)


def test_a_label_outside_the_vocabulary_raises_as_in_torch():
    targets = Targets.of(torch.tensor([0]), torch.tensor([4]))
    with pytest.raises(IndexError):
        kernels.cross_entropy(torch.zeros(1, 4), Shaping(), targets, 0, torch.ones(1), True)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_loss(bad):
    x = torch.ones(3, 1, 20)
    x[1, 0, 7] = bad
    pack, targets = Pack.of([sequence([1, 2, 3])]), Targets.of(torch.arange(3), torch.arange(3))
    assert (
        not kernels.attention(torch.ones_like(x), x, torch.ones_like(x), pack, AttentionSpec(1))[1:]
        .isfinite()
        .any()
    )
    assert not kernels.gate.forward(x[:, 0], torch.ones(3, 20), "silu")[1, 7].isfinite()
    losses, _ = kernels.cross_entropy(x[:, 0], Shaping(), targets, 0, torch.ones(3), False)
    assert losses.isfinite().tolist() == [True, False, True]


def test_large_gates_saturate():
    gate = torch.tensor([[-1e4, -90.0, 90.0, 1e4]])
    for activation in ("silu", "gelu_tanh"):
        product, grad_gate, _ = kernels.gate.backward(
            torch.ones(1, 4), gate, torch.ones(1, 4), activation
        )
        torch.testing.assert_close(product, gate.relu())
        torch.testing.assert_close(grad_gate, (gate > 0).float())


@given(
    lengths=st.lists(st.integers(1, 150), min_size=1, max_size=5),
    heads=st.sampled_from([(1, 1), (3, 1), (6, 3), (80, 1)]),
    dims=st.sampled_from([(7, 7), (64, 64), (192, 128), (300, 20)]),
    window=st.none() | st.integers(1, 100),
    is_plain=st.booleans(),
    threads=st.integers(1, 4),
    dtype=st.sampled_from(list(TOLERANCE)),
)
def test_paged_attention_matches_and_reads_no_slot_of_another(
    on_threads, lengths, heads, dims, window, is_plain, threads, dtype
):
    torch.manual_seed(0)
    rows, table = len(lengths), torch.randperm(5 * 150, dtype=torch.int32).view(5, 150)
    places = Places(table, torch.arange(rows), torch.tensor(lengths) - 1, 150)
    shapes = [(heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1])]
    new = [torch.randn(rows, *shape).to(dtype) for shape in shapes]
    stored = [torch.full((table.numel(), *shape), torch.nan, dtype=dtype) for shape in shapes[1:]]
    for x in stored:
        for lane, length in enumerate(lengths):
            x[table[lane, : length - 1]] = torch.randn(length - 1, *x.shape[1:]).to(dtype)
    extras = () if is_plain else (1.5, torch.randn(heads[0]))
    spec, copies = AttentionSpec(dims[0] ** -0.5, window, *extras), [x.float() + 0 for x in stored]
    expected = attend_paged(*(x.float() for x in new), *copies, places, spec)
    with on_threads(threads):
        found = kernels.paged_attention(*new, *stored, places, spec)
    assert (found - expected).norm() <= TOLERANCE[dtype] * expected.norm()
    torch.testing.assert_close([x.float() for x in stored], copies, equal_nan=True, rtol=0, atol=0)
