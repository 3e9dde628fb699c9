"""SIMD vectors as a Numba type, and the few instructions that the kernels are written in.

This is the only file that knows an instruction set: AVX-512, AVX2 or NEON. Each function here is
given LLVM's builder `b` and emits code with it. A kernel calls the function without `b`.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import boolean, config, float32, int32, int64, types, void
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin, lower_cast, models, register_model

from tunesmith.cpu_kernels import BF16, FP32, INT16, TILE_ROWS

Builder = Any  # llvmlite's IRBuilder
Value = Any  # and what it makes

FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
HAS = {name[1:] for name in FEATURES.split(",") if name.startswith("+")}
IS_X86 = "avx2" in HAS
# The floats in a vector, and the vectors across a tile. AVX2 has half as many registers.
LANES, ACROSS = (16, 4) if "avx512bw" in HAS else (8, 2) if IS_X86 else (4, 4)
HAS_BF16 = bool(HAS & {"avx512bf16", "bf16"})

I32, FLOAT = ir.IntType(32), ir.FloatType()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
SHORTS, HALVES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.HalfType(), LANES)
PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)


class VectorType(types.Type):
    """Lanes of fp32. A number that meets a vector is copied to every lane."""

    def __init__(self, lanes: int) -> None:
        super().__init__(f"vector of {lanes}")
        self.llvm = ir.VectorType(FLOAT, lanes)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.unsafe if isinstance(other, types.Number) else None


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, kind.llvm)


@lower_cast(types.Number, VectorType)
def _from_number(context: Any, b: Builder, source: Any, target: VectorType, x: Value) -> Value:
    return _splat(b, context.cast(b, x, source, float32), target.llvm.count)


VECTOR, WIDE = VectorType(LANES), VectorType(ACROSS * LANES)  # LLVM cuts a wide one into registers
TILE = types.UniTuple(VECTOR, TILE_ROWS * ACROSS)
POINTER = types.CPointer(float32)  # to words of 32 bits, whatever they hold


def define(function: Any, signature: Any, emit: Callable[..., Value]) -> None:
    """Let kernels call `function`, which stands for the code that `emit` writes."""
    template = make_concrete_template(function.__name__, function, [signature])
    infer_global(function, types.Function(template))
    lower_builtin(function, *signature.args)(lambda context, b, _, values: emit(b, *values))


def instruction(signature: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """A decorator that defines a function as the code that it writes."""
    return lambda emit: define(emit, signature, emit) or emit  # type: ignore[func-returns-value]


def _call(b: Builder, name: str, returns: Any, *values: Value) -> Value:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), values)


def _shuffle(b: Builder, x: Value, y: Value, lanes: Iterable[int]) -> Value:
    chosen = list(lanes)
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(chosen))(chosen))


def _splat(b: Builder, x: Value, lanes: int = LANES) -> Value:
    first = b.insert_element(ir.VectorType(x.type, lanes)(None), x, I32(0))
    return _shuffle(b, first, first, [0] * lanes)


def _on_bits(name: str, b: Builder, x: Value, number: Value) -> Value:
    bits = getattr(b, name)(b.bitcast(x, INTS), _splat(b, b.trunc(number, I32)))
    return b.bitcast(bits, FLOATS)


def _arithmetic(name: str, b: Builder, x: Value, y: Value) -> Value:
    return getattr(b, name)(x, y, flags=["contract"])  # so that `x * y + z` is one instruction


# Arithmetic

for _kind in (VECTOR, WIDE):
    for _name, _llvm in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for _form in (_name, f"i{_name}"):
            define(getattr(operator, _form), _kind(_kind, _kind), partial(_arithmetic, _llvm))
define(operator.and_, VECTOR(VECTOR, int64), partial(_on_bits, "and_"))
define(operator.lshift, VECTOR(VECTOR, int64), partial(_on_bits, "shl"))
define(operator.getitem, float32(VECTOR, int64), lambda b, x, lane: b.extract_element(x, lane))
for _kind in (POINTER, types.CPointer(int32), types.CPointer(int64)):
    define(operator.add, _kind(_kind, int64), lambda b, at, count: b.gep(at, [count]))


@instruction(VECTOR(VECTOR))
def vector(b: Builder, x: Value) -> Value:
    """A number in every lane."""
    return x


@instruction(WIDE(WIDE))
def wide(b: Builder, x: Value) -> Value:
    return x


@instruction(VECTOR())
def lane_numbers(b: Builder) -> Value:
    return FLOATS(list(range(LANES)))


@instruction(VECTOR(VECTOR, VECTOR, VECTOR, VECTOR))
def if_less(b: Builder, x: Value, y: Value, yes: Value, no: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), yes, no)


@instruction(VECTOR(VECTOR, VECTOR))
def larger(b: Builder, x: Value, y: Value) -> Value:
    """The larger of each two lanes. A NaN in `y` is passed on."""
    return if_less(b, y, x, x, y)


@instruction(VECTOR(VECTOR))
def root(b: Builder, x: Value) -> Value:
    return _call(b, f"sqrt.v{LANES}f32", FLOATS, x)


def _zipped(b: Builder, x: Value, y: Value) -> list[Value]:
    """The lanes of `x` and `y` in turn, as two vectors."""
    lanes = [lane + side for lane in range(LANES) for side in (0, LANES)]
    return [_shuffle(b, x, y, lanes[:LANES]), _shuffle(b, x, y, lanes[LANES:])]


def _reduced(join: Callable[..., Value], b: Builder, x: Value) -> Value:
    for _ in range(LANES.bit_length() - 1):
        x = join(b, *_zipped(b, x, x))
    return x


@instruction(VECTOR(VECTOR))
def sum_of_lanes(b: Builder, x: Value) -> Value:
    return _reduced(partial(_arithmetic, "fadd"), b, x)


@instruction(VECTOR(VECTOR))
def largest_lane(b: Builder, x: Value) -> Value:
    return _reduced(larger, b, x)


# Memory. Where a function takes a `count`, it touches no more values, and other lanes read as 0.


def _address(b: Builder, at: Value, index: Value, kind: Any) -> Value:
    return b.bitcast(b.gep(b.bitcast(at, kind.element.as_pointer()), [index]), kind.as_pointer())


def _either(b: Builder, test: Value, yes: Callable[[], Value], no: Callable[[], Value]) -> Value:
    """The value of one of two branches, of which the first is the likelier."""
    found = []
    with b.if_else(test, likely=True) as branches:
        for branch, emit in zip(branches, (yes, no), strict=True):
            with branch:
                found.append((emit(), b.block))
    if not isinstance(found[0][0].type, ir.VoidType):
        joined = b.phi(found[0][0].type)
        joined.incomings += found
        return joined
    return None


def _mask(b: Builder, count: Value, lanes: int) -> Value:
    numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
    return b.icmp_signed("<", numbers, _splat(b, b.trunc(count, I32), lanes))


def _masked(action: str, kind: Any) -> str:
    return f"masked.{action}.v{kind.count}{kind.element.intrinsic_name}.p0"


def _load(b: Builder, kind: Any, at: Value, index: Value, count: Value) -> Value:
    source, mask = _address(b, at, index, kind), _mask(b, count, kind.count)
    part = partial(_call, b, _masked("load", kind), kind, source, I32(2), mask, kind(None))
    is_whole = b.icmp_signed(">=", count, count.type(kind.count))
    return _either(b, is_whole, partial(b.load, source, align=2), part)


def _store(b: Builder, at: Value, index: Value, count: Value, x: Value) -> None:
    target, mask = _address(b, at, index, x.type), _mask(b, count, x.type.count)
    part = partial(_call, b, _masked("store", x.type), ir.VoidType(), x, target, I32(2), mask)
    is_whole = b.icmp_signed(">=", count, count.type(x.type.count))
    _either(b, is_whole, partial(b.store, x, target, align=2), part)


@instruction(POINTER(int64))
def pointer_to(b: Builder, address: Value) -> Value:
    return b.inttoptr(address, FLOAT.as_pointer())


@instruction(types.CPointer(int64)(POINTER))
def indices(b: Builder, at: Value) -> Value:
    """The same memory, as 64-bit integers."""
    return b.bitcast(at, ir.IntType(64).as_pointer())


@instruction(VECTOR(POINTER))
def get(b: Builder, at: Value) -> Value:
    return b.load(b.bitcast(at, FLOATS.as_pointer()), align=2)


@instruction(void(POINTER, VECTOR))
def put(b: Builder, at: Value, x: Value) -> None:
    b.store(x, b.bitcast(at, FLOATS.as_pointer()), align=2)


@instruction(WIDE(POINTER, int64, int64))
def load_wide(b: Builder, at: Value, index: Value, count: Value) -> Value:
    return _load(b, WIDE.llvm, at, index, count)


@instruction(void(POINTER, int64, int64, WIDE))
def store_wide(b: Builder, at: Value, index: Value, count: Value, x: Value) -> None:
    _store(b, at, index, count, x)


def _is(b: Builder, dtype: Value, number: int) -> Value:
    return b.icmp_signed("==", dtype, dtype.type(number))


@instruction(VECTOR(POINTER, int64, int64, int64))
def load_as(b: Builder, at: Value, dtype: Value, index: Value, count: Value) -> Value:
    """Values in fp32, bf16 or fp16, as fp32."""

    def widened() -> Value:
        x = _load(b, SHORTS, at, index, count)
        return _either(
            b,
            _is(b, dtype, BF16),
            lambda: b.bitcast(b.shl(b.zext(x, INTS), INTS(16)), FLOATS),
            lambda: b.fpext(b.bitcast(x, HALVES), FLOATS),
        )

    return _either(b, _is(b, dtype, FP32), partial(_load, b, FLOATS, at, index, count), widened)


def _as_bf16(b: Builder, x: Value) -> Value:
    if HAS_BF16 and IS_X86:
        return _call(b, "x86.avx512bf16.cvtneps2bf16.512", SHORTS, x)
    bits = b.bitcast(x, INTS)
    to_even = b.add(INTS(0x7FFF), b.and_(b.lshr(bits, INTS(16)), INTS(1)))
    rounded = b.select(b.fcmp_ordered("==", x, x), b.add(bits, to_even), INTS(-1))
    return b.trunc(b.lshr(rounded, INTS(16)), SHORTS)


def _as_integers(b: Builder, x: Value) -> Value:
    """Adding 1.5 * 2**23 rounds a small float, and leaves the integer in the lowest bits."""
    return b.bitcast(_arithmetic("fadd", b, x, FLOATS(1.5 * 2**23)), INTS)


@instruction(void(POINTER, int64, int64, int64, VECTOR))
def store_as(b: Builder, at: Value, dtype: Value, index: Value, count: Value, x: Value) -> None:
    """Write `x` in any of the four types, rounded to the nearest as in torch."""

    def as_other() -> Value:
        as_int16 = partial(b.trunc, _as_integers(b, x), SHORTS)
        as_fp16 = partial(b.bitcast, b.fptrunc(x, HALVES), SHORTS)
        return _either(b, _is(b, dtype, INT16), as_int16, as_fp16)

    with b.if_else(_is(b, dtype, FP32)) as (is_wide, is_narrow):
        with is_wide:
            _store(b, at, index, count, x)
        with is_narrow:
            narrow = _either(b, _is(b, dtype, BF16), partial(_as_bf16, b, x), as_other)
            _store(b, at, index, count, narrow)


@instruction(VECTOR(int64, VECTOR, VECTOR))
def paired(b: Builder, dtype: Value, low: Value, high: Value) -> Value:
    """Words that each hold a lane of `low` and of `high`, in bf16 or int16."""

    def joined(first: Value, second: Value) -> Value:
        return b.bitcast(b.or_(b.and_(first, INTS(0xFFFF)), b.shl(second, INTS(16))), FLOATS)

    def in_bf16() -> Value:
        rounded = (b.add(b.bitcast(x, INTS), INTS(0x8000)) for x in (low, high))
        return joined(*(b.lshr(bits, INTS(16)) for bits in rounded))

    def in_int16() -> Value:
        return joined(_as_integers(b, low), _as_integers(b, high))

    return _either(b, _is(b, dtype, BF16), in_bf16, in_int16)


@instruction(void(POINTER, int64, POINTER, int64))
def transpose_square(b: Builder, source: Value, stride: Value, to: Value, to_stride: Value) -> None:
    """Transpose LANES by LANES words, in registers."""
    rows = [get(b, b.gep(source, [b.mul(stride, stride.type(i))])) for i in range(LANES)]
    for _ in range(LANES.bit_length() - 1):
        halves = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
        rows = [row for pair in halves for row in _zipped(b, *pair)]
    for i, row in enumerate(rows):
        put(b, b.gep(to, [b.mul(to_stride, stride.type(i))]), row)


@instruction(void(POINTER))
def prefetch(b: Builder, at: Value) -> None:
    """Start to bring a line into the L2 cache. Any address is safe."""
    line = b.bitcast(at, cgutils.voidptr_t)
    _call(b, "prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))


@instruction(void(types.CPointer(int64)))
def call_at(b: Builder, at: Value) -> None:
    """Call the C function whose address is at `at`, with the five words that follow."""
    address, *arguments = (b.load(b.gep(at, [I32(n)])) for n in range(6))
    kind = ir.FunctionType(ir.VoidType(), [address.type] * 5)
    b.call(b.inttoptr(address, kind.as_pointer()), arguments)


@instruction(int64(int64))
def swap_float_mode(b: Builder, mode: Value) -> Value:
    """Set x86's floating-point control register, and return what it held."""
    if not IS_X86:
        return mode
    old, new = cgutils.alloca_once(b, I32), cgutils.alloca_once_value(b, b.trunc(mode, I32))
    for name, slot in (("stmxcsr", old), ("ldmxcsr", new)):
        _call(b, f"x86.sse.{name}", ir.VoidType(), b.bitcast(slot, cgutils.voidptr_t))
    return b.zext(b.load(old), mode.type)


