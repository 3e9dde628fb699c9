"""The CPU's matmuls: oneDNN's, and our own, which `cpu_kernels.packing` describes."""

import ctypes
import os
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from math import ceil, inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.backends.cpu.compiler import DTYPES, UnavailableError, launch
from tunesmith.backends.memory import CPU, ONEDNN_OUT_OF_MEMORY
from tunesmith.cpu_kernels import (
    BF16,
    BLOCK,
    FP32,
    GROUP,
    INT16,
    LINE,
    PANEL,
    PASS_WORDS,
    TILE_ROWS,
)
from tunesmith.ops.matmul import FusedMatmul

# oneDNN keeps about 0.7 MB for each shape that it has seen, and every pack has new ones. Its two
# caches read these variables on first use; by default they would grow to 1,024 entries each.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

_FP32: dict[str, Any] = {"dtype": torch.float32, "device": CPU}
# The layouts of the kernels' arguments.
_PACKING, _TERM, _SUM, _REDUCTION = map(struct.Struct, ("9q", "11qd", "9q", "16qd"))
_FEW_TOKENS = 64
# Packed weights are allocated in parts small enough to reuse the pages that training has freed.
# New pages take many times as long as the packing.
_ARENA_WORDS = 2**26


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


class Packed(NamedTuple):
    """A left operand as the kernel reads it: rows of words, in blocks of the depth."""

    words: Tensor
    shape: tuple[int, int]
    dtype: torch.dtype  # that it had
    layout: tuple[int, int, int]  # its address, and the words between its rows and its blocks


