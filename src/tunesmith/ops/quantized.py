"""Frozen weights in few bits: NF4 and int8, and the FP8, MXFP4 and 4-bit forms of checkpoints."""

import copy
import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Size, Tensor
from torch.nn import functional as F

from tunesmith import extras
from tunesmith.errors import gist
from tunesmith.ops.device import traits_of
from tunesmith.ops.matmul import Matmul

log = logging.getLogger(__name__)

_NF4_BLOCK = _ROTATED_BLOCK = 64
_LEVELS = 127  # of int8, on each side of zero
_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]  # FP4's values; then the same, negative
_FUSED_TOLERANCE = 0.02  # a few roundings to bf16

NF4_BYTES = 0.5 + 4 / _NF4_BLOCK  # per weight: four bits, and its share of a block's fp32 scale
INT8_BYTES = 2  # per weight: the forward and the backward pass each need their own copy

_is_fused_right: dict[tuple[object, ...], bool] = {}  # for each kind of weight and input


@cache
def bitsandbytes() -> Any:
    """Import bitsandbytes, without letting it download code."""
    logger = logging.getLogger("bitsandbytes")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with without_hub_kernels():
            return extras.require("bitsandbytes", "bitsandbytes", "NF4 or 8-bit AdamW")
    finally:
        logger.setLevel(level)


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Hide the `kernels` package, with which bitsandbytes would fetch and run code from the Hub.

    bitsandbytes looks for it on import on some CPUs, and at its first NF4 call on macOS 26.
    """
    hidden = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        sys.modules.pop("kernels", None)
        if hidden:
            sys.modules["kernels"] = hidden


@dataclass(frozen=True, slots=True)
class Nf4:
    """A weight quantised to NF4: the packed 4-bit values, and bitsandbytes' quantisation state."""

    packed: Tensor
    state: Any
    shape: Size

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Quantise a weight [outputs, inputs]."""
        # bitsandbytes' AVX-512 kernel takes the wrong scales if a block runs on into the next row.
        rows = weight.reshape(1, -1) if weight.shape[-1] % _NF4_BLOCK else weight
        if traits_of(weight.device).is_host and weight.numel() % _NF4_BLOCK == 0:
            return cls(*_nf4_on_host(rows), weight.shape)
        with without_hub_kernels():
            quantize = bitsandbytes().functional.quantize_4bit
            packed, state = quantize(rows, blocksize=_NF4_BLOCK, quant_type="nf4")
        return cls(packed, state, weight.shape)

    def dense(self) -> Tensor:
        """Dequantise to [outputs, inputs] in the stored dtype, so a merge keeps the same values."""
        library, compiling = bitsandbytes().functional, nullcontext()
        if traits_of(self.packed.device).pads_packs:
            # On MPS, bitsandbytes compiles one kernel for each shape and autocast state. Past
            # torch's limit of 8 of those, it would run op by op, with 10 times the memory traffic.
            compiling = torch._dynamo.config.patch(recompile_limit=64)
        with without_hub_kernels(), compiling:
            weight: Tensor = library.dequantize_4bit(self.packed, self.state)
        return weight.view(self.shape)

    def fuses_with(self, x: Tensor) -> bool:
        """Whether `x` is few enough rows for `forward`, which is checked once for each shape."""
        if not 0 < len(x) <= traits_of(x.device).most_4bit_rows:
            return False
        # The kernel does not round the weights to their stored dtype, which a wider `x` would show.
        if x.element_size() > self.state.dtype.itemsize or x.shape[1] % self.state.blocksize:
            return False
        kind = (x.device, x.dtype, self.shape, self.state.quant_type, self.state.blocksize)
        if kind not in _is_fused_right:
            fault = self._fault(x.dtype)
            if fault and all(_is_fused_right.values()):
                log.warning(f"Replies are slower without bitsandbytes' 4-bit matmul: {fault}.")
            _is_fused_right[kind] = not fault
        return _is_fused_right[kind]

    def forward(self, x: Tensor) -> Tensor:
        """`x @ weight.T`, from [tokens, inputs] to [tokens, outputs], by the fused 4-bit matmul."""
        product: Tensor = bitsandbytes().matmul_4bit(x, self.packed, self.state)
        return product

    def _fault(self, dtype: torch.dtype) -> str | None:
        """Why `forward` cannot be trusted. bitsandbytes picks a kernel by the number of rows."""
        seeded, weight = torch.Generator().manual_seed(0), self.dense().to(dtype)
        for rows in (1, 8, 32, 128):
            x = torch.randn(rows, self.shape[1], generator=seeded).to(weight.device, dtype)
            expected = F.linear(x, weight).float()
            try:
                error = float((self.forward(x) - expected).norm())
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # of its native library
                return gist(failure)
            if not error <= _FUSED_TOLERANCE * float(expected.norm()):
                return "its result is wrong"
        return None


def _nf4_on_host(weight: Tensor) -> tuple[Tensor, Any]:
    """The result of bitsandbytes' `quantize_4bit`, made far faster in cache-sized parts."""
    library = bitsandbytes().functional
    levels = library.get_4bit_type("nf4", device=weight.device)
    bounds, packed, scales = ((levels[:-1] + levels[1:]) / 2).numpy(), [], []
    for blocks in weight.detach().reshape(-1, _NF4_BLOCK).split(1000):
        scales.append(blocks.abs().amax(1).float())
        scaled = (blocks * (1 / scales[-1].clamp(min=1e-38))[:, None]).numpy()
        codes = reduce(np.add, ((scaled > bound).view(np.uint8) for bound in bounds))
        packed.append(codes[:, ::2] << 4 | codes[:, 1::2])
    state = library.QuantState(
        torch.cat(scales), weight.shape, levels, _NF4_BLOCK, "nf4", weight.dtype
    )
    return torch.from_numpy(np.concatenate(packed)).view(-1, 1), state


