"""The CPU's matmuls: oneDNN's, and our own in fp32 or int16, which `matmul.c` describes."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.backends.cpu.compiler import DTYPES, Library, UnavailableError, as_struct, load
from tunesmith.backends.memory import ONEDNN_OUT_OF_MEMORY
from tunesmith.ops.matmul import FusedMatmul

# oneDNN keeps about 0.7 MB for each shape that it has seen, and every pack has new ones. Its two
# caches read these variables on first use; by default they would grow to 1,024 entries each.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

SOURCE = Path(__file__).with_name("matmul.c")

_TILE_ROWS, _GROUP, _PANEL, _BLOCK, _MOST_RANK = 6, 48, 64, 768, 96  # as in the C
_FP32: dict[str, Any] = {"dtype": torch.float32, "device": torch.device("cpu")}


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` by oneDNN."""
    if not torch.backends.mkldnn.enabled:
        return F.linear(x, weight, bias)
    # Pre-packing the weight gains about 5% more, but needs a copy for each direction.
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


def onednn_works(dtype: torch.dtype) -> bool:
    """Whether this torch has oneDNN's operator, which is private, and it gives the right result."""
    x, weight = (torch.linspace(-1, 1, rows * 64).view(rows, 64).to(dtype) for rows in (8, 32))
    try:
        is_right = torch.allclose(onednn(x, weight, None), F.linear(x, weight), rtol=0.02, atol=0.1)
    except (AttributeError, RuntimeError):
        return False
    return is_right and bool(torch.backends.mkldnn.enabled)


def give_up_onednn(error: BaseException) -> bool:
    """Turn oneDNN off if this error is its own OOM, after which it makes no more kernels."""
    if str(error) != ONEDNN_OUT_OF_MEMORY:
        return False
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    return True


class Matrix(NamedTuple):
    """An operand as the kernels take it: a view of a tensor, or its packed form."""

    values: Tensor | None
    rows: int
    depth: int
    row_stride: int = 0
    depth_stride: int = 0
    packed: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor) -> "Matrix":
        if x.dtype not in DTYPES:
            raise RuntimeError(f"cannot multiply in {x.dtype}")
        (rows, depth), (row_stride, depth_stride) = x.shape, x.stride()
        if 1 in (row_stride, depth_stride):
            return cls(x, rows, depth, row_stride, depth_stride)
        return cls(x.contiguous(), rows, depth, depth, 1)