# Tiles. A word is one fp32, or two bf16 or int16, whose two products go into one sum.


def _add_fp32(b: Builder, total: Value, x: Value, y: Value) -> Value:
    return _call(b, f"fma.v{LANES}f32", FLOATS, x, y, total)


def _add_bf16(b: Builder, total: Value, x: Value, y: Value) -> Value:
    if HAS_BF16:
        name = "x86.avx512bf16.dpbf16ps.512" if IS_X86 else "aarch64.neon.bfdot.v4f32.v16i8"
        kind = INTS if IS_X86 else ir.VectorType(ir.IntType(8), 16)
        return _call(b, name, FLOATS, total, b.bitcast(x, kind), b.bitcast(y, kind))
    for half, number in (("shl", 16), ("and_", -(2**16))):
        total = _add_fp32(b, total, *(_on_bits(half, b, v, I32(number)) for v in (x, y)))
    return total


def _add_int16(b: Builder, total: Value, x: Value, y: Value) -> Value:
    x, y = b.bitcast(x, PAIRS), b.bitcast(y, PAIRS)
    if IS_X86:  # LLVM joins this and the addition into one instruction, where the CPU has VNNI
        sums = _call(
            b, "x86.avx512.pmaddw.d.512" if LANES == 16 else "x86.avx2.pmadd.wd", INTS, x, y
        )
    else:
        each = b.mul(*(b.sext(v, ir.VectorType(I32, 2 * LANES)) for v in (x, y)))
        sums = b.add(*(_shuffle(b, each, each, range(n, 2 * LANES, 2)) for n in (0, 1)))
    return b.bitcast(b.add(b.bitcast(total, INTS), sums), FLOATS)


