"""The native matmul against torch's in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tunesmith.backends.cpu.matmul import NATIVE

pytestmark = pytest.mark.usefixtures("cpu_kernels")

FP32, INT16, BF16 = (NATIVE[name] for name in ("fp32", "int16", "bf16"))
EACH = pytest.mark.parametrize(
    ("matmul", "tolerance"),
    [(FP32, 2e-6), (INT16, 1e-3), (BF16, 1e-2)],
    ids=["fp32", "int16", "bf16"],
)

sizes = st.integers(0, 20) | st.sampled_from([48, 49, 64, 128, 331])
layouts = st.tuples(
    st.sampled_from(["rows", "columns", "part", "scattered"]),
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
)


def matrix(rows, depth, layout, dtype):
    if layout == "columns":
        return torch.randn(depth, rows).to(dtype).T
    whole = torch.full((2 * rows, 2 * depth + 3), torch.nan, dtype=dtype)  # none of it may be used
    views = {"part": whole[:rows, 3 : 3 + depth], "scattered": whole[::2, : 2 * depth : 2]}
    return views.get(layout, torch.empty(rows, depth, dtype=dtype)).copy_(torch.randn(rows, depth))


@EACH
@given(
    rows=sizes,
    columns=sizes,
    terms=st.lists(
        st.tuples(sizes | st.sampled_from([768, 769, 4001]), layouts, layouts),
        min_size=1,
        max_size=3,
    ),
    has_bias=st.booleans(),
    threads=st.integers(2, 5),
)
def test_a_sum_of_products_is_right_and_the_same_on_any_threads(
    on_threads, matmul, tolerance, rows, columns, terms, has_bias, threads
):
    torch.manual_seed(0)
    terms = [
        (matrix(rows, k, *x), matrix(columns, k, *w), n + 0.5) for n, (k, x, w) in enumerate(terms)
    ]
    bias = torch.randn(columns) if has_bias else None
    expected = sum(s * x.double() @ w.double().T for x, w, s in terms) + (bias if has_bias else 0)
    found = matmul.sum_of(terms, bias)
    usual = sum(s * x.shape[1] ** 0.5 for x, _, s in terms) + 1
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=3 * tolerance * usual)
    with on_threads(threads), matmul.keeping_packed([w for _, w, _ in terms], 2**30):
        assert matmul.sum_of(terms, bias).equal(found)


@EACH
@given(
    tokens=st.integers(0, 200),
    rank=st.integers(1, 100),
    columns=st.sampled_from([16, 70, 208, 2336]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    threads=st.integers(1, 3),
)
def test_a_weights_gradient_is_right_and_in_fp32(
    on_threads, matmul, tolerance, tokens, rank, columns, dtype, threads
):
    torch.manual_seed(0)
    thin, wide = matrix(tokens, rank, "part", dtype), matrix(tokens, columns, "rows", dtype)
    with on_threads(threads):
        found = matmul.weight_gradient(thin, wide, 0.5)
    expected = (0.5 * thin.double().T @ wide.double()).float()
    torch.testing.assert_close(found, expected, rtol=0, atol=3 * tolerance * tokens**0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_sum_in_bf16_is_rounded_only_once(dtype):
    x, total = torch.ones(7, 40_000, dtype=torch.bfloat16), torch.ones(7, 70, dtype=dtype)
    weight = torch.full((70, 40_000), 2.0**-14, dtype=torch.bfloat16)
    weight[:, 0] = 256  # beside which any one pass adds less than half of bf16's last place
    assert BF16.sum_of([(x, weight, 1.0)], total=total) is total
    torch.testing.assert_close(
        total, torch.full_like(total, 257 + 39_999 * 2.0**-14), rtol=0, atol=0.01
    )


@pytest.mark.parametrize("depth", [1, 2, 3, 767, 768, 5000])
@pytest.mark.parametrize("size", [1.0, -1e-12, 1e12])
def test_int16_cannot_overflow_on_rows_that_are_parallel(depth, size):
    for row in (torch.ones(1, depth), torch.rand(1, depth), torch.eye(1, depth)):
        torch.testing.assert_close(INT16(size * row, row), size * row @ row.T, rtol=1e-3, atol=0)


def test_int16_is_finer_than_bf16_even_beside_an_outlier():
    torch.manual_seed(0)
    x, weight = torch.randn(64, 1536), torch.randn(64, 1536)
    x[:, 5] *= 1000
    exact = x @ weight.T
    rounded = x.bfloat16().float() @ weight.bfloat16().float().T
    assert 4 * (INT16(x, weight) - exact).norm() < (rounded - exact).norm()


@EACH
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(matmul, tolerance, bad):
    x = torch.ones(3, 40)
    x[1, 7], x[2] = bad, 0
    for found in (matmul(x, torch.ones(5, 40)), matmul(torch.ones(5, 40), x.T.contiguous().T).T):
        assert not found[1].isfinite().any()
        torch.testing.assert_close(
            found[::2, 0].float(), torch.tensor([40.0, 0]), rtol=tolerance, atol=0
        )


def test_operands_that_do_not_fit_raise_as_in_torch():
    for x in (torch.ones(2, 5), torch.ones(2, 4, dtype=torch.float64)):
        with pytest.raises(RuntimeError, match="cannot multiply"):
            INT16(x, torch.ones(3, 4))
    with pytest.raises(RuntimeError, match="cannot add"):
        FP32(torch.ones(2, 4), torch.ones(3, 4), torch.ones(2))
    with pytest.raises(RuntimeError, match="cannot multiply"):
        FP32.weight_gradient(torch.ones(9, 4), torch.ones(8, 16), 1.0)
