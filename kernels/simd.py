"""Explicit vectors for Numba, for inner loops that must keep their sums in registers.

A vector is an LLVM vector of any length, which LLVM maps to whatever registers the CPU has.
`+ - * /` work on vectors, and on a vector and a number. Offsets count elements from the start of
an array's memory, and are not checked.

Each `@intrinsic` is called by Numba while it compiles a kernel. It is given the types of the
arguments, and returns a signature with a function `emit` that writes the LLVM instructions.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))

#: 32-bit lanes in four registers: four such sums and their operands fill an AVX-512 core.
LANES = 64 if "+avx512f" in _FEATURES else 16

#: Whether the CPU multiplies both bytes and bfloat16s in 512-bit registers.
NARROW_PRODUCTS = {"+avx512vnni", "+avx512bf16"} <= _FEATURES

_I32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of `lanes` numbers of type `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def _shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """Pick these `lanes` of a and b, which are numbered end to end."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, wanted: Vector) -> Any:
    """Copy a number to every lane, and leave a vector as it is."""
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(context.get_value_type(wanted), None)
    one = builder.insert_element(empty, context.cast(builder, value, kind, wanted.dtype), _I32(0))
    return _shuffle(builder, one, empty, [0] * wanted.lanes)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call the LLVM intrinsic `name`, which returns the type `result`."""
    signature = ir.FunctionType(result, [a.type for a in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _address(context: Any, builder: Any, array: Any, args: Any, vector: Vector) -> Any:
    """Return a pointer to a `vector`, for `args` that start with an array and an offset."""
    data = context.make_array(array)(context, builder, args[0]).data
    element = builder.gep(data, [args[1]])
    return builder.bitcast(element, context.get_value_type(vector).as_pointer())


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Read `lanes` (a constant) numbers from `offset` on."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args, vector), align=1)

    return vector(array, types.intp, lanes), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` at `offset`. Floats are truncated into an array of integers."""
    stored = Vector(array.dtype, vector.lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        value = args[2]
        if stored != vector:
            whole = builder.fptosi(value, ir.VectorType(_I32, vector.lanes))
            value = builder.trunc(whole, context.get_value_type(stored))
        builder.store(value, _address(context, builder, array, args, stored), align=1)

    return types.none(array, types.intp, vector), emit


@intrinsic(prefer_literal=True)
def full(_: Any, value: Any, lanes: Any) -> Any:
    """Return `lanes` (a constant) copies of `value`."""
    vector = Vector(types.unliteral(value), lanes.literal_value)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _as_vector(context, builder, args[0], value, vector)

    return vector(value, lanes), emit


@intrinsic
def join(_: Any, a: Any, b: Any) -> Any:
    """Concatenate two vectors of one type."""
    joined = Vector(a.dtype, 2 * a.lanes)

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return _shuffle(builder, args[0], args[1], range(joined.lanes))

    return joined(a, b), emit


def _lanewise(build: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """Make an intrinsic of `build`. Numbers and the result take the type of the last vector."""
    vector = next(kind for kind in reversed(operands) if isinstance(kind, Vector))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pairs = zip(args, operands, strict=True)
        return build(builder, *(_as_vector(context, builder, *pair, vector) for pair in pairs))

    return vector(*operands), emit


def _define_operator(symbol: Any, on_floats: str, on_integers: str) -> None:
    """Let an operator work on vectors, by the LLVM instructions of these names."""

    def build(builder: Any, a: Any, b: Any) -> Any:
        if isinstance(a.type.element, ir.IntType):
            return getattr(builder, on_integers)(a, b)
        return getattr(builder, on_floats)(a, b, flags=("contract",))

    apply: Any = intrinsic(lambda _, a, b: _lanewise(build, (a, b)))

    @overload(symbol)
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda's signature
        return (lambda a, b: apply(a, b)) if Vector in (type(a), type(b)) else None


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "sdiv")


@intrinsic
def where_less(_: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """Take `yes` in the lanes where a < b, else `no`. Numbers take the type of the last vector."""

    def build(builder: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
        integers = isinstance(a.type.element, ir.IntType)
        compare = builder.icmp_signed if integers else builder.fcmp_ordered
        return builder.select(compare("<", a, b), yes, no)

    return _lanewise(build, (a, b, yes, no))


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    """Return the square roots of a float32 vector."""
    return _lanewise(lambda b, x: _call(b, f"llvm.sqrt.v{a.lanes}f32", x.type, x), (a,))


@intrinsic
def total(_: Any, a: Any) -> Any:
    """Return the sum of a float32 vector's lanes."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        zero = ir.FloatType()(0)
        result = _call(builder, f"llvm.vector.reduce.fadd.v{a.lanes}f32", zero.type, zero, args[0])
        result.fastmath.add("reassoc")
        return result

    return a.dtype(a), emit


def _by_register(builder: Any, build: Callable[..., Any], native: int, *vectors: Any) -> Any:
    """Apply `build` to the vectors in pieces of `native` lanes, which one register holds."""
    lanes = vectors[0].type.count
    if lanes <= native:
        return build(builder, *vectors)
    low, high = (
        _by_register(builder, build, native, *(_shuffle(builder, v, v, half) for v in vectors))
        for half in (range(lanes // 2), range(lanes // 2, lanes))
    )
    return _shuffle(builder, low, high, range(lanes))


def _dot_bytes(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    lanes = sums.type.count
    if "+avx512vnni" in _FEATURES:
        native = 16
    elif "+avx2" in _FEATURES:
        native = 8
    else:
        native = lanes
    if lanes > native:
        return _by_register(builder, _dot_bytes, native, sums, a, b)
    if "+avx512vnni" in _FEATURES:
        return _call(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, a, b)
    a, b = (builder.bitcast(v, ir.VectorType(ir.IntType(8), 4 * lanes)) for v in (a, b))
    if "+avx2" in _FEATURES:
        shorts = ir.VectorType(ir.IntType(16), 16)
        pairs = _call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, a, b)
        fours = _call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, shorts([1] * 16))
        return builder.add(sums, fours)
    products = builder.mul(*(builder.sext(v, ir.VectorType(_I32, 4 * lanes)) for v in (a, b)))
    for byte in range(4):
        sums = builder.add(sums, _shuffle(builder, products, products, range(byte, 4 * lanes, 4)))
    return sums


@intrinsic
def dot_bytes(_: Any, sums: Any, a: Any, b: Any) -> Any:
    """To each int32 lane of `sums`, add the dot product of a's and b's four bytes.

    Those of `a` are in 0..127, and those of `b` are signed.
    """
    return _lanewise(_dot_bytes, (sums, a, b))


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line at `offset`. Any offset is safe."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _address(context, builder, array, args, Vector(array.dtype, 1))
        pointer = builder.bitcast(address, cgutils.voidptr_t)
        # The three constants say: for reading, into every level of cache, as data.
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    return types.none(array, types.intp), emit


@intrinsic(prefer_literal=True)
def look_up(_: Any, codes: Any, offset: Any, tables: Any, count: Any) -> Any:
    """Return sum_m tables[m, codes[offset + m]], for (count, 256) tables and a constant `count`.

    It is unrolled into plain loads, which are faster than the gathers that LLVM makes of a loop.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        code = context.make_array(codes)(context, builder, args[0]).data
        table = context.make_array(tables)(context, builder, args[2]).data
        terms = []
        for m in range(count.literal_value):
            byte = builder.load(builder.gep(code, [builder.add(args[1], args[1].type(m))]))
            row = builder.gep(table, [_I32(256 * m)])
            terms.append(builder.load(builder.gep(row, [builder.zext(byte, args[1].type)])))
        for m in range(4, len(terms)):  # four independent chains
            terms[m % 4] = builder.fadd(terms[m % 4], terms[m])
        return builder.fadd(builder.fadd(*terms[:2]), builder.fadd(*terms[2:4]))

    return tables.dtype(codes, types.intp, tables, count), emit


@intrinsic
def widen(_: Any, a: Any) -> Any:
    """Convert a uint8 vector to int32."""
    wide = Vector(types.int32, a.lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.zext(args[0], context.get_value_type(wide))

    return wide(a), emit


def _pick(builder: Any, table: Any, places: Any) -> Any:
    if "+avx512f" in _FEATURES:
        return _call(builder, "llvm.x86.avx512.permvar.sf.512", table.type, table, places)
    if "+avx2" in _FEATURES:
        halves = [_shuffle(builder, table, table, range(first, first + 8)) for first in (0, 8)]

        def pick_eight(builder: Any, eight: Any) -> Any:
            low, high = (_call(builder, "llvm.x86.avx2.permps", t.type, t, eight) for t in halves)
            fourth_bit = builder.and_(eight, eight.type([8] * 8))
            return builder.select(
                builder.icmp_signed("==", fourth_bit, eight.type(None)), low, high
            )

        return _by_register(builder, pick_eight, 8, places)
    picked = ir.Constant(table.type, None)
    for lane in map(_I32, range(16)):
        place = builder.and_(builder.extract_element(places, lane), _I32(15))
        picked = builder.insert_element(picked, builder.extract_element(table, place), lane)
    return picked


@intrinsic
def pick(_: Any, table: Any, places: Any) -> Any:
    """Return table[places % 16], for 16 float32 values and 16 int32 places."""
    return table(table, places), lambda _, builder, __, args: _pick(builder, *args)


@intrinsic
def as_float(_: Any, a: Any) -> Any:
    """Convert an int32 vector to float32."""
    floats = Vector(types.float32, a.lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.sitofp(args[0], context.get_value_type(floats))

    return floats(a), emit


@intrinsic
def exp2(_: Any, a: Any) -> Any:
    """Return 2 ** a, with a relative error of 1e-4. `a` is first clamped to [-100, 100]."""

    def build(builder: Any, x: Any) -> Any:
        def each(value: float) -> Any:
            return x.type([value] * a.lanes)

        for order, limit in ((">", each(-100.0)), ("<", each(100.0))):
            x = builder.select(builder.fcmp_ordered(order, x, limit), x, limit)
        whole = _call(builder, f"llvm.rint.v{a.lanes}f32", x.type, x)
        part = builder.fsub(x, whole)
        power = each(0.05517167)  # a minimax cubic on [-0.5, 0.5]
        for term in (0.24261112, 0.69326099, 0.99992807):
            power = _call(builder, f"llvm.fmuladd.v{a.lanes}f32", x.type, power, part, each(term))
        bits = ir.VectorType(_I32, a.lanes)
        exponent = builder.shl(builder.fptosi(whole, bits), bits([23] * a.lanes))
        return builder.bitcast(builder.add(builder.bitcast(power, bits), exponent), x.type)

    return _lanewise(build, (a,))


@intrinsic
def pack_bfloat16(_: Any, a: Any, b: Any) -> Any:
    """Round two float32 vectors to bfloat16, and put a in the low halves of int32s, b above."""
    pairs = Vector(types.int32, a.lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = context.get_value_type(pairs)
        low, high = (builder.add(builder.bitcast(v, bits), bits([2**15] * a.lanes)) for v in args)
        high = builder.and_(high, bits([-(2**16)] * a.lanes))
        return builder.or_(high, builder.lshr(low, bits([16] * a.lanes)))

    return pairs(a, b), emit


def _dot_bfloat16(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return _by_register(builder, _dot_bfloat16_register, 16, sums, a, b)


def _dot_bfloat16_register(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    halves = (builder.bitcast(v, ir.VectorType(_BFloat(), 32)) for v in (a, b))
    return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *halves)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash("bfloat")


@intrinsic
def dot_packed(_: Any, sums: Any, a: Any, b: Any) -> Any:
    """To each lane of `sums`, add the dot product of the numbers packed in a's and b's int32s.

    They are four bytes if `sums` is int32, and two bfloat16s if it is float32. `a` is one int32
    for all lanes, and its bytes are unsigned. It needs `NARROW_PRODUCTS`.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        build = _dot_bytes if sums.dtype == types.int32 else _dot_bfloat16
        return build(builder, args[0], _as_vector(context, builder, args[1], a, b), args[2])

    return sums(sums, a, b), emit


@intrinsic(prefer_literal=True)
def extreme(_: Any, a: Any, greatest: Any) -> Any:
    """Return the least of a float32 vector's lanes or, if `greatest` (a constant), the greatest."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.{'fmax' if greatest.literal_value else 'fmin'}.v{a.lanes}f32"
        result = _call(builder, name, ir.FloatType(), args[0])
        result.fastmath.add("nnan")
        return result

    return a.dtype(a, greatest), emit