@instruction(TILE())
def zero_tile(b: Builder) -> Value:
    """TILE_ROWS by ACROSS vectors of sums, which LLVM keeps in registers."""
    return ir.ArrayType(FLOATS, TILE.count)(None)


@instruction(TILE(int64, TILE, POINTER, int64, int64, POINTER))
def add_outer_product(
    b: Builder, kind: Value, tile: Value, left: Value, stride: Value, rows: Value, right: Value
) -> Value:
    """One step of a matmul: a word of each of `rows` rows of `left`, times the words at `right`."""
    columns = [get(b, b.gep(right, [I32(j * LANES)])) for j in range(ACROSS)]

    def with_products(add: Callable[..., Value]) -> Value:
        sums = tile
        for i in range(TILE_ROWS):
            row = b.select(b.icmp_signed("<", rows.type(i), rows), rows.type(i), rows.type(0))
            word = _splat(b, b.load(b.gep(left, [b.mul(row, stride)]), align=2))
            for n, column in enumerate(columns, i * ACROSS):
                sums = b.insert_value(sums, add(b, b.extract_value(tile, n), word, column), n)
        return sums

    fp32, bf16, int16 = (partial(with_products, add) for add in (_add_fp32, _add_bf16, _add_int16))
    return _either(b, _is(b, kind, FP32), fp32, lambda: _either(b, _is(b, kind, BF16), bf16, int16))


@instruction(void(TILE, int64, boolean, POINTER, int64, boolean, VECTOR))
def put_tile(b: Builder, tile: Value, vectors: Value, is_int: Value, *target: Value) -> None:
    """Write or add `scale` times each row's first `vectors`. The rest are never computed."""
    out, stride, adds, scale = target
    for j in range(ACROSS):
        with b.if_then(b.icmp_signed("<", vectors.type(j), vectors)):
            for i in range(TILE_ROWS):
                x = b.extract_value(tile, i * ACROSS + j)
                x = b.select(is_int, b.sitofp(b.bitcast(x, INTS), FLOATS), x)
                at = b.gep(out, [b.add(b.mul(stride, stride.type(i)), stride.type(j * LANES))])
                put(b, at, _add_fp32(b, b.select(adds, get(b, at), FLOATS(0)), x, scale))
