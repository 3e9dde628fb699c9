"""tunesmith's own matmul for CPUs, in fp32 or int16. `matmul.c` describes the method."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunesmith.hardware.native.library import DTYPES, Library, UnavailableError, as_struct, load

_SOURCE = Path(__file__).with_name("matmul.c")
_TILE_ROWS, _GROUP, _PANEL, _BLOCK = 6, 48, 64, 768  # as in the C
_WORTH_A_THREAD = 2**14  # values
_FP32: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}  # whatever torch's defaults are


@dataclass(frozen=True, slots=True)
class Packed:
    """A matrix in the layout that the kernel reads on one side of a product."""

    shape: tuple[int, int]
    words: Tensor


@dataclass(frozen=True, slots=True)
class NativeMatmul:
    """Sums of products on fp32 results. The operands may be fp32, bf16 or fp16, and transposed."""

    is_int16: bool
    _kept: dict[int, Packed] = field(default_factory=dict, compare=False)  # by the weight's id

    @property
    def library(self) -> Library:
        return load(_SOURCE, f"-DINT16={self.is_int16:d}")

    def __call__(self, x: Tensor | Packed, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`."""
        return self.sum_of([(x, weight, 1.0)], bias)

    def left(self, x: Tensor) -> Packed:
        """`x` packed once, for any number of products."""
        groups, blocks = math.ceil(len(x) / _GROUP), math.ceil(x.shape[1] / _BLOCK)
        grain = _WORTH_A_THREAD // (_GROUP * _BLOCK)
        return self._packed("pack_left", x, groups * _GROUP, groups * blocks, grain)

    @contextmanager
    def keeping_packed(self, weights: Sequence[Tensor], room: int) -> Iterator[None]:
        """Pack as many of `weights` as `room` bytes hold, for the block. They must not change in it.

        Packing a weight costs as much as multiplying 50 rows by it, which tells in decoding.
        """
        ours = {}
        for weight in weights:
            panels = math.ceil(len(weight) / _PANEL)
            if (room := room - 4 * panels * _PANEL * self._row_words(weight)) < 0:
                break
            ours[id(weight)] = self._packed("pack_right", weight, panels * _PANEL, panels, 1)
        self._kept.update(ours)
        try:
            yield
        finally:
            for key in ours:
                self._kept.pop(key, None)

    def sum_of(
        self,
        terms: Sequence[tuple[Tensor | Packed, Tensor, float]],
        bias: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor:
        """Each term's `scale * x @ weight.T`, added to `total` in place, or else to `bias`."""
        rows, columns = (x.shape[0] for x in terms[0][:2]) if total is None else total.shape
        if bias is not None:
            total = bias.detach().float().repeat(rows, 1)
        fields: list[Any] = []
        for x, weight, scale in terms:
            if x.shape[1] != weight.shape[1] or (x.shape[0], weight.shape[0]) != (rows, columns):
                raise RuntimeError(f"cannot multiply {tuple(x.shape)} by {tuple(weight.shape)}.T")
            if x.shape[1]:
                left = x if isinstance(x, Packed) else self.left(x)
                fields += [*_fields(left), *_fields(self._kept.get(id(weight), weight)), float(scale)]
        if not fields:
            return torch.zeros(rows, columns, **_FP32) if total is None else total
        out = torch.empty(rows, columns, **_FP32) if total is None else total
        assert out.dtype == torch.float32 and out.is_contiguous() and out.shape == (rows, columns)
        listed = ctypes.create_string_buffer(as_struct(*fields))
        tiles = math.ceil(rows / _TILE_ROWS) * math.ceil(columns / _PANEL)
        arguments = (total is not None, len(fields) // 13, ctypes.addressof(listed))
        self.library.launch("multiply", tiles, 1, out, rows, columns, *arguments)
        return out

    def _packed(self, kernel: str, x: Tensor, rows: int, items: int, grain: int) -> Packed:
        words = torch.empty(rows * self._row_words(x), **_FP32)
        self.library.launch(kernel, items, grain, *_fields(x)[:-1], words)
        return Packed((x.shape[0], x.shape[1]), words)

    def _row_words(self, x: Tensor) -> int:
        """The words that one row takes when it is packed, as `block_of` counts them."""
        blocks = math.ceil(x.shape[1] / _BLOCK)
        size = math.ceil(x.shape[1] / max(1, blocks) / 32) * 32
        return blocks * (size // (1 + self.is_int16) + 16)


@cache
def objection() -> str | None:
    """Why the CPU kernels cannot be used here, if they cannot."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 801, generator=generator, **_FP32) for rows in (53, 70))
    expected = (x.double() @ weight.double().T).float()
    try:
        for is_int16, tolerance in ((False, 1e-5), (True, 1e-3)):
            for pair in ((x, weight), (x.T.contiguous().T, weight.T.contiguous().T)):
                if not (NativeMatmul(is_int16)(*pair) - expected).norm() < tolerance * expected.norm():
                    return "as compiled here, they give a wrong result"
    except UnavailableError as error:
        return str(error)
    return None


def _fields(x: Tensor | Packed) -> tuple[Any, ...]:
    """The fields of the C's `Matrix`."""
    if isinstance(x, Packed):
        return None, *x.shape, 0, 0, x.words
    if x.dtype not in DTYPES:
        raise RuntimeError(f"cannot multiply in {x.dtype}")
    x = x if 1 in x.stride() else x.contiguous()
    return x, *x.shape, *x.stride(), None