class Int8Rows(NamedTuple):
    """A matrix that has been Hadamard-rotated and quantised to int8, with one scale per row."""

    values: Tensor  # [rows, columns] int8
    scales: Tensor  # [rows, 1]

    @classmethod
    def of(cls, x: Tensor, matmul: Matmul) -> "Int8Rows":
        """Rotate and quantise `x` [rows, columns]."""
        rotation = _hadamard(math.gcd(x.shape[1], _ROTATED_BLOCK), x.device)
        rotated = matmul(x.float().reshape(-1, len(rotation)), rotation, None).view(x.shape)
        largest = torch.maximum(rotated.amax(1, keepdim=True), rotated.amin(1, keepdim=True).neg_())
        scales = largest.div_(_LEVELS).clamp_min_(1e-30)
        return cls(rotated.mul_(1 / scales).round_().to(torch.int8), scales)


@dataclass(frozen=True, slots=True)
class Int8:
    """A frozen weight in int8, quantised once for the forward pass and once for the backward.

    An outlier would leave the rest of its row few levels, so both operands are first rotated by one
    Hadamard matrix, which spreads the outlier over a block and leaves the product unchanged.
    """

    by_output: Int8Rows
    by_input: Int8Rows

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Quantise a weight [outputs, inputs]."""
        return cls(Int8Rows.of(weight, F.linear), Int8Rows.of(weight.T, F.linear))

    def forward(self, x: Tensor, matmul: Matmul) -> Tensor:
        """`x @ weight.T`, from [tokens, inputs] to [tokens, outputs]."""
        return _int8_product(x, self.by_output, matmul)

    def backward(self, grad: Tensor, matmul: Matmul) -> Tensor:
        """`grad @ weight`, from [tokens, outputs] to [tokens, inputs]."""
        return _int8_product(grad, self.by_input, matmul)


def _int8_product(x: Tensor, weight: Int8Rows, matmul: Matmul) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        values, scales = Int8Rows.of(x, matmul)
    missing = traits_of(x.device).fewest_int8_rows - len(x)
    if missing > 0:
        values = F.pad(values, (0, 0, 0, missing))
    sums = torch._int_mm(values, weight.values.T)[: len(x)]
    # The floats take the place of the integers, which saves a pass through fresh memory.
    return sums.view(torch.float32).copy_(sums).mul_(scales).mul_(weight.scales.T).to(x.dtype)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """The orthogonal, symmetric Hadamard matrix [size, size]. `size` is a power of two."""
    matrix, two = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < size:
        matrix = torch.kron(two, matrix)
    return matrix.div_(math.sqrt(size)).to(device)


DequantizeKernel = Callable[[Tensor, Tensor, Tensor, tuple[int, int], torch.dtype], Tensor]
"""An implementation of `dequantize`."""


def dequantize(
    codes: Tensor,  # [..., rows, bytes] uint8
    table: Tensor,  # [256, values in a byte]
    scales: Tensor,  # [..., blocks down, blocks across] in fp32
    block: tuple[int, int],  # the rows and columns that share a scale
    dtype: torch.dtype,
) -> Tensor:
    """The values that the bytes stand for, each times its block's scale."""
    values = table[codes.int()].flatten(-2)
    (rows, columns), (down, across) = values.shape[-2:], block
    if down > 1:
        scales = scales.repeat_interleave(down, -2)[..., :rows, :]
    if columns % across:
        scales, across = scales.repeat_interleave(across, -1)[..., :columns], 1
    values.view(*values.shape[:-1], -1, across).mul_(scales[..., None])
    return values.to(dtype)


Run = tuple[Callable[..., Tensor], Sequence[Tensor]]
"""Some rows of a matrix, as the gate's in an expert's `gate_up_proj`: a decoder and its tensors."""


@dataclass(frozen=True, slots=True)
class EncodedMatrix:
    """A matrix as a checkpoint has it. In a stack of them, every tensor has the experts first."""

    runs: Sequence[Run]

    def dense(self, kernel: DequantizeKernel = dequantize, experts: Any = ...) -> Tensor:
        """Decode it all, or of a stack, the matrices that the index `experts` picks."""
        parts = [decode(*(x[experts] for x in own), kernel=kernel) for decode, own in self.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -2)