@dataclass(frozen=True, slots=True)
class NativeMatmul(FusedMatmul):
    """Sums of products in fp32, bf16 or int16. Operands may have any dtype, and be transposed.

    Results are in fp32, but those of products in bf16 have the dtype of the first left operand.
    """

    kind: int

    def __call__(self, x: Tensor | Packed, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`."""
        return self.sum_of([(x, weight, 1.0)], bias)

    @property
    def itemsize(self) -> int:
        """The bytes of a packed value."""
        return 4 if self.kind == FP32 else 2

    def prepare(self, x: Tensor) -> Packed:
        x, fields = _matrix(x)
        address, dtype, rows, depth, row_stride, depth_stride, block = fields
        per_word = 1 if self.kind == FP32 else 2
        if dtype == self.kind and depth_stride == 1 and not (depth | row_stride) % per_word:
            layout = (address, row_stride // per_word, block // per_word)
            return Packed(x, (rows, depth), x.dtype, layout)
        groups, blocks, stride = ceil(rows / GROUP), ceil(depth / block), block // per_word + LINE
        words = torch.empty(blocks * groups * GROUP * stride, **_FP32)
        layout = (words.data_ptr(), stride, groups * GROUP * stride)
        launch("matmul.pack_left", groups * blocks, 1, _PACKING.pack(self.kind, *fields, layout[0]))
        return Packed(words, (rows, depth), x.dtype, layout)

    def sum_of(
        self,
        terms: Sequence[tuple[Tensor | Packed, Tensor, float]],
        bias: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor:
        dtype = terms[0][0].dtype if terms and self.kind == BF16 else torch.float32
        return self._sum(terms, bias, total, dtype)

    def weight_gradient(self, grad: Tensor, x: Tensor, scale: float) -> Tensor:
        (tokens, rank), columns = grad.shape, x.shape[1]
        is_thin = rank <= PANEL and columns % LINE == 0 and len(x) == tokens > 0
        if not (is_thin and grad.stride(1) == x.stride(1) == 1):
            return self._sum([(grad.T, x.T, scale)], None, None, torch.float32)
        out = torch.empty(rank, columns, **_FP32)
        arguments = _REDUCTION.pack(
            BF16 if self.kind == BF16 else FP32,  # rounding to int16 would cost more than it saves
            *(grad.data_ptr(), DTYPES[grad.dtype], rank, tokens, 1, grad.stride(0), _FEW_TOKENS),
            *(x.data_ptr(), DTYPES[x.dtype], columns, tokens, 1, x.stride(0), _FEW_TOKENS),
            *(out.data_ptr(), scale),
        )
        launch("matmul.reduce_tokens", columns // LINE, 4, arguments)
        return out

    def reserve(self, weights: Sequence[Tensor], room: float = inf) -> Sequence[Tensor]:
        """Make room for the packed form of as many `weights` as fit in `room` bytes. Returns those.

        Packing a weight costs as much as multiplying 50 rows by it, which matters in decoding. The
        packed form is the tensor's attribute `packed`, so the tensor itself need only be a shape.
        """
        sizes = [ceil(len(w) / PANEL) * PANEL * self._panel_words(w.shape[1]) for w in weights]
        sizes = sizes[: bisect_right(list(accumulate(sizes)), room / 4)]
        free, left = torch.empty(0, **_FP32), sum(sizes)
        for weight, size in zip(weights, sizes, strict=False):
            if len(free) < size:
                # NumPy asks for huge pages, from which weights stream faster.
                words = min(left, max(1, _ARENA_WORDS // size) * size)
                free = torch.from_numpy(np.empty(words + LINE, np.float32))
                free = free[-free.data_ptr() // 4 % LINE :]
            vars(weight)["packed"], free, left = free[:size], free[size:], left - size
        return weights[: len(sizes)]

    def pack(self, weight: Tensor, values: Tensor) -> None:
        """Fill the room that `reserve` has made. Products with `weight` then use these values."""
        if values.shape != weight.shape:
            raise RuntimeError(f"cannot pack {tuple(values.shape)} as {tuple(weight.shape)}")
        _held, fields = _matrix(values)
        arguments = _PACKING.pack(self.kind, *fields, vars(weight)["packed"].data_ptr())
        launch("matmul.pack_right", ceil(len(weight) / PANEL), 1, arguments)

    @contextmanager
    def keeping_packed(
        self, weights: Sequence[Tensor], room: int, values: Iterable[Tensor] | None = None
    ) -> Iterator[None]:
        """Keep as many of `weights` packed as `room` bytes hold. They must not change meanwhile."""
        kept = self.reserve(weights, room)
        try:
            for weight, own in zip(kept, values or weights, strict=False):
                self.pack(weight, own)
            yield
        finally:
            for weight in kept:
                vars(weight).pop("packed", None)

    def _sum(
        self,
        terms: Sequence[tuple[Tensor | Packed, Tensor, float]],
        bias: Tensor | None,
        total: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        if not terms and total is not None:
            return total
        rows, columns = terms[0][0].shape[0], terms[0][1].shape[0]
        start, dtype = (bias, dtype) if total is None else (total, total.dtype)
        if start is not None and start.shape != ((columns,) if total is None else (rows, columns)):
            raise RuntimeError(f"cannot add {tuple(start.shape)} to {rows, columns}")
        listed, held, words = [], [], 0
        for x, weight, scale in terms:
            left = x if isinstance(x, Packed) else self.prepare(x)
            kept = vars(weight).get("packed")
            right, fields = _matrix(weight) if kept is None else (kept, _packed_fields(weight))
            if left.shape != (rows, fields[3]) or fields[2] != columns:
                raise RuntimeError(f"cannot multiply {left.shape} by {fields[2:4]} transposed")
            if fields[3]:
                address = 0 if kept is None else kept.data_ptr()
                listed.append(_TERM.pack(*left.layout, *fields, address, scale))
                held.append((left, right))
                words += self._panel_words(fields[3])
        if not listed:
            row = torch.zeros(columns) if bias is None else bias.detach()
            return row.to(dtype).repeat(rows, 1) if total is None else total

        start = None if start is None else start.contiguous()
        # A sum of several passes is carried from one to the next in fp32.
        carried = dtype if words <= PASS_WORDS else torch.float32
        if total is not None and start is total and carried == dtype:
            out = total
        else:
            out = torch.empty(rows, columns, dtype=carried, device=CPU)
        all_terms = b"".join(listed)
        arguments = _SUM.pack(
            *(self.kind, out.data_ptr(), DTYPES[carried], rows, columns),
            *((0, -1) if start is None else (start.data_ptr(), DTYPES[start.dtype])),
            *(0 if total is None else columns, len(listed)),
        )
        arguments += bytes(ctypes.c_char_p(all_terms))  # their address
        tiles = ceil(rows / TILE_ROWS) * ceil(columns / PANEL)
        launch("matmul.multiply", tiles, 1, arguments, all_terms)
        if total is None:
            return out if carried == dtype else out.to(dtype)
        return total if out is total else total.copy_(out)

    def _panel_words(self, depth: int) -> int:
        """The depth of a packed panel, with each block's steps."""
        block = _block(depth)
        return ceil(depth / block) * (block // (1 if self.kind == FP32 else 2) + 1)


NATIVE = {"fp32": NativeMatmul(FP32), "bf16": NativeMatmul(BF16), "int16": NativeMatmul(INT16)}


def _matrix(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The fields of the kernels' `Matrix`, and the tensor that must outlive them."""
    dtype, (rows, depth), strides = DTYPES.get(x.dtype), x.shape, x.stride()
    if dtype is None or not x.is_cpu:
        raise RuntimeError(f"cannot multiply in {x.dtype} on {x.device}")
    if 1 not in strides:
        x, strides = x.contiguous(), (depth, 1)
    return x, (x.data_ptr(), dtype, rows, depth, *strides, _block(depth))


def _packed_fields(weight: Tensor) -> tuple[int, ...]:
    """Those of a weight that is kept packed, whose own values are not read."""
    rows, depth = weight.shape
    return 0, FP32, rows, depth, depth, 1, _block(depth)


def _block(depth: int) -> int:
    """The values in each block of the depth. The blocks are as equal as they can be."""
    return 32 * ceil(depth / ceil(depth / BLOCK) / 32) if depth else 32


@cache
def objection() -> str | None:
    """Why the CPU kernels cannot be used here, if they cannot."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 801, generator=generator, **_FP32) for rows in (53, 70))
    expected = (x.double() @ weight.double().T).float()
    try:
        for precision, tolerance in {"fp32": 1e-5, "int16": 1e-3, "bf16": 1e-2}.items():
            for pair in ((x, weight), (x.T.contiguous().T, weight.T.contiguous().T)):
                distance = (NATIVE[precision](*pair) - expected).norm()
                if not distance < tolerance * expected.norm():  # which also catches NaN
                    return "as compiled here, they give a wrong result"
    except UnavailableError as error:
        return str(error)
    return None