@dataclass(frozen=True, slots=True)
class NativeMatmul(FusedMatmul):
    """Sums of products with fp32 results. Operands may be fp32, bf16 or fp16, and transposed."""

    is_int16: bool
    _kept: dict[int, Matrix] = field(default_factory=dict, compare=False)  # by the weight's id

    def __call__(self, x: Tensor | Matrix, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`."""
        if bias is None and isinstance(x, Tensor) and _is_lora_gradient(x, weight):
            return _reduce_tokens(x.T, weight.T)
        return self.sum_of([(x, weight, 1.0)], bias)

    def prepare(self, x: Tensor) -> Matrix:
        matrix = Matrix.of(x)
        if not self.is_int16 and x.dtype == torch.float32 and matrix.depth_stride == 1:
            return matrix
        groups = ceil(matrix.rows / _GROUP)
        blocks = ceil(matrix.depth / _BLOCK)
        return self._packed("pack_left", matrix, groups * _GROUP, groups * blocks)

    def sum_of(
        self,
        terms: Sequence[tuple[Tensor | Matrix, Tensor, float]],
        bias: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor:
        lefts = [x if isinstance(x, Matrix) else self.prepare(x) for x, _, _ in terms]
        rows, columns = (lefts[0].rows, terms[0][1].shape[0]) if total is None else total.shape
        fields: list[Any] = []
        for left, (_, weight, scale) in zip(lefts, terms, strict=True):
            right = self._kept.get(id(weight)) or Matrix.of(weight)
            if (left.rows, right.rows, left.depth) != (rows, columns, right.depth):
                raise RuntimeError(f"cannot multiply {left[1:3]} by {right[1:3]} transposed")
            fields += (*left, *right, float(scale))
        if bias is not None:
            total = bias.detach().float().repeat(rows, 1)
        if not any(left.depth for left in lefts):
            return torch.zeros(rows, columns, **_FP32) if total is None else total
        out = torch.empty(rows, columns, **_FP32) if total is None else total
        assert (out.dtype, out.is_contiguous()) == (torch.float32, True)
        listed = ctypes.create_string_buffer(as_struct(*fields))
        tiles = ceil(rows / _TILE_ROWS) * ceil(columns / _PANEL)
        arguments = (total is not None, len(terms), ctypes.addressof(listed))
        _library(self.is_int16).launch("multiply", tiles, 1, out, rows, columns, *arguments)
        return out

    @contextmanager
    def keeping_packed(self, weights: Sequence[Tensor], room: int) -> Iterator[None]:
        """Keep as many of `weights` packed as `room` bytes hold. They must not change meanwhile.

        Packing a weight costs as much as multiplying 50 rows by it, which matters in decoding.
        """
        ours = {}
        for weight in weights:
            matrix, panels = Matrix.of(weight), ceil(len(weight) / _PANEL)
            room -= 4 * panels * _PANEL * self._row_words(matrix.depth)
            if room < 0:
                break
            ours[id(weight)] = self._packed("pack_right", matrix, panels * _PANEL, panels)
        self._kept.update(ours)
        try:
            yield
        finally:
            for key in ours:
                self._kept.pop(key, None)

    def _packed(self, kernel: str, matrix: Matrix, rows: int, items: int) -> Matrix:
        words = torch.empty(rows * self._row_words(matrix.depth), **_FP32)
        _library(self.is_int16).launch(kernel, items, 1, *matrix[:-1], words)
        return Matrix(None, matrix.rows, matrix.depth, packed=words)

    def _row_words(self, depth: int) -> int:
        """The words that one row takes when it is packed, as `block_of` counts them."""
        blocks = ceil(depth / _BLOCK)
        return blocks and blocks * (ceil(depth / blocks / 32) * 32 // (1 + self.is_int16) + 16)


@cache
def objection() -> str | None:
    """Why the CPU kernels cannot be used here, if they cannot."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 801, generator=generator, **_FP32) for rows in (53, 70))
    expected = (x.double() @ weight.double().T).float()
    try:
        for is_int16, tolerance in ((False, 1e-5), (True, 1e-3)):
            for pair in ((x, weight), (x.T.contiguous().T, weight.T.contiguous().T)):
                distance = (NativeMatmul(is_int16)(*pair) - expected).norm()
                if not distance < tolerance * expected.norm():  # which also catches NaN
                    return "as compiled here, they give a wrong result"
    except UnavailableError as error:
        return str(error)
    return None


@cache
def _library(is_int16: bool) -> Library:
    return load(SOURCE, f"-DINT16={is_int16:d}")


def _is_lora_gradient(x: Tensor, weight: Tensor) -> bool:
    """Whether both are transposed fp32 activations, of which `x` is as narrow as a rank."""
    (rank, tokens), (columns, depth) = x.shape, weight.shape
    fits = rank <= _MOST_RANK and columns % _PANEL == 0 and tokens == depth > 0
    is_transposed = x.stride(0) == 1 and weight.stride() == (1, columns)
    return fits and is_transposed and x.dtype == weight.dtype == torch.float32


def _reduce_tokens(thin: Tensor, wide: Tensor) -> Tensor:
    """`thin.T @ wide`. Reading `wide` takes longer than the arithmetic, so that is in fp32."""
    (tokens, rank), columns = thin.shape, wide.shape[1]
    out = torch.empty(ceil(rank / _TILE_ROWS) * _TILE_ROWS, columns, **_FP32)
    arguments = (thin, wide, out, tokens, rank, thin.stride(0), columns)
    _library(False).launch("reduce_tokens", columns // _PANEL, 1, *arguments)
    return out[:rank]