Quantized = Nf4 | EncodedMatrix
"""A frozen matrix in few bits, which `dense()` decodes for each pass."""


def alone(matrix: Quantized) -> Quantized:
    """The form in which a linear layer holds a matrix. Only `Nf4` has a fused matmul."""
    return matrix if isinstance(matrix, Nf4) else _as_nf4(matrix.runs[0]) or matrix


def stacked(matrices: Sequence[Quantized]) -> EncodedMatrix:
    """Each expert's matrix in one stack, which a GPU decodes in one launch."""

    def runs_of(matrix: Quantized) -> list[Run]:
        if isinstance(matrix, Nf4):
            return [_stackable(matrix)]
        return [_stackable(nf4) if (nf4 := _as_nf4(run)) else run for run in matrix.runs]

    runs = []
    for alike in zip(*map(runs_of, matrices), strict=True):
        decoders, tensors = zip(*alike, strict=True)
        runs.append((decoders[0], [torch.stack(each) for each in zip(*tensors, strict=True)]))
    return EncodedMatrix(runs)


def from_fp8(
    dtype: torch.dtype,
    block: Sequence[int] | None,
    codes: Tensor,
    scales: Tensor,
    kernel: DequantizeKernel = dequantize,
) -> Tensor:
    """E4M3 `codes` [..., rows, columns] as bytes, with a scale for all, each row or each block."""
    *leading, rows, columns = codes.shape
    scales = scales.float().reshape(*leading, -1, scales.shape[-1] if block else 1)
    down, across = block or (rows // scales.shape[-2], columns)
    return kernel(codes, _fp8_values(codes.device), scales, (down, across), dtype)


def from_mxfp4(
    dtype: torch.dtype, blocks: Tensor, exponents: Tensor, kernel: DequantizeKernel = dequantize
) -> Tensor:
    """MXFP4 as in gpt-oss: `blocks` [..., outputs, groups, 16] to [..., inputs, outputs].

    A byte holds two E2M1 values, the low half first, and each 32 share a power of two.
    """
    scales = torch.exp2(exponents.float() - 127)
    return kernel(blocks.flatten(-2), _fp4_pairs(blocks.device), scales, (1, 32), dtype).mT


def from_bitsandbytes(dtype: torch.dtype, state: dict[str, Any], *tensors: Tensor) -> Tensor:
    """A matrix that bitsandbytes has stored in NF4 or FP4."""
    return _stored_nf4(dtype, state, *tensors).dense()


def _as_nf4(run: Run) -> Nf4 | None:
    decode, tensors = run
    if isinstance(decode, partial) and decode.func is from_bitsandbytes:
        return _stored_nf4(*decode.args, *tensors)
    return None


def _stackable(form: Nf4) -> Run:
    """A 4-bit matrix, with a decoder that also takes a stack of its like."""
    shape, state = form.shape, form.state
    table = torch.cartesian_prod(state.code, state.code)  # the high half of a byte is first

    def decode(packed: Tensor, scales: Tensor, kernel: DequantizeKernel) -> Tensor:
        if packed.ndim == 1:
            own = copy.copy(state)
            own.absmax = scales
            return Nf4(packed.view(-1, 1), own, shape).dense()
        flat = kernel(packed[:, None], table, scales[:, None], (1, state.blocksize), state.dtype)
        return flat[:, 0, : shape.numel()].view(-1, *shape)

    return decode, [form.packed.flatten(), state.absmax]


def _stored_nf4(
    dtype: torch.dtype,
    state: dict[str, Any],
    codes: Tensor,
    scales: Tensor,
    code: Tensor,
    *nested: Tensor,
) -> Nf4:
    """With double quantisation, `nested` are the scales' own scales and code."""
    functional, shape = bitsandbytes().functional, Size(state["shape"])
    if nested:
        with without_hub_kernels():
            scales = functional.dequantize_blockwise(
                scales, absmax=nested[0], code=nested[1], blocksize=state["nested_blocksize"]
            )
        scales = scales.float() + state["nested_offset"]
    rows = Size((1, shape.numel())) if shape[-1] % state["blocksize"] else shape  # as in `Nf4.of`
    known = functional.QuantState(
        scales, rows, code, state["blocksize"], state["quant_type"], dtype
    )
    return Nf4(codes.view(torch.uint8).view(-1, 1), known, shape)


@cache
def _fp8_values(device: torch.device) -> Tensor:
    """The value of each FP8 byte. A table is used because MPS has no such dtype."""
    return (
        torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()[:, None].to(device)
    )


@cache
def _fp4_pairs(device: torch.device) -> Tensor:
    values, byte = torch.tensor([*_E2M1, *(-value for value in _E2M1)]), torch.arange(256)
    return torch.stack([values[byte % 16], values[byte // 16]], 1).to(device)
