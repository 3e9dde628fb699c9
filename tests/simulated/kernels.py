"""The operations that a device has and a CPU lacks, or that it runs under other rules."""

from collections.abc import Callable
from functools import cache, partial

import torch

from tests.simulated import attention
from tests.simulated.attention import require
from tests.simulated.cards import Card

_NOT_ON_MPS = {"_int_mm", "optimizer_update_8bit_blockwise"}


@cache
def kernel_for(func, card: Card) -> Callable:
    """What computes the operator `func` on this card, given CPU tensors."""
    name = func._opname
    if card.kind == "mps":
        mps = torch._C.DispatchKey.MPS
        if func.namespace == "bitsandbytes" and func.has_kernel_for_dispatch_key(mps):
            return partial(func._op_dk, mps)  # its back end for a Mac is written in Python
        return partial(_missing, name) if name in _NOT_ON_MPS else func
    if name in attention.KERNELS:
        return partial(attention.KERNELS[name], card)
    if name in ("mm", "bmm", "addmm", "baddbmm") and func._overloadname.startswith("dtype"):
        return partial(_with_out_dtype, getattr(torch, name))
    if name == "_grouped_mm":
        return partial(_grouped_mm, card)
    return {"_int_mm": _int_mm, "histc": _histc}.get(name, func)


def _missing(name, *args, **kwargs):
    raise NotImplementedError(f"The operator {name} is not implemented for the MPS device.")


def _with_out_dtype(matmul, *args, out=None, **scales):
    """`torch.mm(a, b, out_dtype=torch.float32)` and its like: 16-bit inputs, not rounded after."""
    *tensors, dtype = args
    require(tensors[-1].dtype == tensors[-2].dtype, "the matrices must have one dtype")
    require(dtype in (torch.float32, tensors[-1].dtype), "out_dtype must be fp32 or the inputs'")
    product = matmul(*(tensor.float() for tensor in tensors), **scales).to(dtype)
    return product if out is None else out.copy_(product)


def _int_mm(a, b):
    require(len(a) > 16, "_int_mm needs more than 16 rows")
    require(b.shape[0] % 8 == b.shape[1] % 8 == 0, "_int_mm needs widths that are multiples of 8")
    return torch._int_mm(a, b)


def _grouped_mm(card, a, b, offs=None, *others):
    """The CPU's checks the strides as CUDA's does. These are CUTLASS's other conditions."""
    require(a.dtype == b.dtype, "the matrices must have one dtype")
    require(a.storage_offset() % 8 == b.storage_offset() % 8 == 0, "pointers must be aligned")
    require(len(offs) < 1024, "_grouped_mm takes fewer than 1,024 groups")
    product = torch._grouped_mm(a, b, offs, *others)
    if b.ndim == 2:
        require(a.stride(0) == b.stride(1) == 1, "other layouts need groups of a multiple of 8")
        product[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan  # as on a B200
    return product


def _histc(values, *args, **kwargs):
    """CUDA's takes integers too."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)
