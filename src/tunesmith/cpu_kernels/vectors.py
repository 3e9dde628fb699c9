"""What all kernels share: their types, arrays of any dtype, and the exponential."""

import math
from collections.abc import Callable
from inspect import get_annotations
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_origin

from numba import float64, int32, int64, njit, types

from tunesmith.cpu_kernels import FP32
from tunesmith.cpu_kernels.intrinsics import (
    ACROSS,
    LANES,
    POINTER,
    VECTOR,
    WIDE,
    larger,
    load_as,
    store_as,
)

Vector = Annotated[Any, VECTOR]
Wide = Annotated[Any, WIDE]
Pointer = Annotated[Any, POINTER]
Int32s = Annotated[Any, types.CPointer(int32)]
Int64s = Annotated[Any, types.CPointer(int64)]
Function = TypeVar("Function", bound=Callable[..., Any])

TILE_COLUMNS = ACROSS * LANES
LOG2_E = math.log2(math.e)


class Array(NamedTuple):
    """A tensor's values. The dtype of a tensor that is None is negative."""

    data: Pointer
    dtype: int


def numba_type(annotation: Any) -> Any:
    """The type that Numba gives to what is so annotated. Every number takes 64 bits."""
    if get_origin(annotation) is tuple:
        return types.Tuple(list(map(numba_type, get_args(annotation))))
    if hasattr(annotation, "_fields"):
        return types.BaseTuple.from_types(parameter_types(annotation), annotation)
    return {int: int64, bool: int64, float: float64}.get(annotation) or get_args(annotation)[1]


def parameter_types(function: Any) -> tuple[Any, ...]:
    annotations = get_annotations(function)
    return tuple(numba_type(annotations[name]) for name in annotations if name != "return")


def compiled(function: Function, inline: bool = False) -> Function:
    """Compile a function for the types in its annotations. Only compiled code can call it."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    typed = njit([parameter_types(function)], forceinline=inline, **options)(function)
    return cast(Function, typed)


def inlined(function: Function) -> Function:
    """Compile a function into each caller, where its constant arguments fold away."""
    return compiled(function, inline=True)


@inlined
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@inlined
def load(array: Array, index: int, count: int) -> Vector:
    """Up to `count` values from `index` on, in fp32. Other lanes are 0."""
    return load_as(array.data, array.dtype, index, count)


@inlined
def store(array: Array, index: int, count: int, x: Vector) -> None:
    """Write up to `count` lanes of `x` from `index` on."""
    store_as(array.data, array.dtype, index, count, x)


@inlined
def words_of(dtype: int, values: int) -> int:
    """The words that so many values take."""
    return values if dtype == FP32 else (values + 1) >> 1


@inlined
def power_of_two(x: Vector) -> Vector:
    """2**x to one part in ten million, for x up to 127. From -127 down it is exactly 0."""
    x = larger(-127, x)
    rounder = 1.5 * 2**23 + 127  # adding it leaves the exponent of 2**round(x) in the lowest bits
    whole = x + rounder
    f = x - (whole - rounder)
    series = ((1.54035304e-4 * f + 1.33335581e-3) * f + 9.61812911e-3) * f + 5.55041087e-2
    series = ((series * f + 2.40226507e-1) * f + 6.93147181e-1) * f + 1
    return series * (whole << 23)


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + power_of_two(0 - larger(-126, x * LOG2_E)))
