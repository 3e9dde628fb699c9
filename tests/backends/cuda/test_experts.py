"""The grouped matmuls, against each row multiplied by its own expert's merged matrix."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tunesmith.backends import BACKENDS
from tunesmith.backends.cuda import experts as cutlass
from tunesmith.backends.kernels import TOLERANCE
from tunesmith.ops.experts import Groups, Projections, Routes
from tunesmith.ops.kernels import Sizes
from tunesmith.ops.quantized import Nf4, stacked

triton_ops = pytest.importorskip("tunesmith.backends.cuda.triton_ops")

SIZES = Sizes(16, 24, 2, 1, 8, 8, 70, experts=(4, 24))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("name", ["CUTLASS", "Triton"])
def test_results_and_gradients_are_right_however_rows_are_routed(cuda, name, is_transposed):
    if name == "CUTLASS" and not cutlass.suits(torch.bfloat16, SIZES):
        pytest.skip("torch has no grouped kernel for this GPU")
    kernel = cutlass.experts if name == "CUTLASS" else triton_ops.experts
    dtype = torch.bfloat16 if name == "CUTLASS" else torch.float32

    @settings(max_examples=6, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.sampled_from([0, 1, 17, 129]), min_size=2, max_size=5).filter(any))
    def check(sizes):
        torch.manual_seed(0)
        count, chosen = len(sizes), torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        stack = (count, 24, 40) if is_transposed else (count, 40, 24)
        shapes = [(len(chosen), 24), stack, (count, 40), (count, 3, 24), (count, 40, 3)]
        exact = [torch.randn(shape).to(dtype).float().requires_grad_() for shape in shapes]
        ours = [x.detach().to(cuda, dtype).requires_grad_() for x in exact]
        grad = torch.randn(len(chosen), 40)

        x, weight, bias, a, b = exact
        merged = (weight.mT if is_transposed else weight) + 0.5 * b @ a
        expected = (merged[chosen] @ x[..., None])[..., 0] + bias[chosen]
        x, weight, *others = ours
        layers = Projections(weight.mT if is_transposed else weight, *others, 0.5)
        found = kernel(x, layers, Groups(chosen.to(cuda), count), F.linear)

        founds = [found, *torch.autograd.grad(found, ours, grad.to(cuda, dtype))]
        for one, other in zip(
            founds, [expected, *torch.autograd.grad(expected, exact, grad)], strict=True
        ):
            assert (one.cpu() - other).norm() <= TOLERANCE[dtype] * other.norm()

    check()


@pytest.mark.parametrize("shape", [(6, 128), (5, 24), (3, 7)], ids=str)
def test_a_stack_in_nf4_has_the_values_that_bitsandbytes_gives_each_expert(cuda, shape):
    matrices = [Nf4.of(torch.randn(shape).to(cuda, torch.bfloat16)) for _ in range(3)]
    stack, expected = stacked(matrices), torch.stack([matrix.dense() for matrix in matrices])
    assert stack.dense(triton_ops.dequantize).equal(expected)
    assert stack.dense().equal(expected)
    assert stack.dense(experts=1).equal(expected[1])
    picked = torch.tensor([2, 2, 0]).to(cuda)
    assert stack.dense(triton_ops.dequantize, picked).equal(expected[picked])


def test_rows_are_spread_and_collected_as_indexing_would(cuda):
    chosen = torch.tensor([[3, 0], [0, 1], [3, 1]])
    routes = Routes.of(chosen.to(cuda), 5)
    x = torch.tensor([[1.0], [10.0], [100.0]]).to(cuda).requires_grad_()
    total = routes.collect(routes.spread(x) * (routes.groups.experts[:, None] + 1))
    (grad,) = torch.autograd.grad(total, x, x.detach())
    assert routes.groups.ends.tolist() == [2, 4, 4, 6, 6]
    assert total.flatten().tolist() == grad.flatten().tolist() == [5, 30, 600]


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((9, 0), torch.bfloat16, "CUTLASS"),
        ((9, 0), torch.float16, "Triton"),
        ((8, 9), torch.bfloat16, "Triton"),
        ((12, 0), torch.bfloat16, "Triton"),
    ],
)
def test_torchs_kernel_is_taken_only_where_it_does_not_loop(
    card, cuda, monkeypatch, capability, dtype, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    offered = BACKENDS["cuda"].kernels(dtype, SIZES)
    assert next(one.name for one in offered if one.operation == "experts") == expected
