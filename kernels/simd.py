"""Explicit vectors for Numba, for inner loops that must keep their sums in registers.

A vector is an LLVM vector of any length, which LLVM maps to whatever registers the CPU has.
`+ - * /` work on vectors, and on a vector and a number. Offsets count elements from the start of
an array's memory, and are not checked.

Numba's disk cache does not notice changes here: delete `kernels/__pycache__` after one.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import intp, njit, types, uint64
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
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def _shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, wanted: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(context.get_value_type(wanted), None)
    one = builder.insert_element(empty, context.cast(builder, value, kind, wanted.dtype), _I32(0))
    return _shuffle(builder, one, empty, [0] * wanted.lanes)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [a.type for a in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _address(context: Any, builder: Any, array: Any, args: Any, vector: Vector) -> Any:
    data = context.make_array(array)(context, builder, args[0]).data
    return builder.bitcast(
        builder.gep(data, [args[1]]), context.get_value_type(vector).as_pointer()
    )


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """The `lanes` (a constant) numbers from `offset` on."""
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
    """`lanes` (a constant) copies of `value`."""
    vector = Vector(types.unliteral(value), lanes.literal_value)
    return vector(value, lanes), lambda c, b, _, args: _as_vector(c, b, args[0], value, vector)


@intrinsic
def join(_: Any, a: Any, b: Any) -> Any:
    """Two vectors of one type, end to end."""
    joined = Vector(a.dtype, 2 * a.lanes)
    return joined(a, b), lambda _, b, __, args: _shuffle(b, args[0], args[1], range(joined.lanes))


def _lanewise(build: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    vector = next(kind for kind in reversed(operands) if isinstance(kind, Vector))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pairs = zip(args, operands, strict=True)
        return build(builder, *(_as_vector(context, builder, *pair, vector) for pair in pairs))

    return vector(*operands), emit


def _define(symbol: Any, on_floats: str, on_integers: str) -> None:
    def build(builder: Any, a: Any, b: Any) -> Any:
        if isinstance(a.type.element, ir.IntType):
            return getattr(builder, on_integers)(a, b)
        return getattr(builder, on_floats)(a, b, flags=("contract",))

    apply: Any = intrinsic(lambda _, a, b: _lanewise(build, (a, b)))

    @overload(symbol)
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda's signature
        return (lambda a, b: apply(a, b)) if Vector in (type(a), type(b)) else None


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", "sdiv")


@intrinsic
def where_less(_: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """`yes` in the lanes where a < b, else `no`. Numbers take the type of the last vector."""

    def build(builder: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
        whole = isinstance(a.type.element, ir.IntType)
        less = (builder.icmp_signed if whole else builder.fcmp_ordered)("<", a, b)
        return builder.select(less, yes, no)

    return _lanewise(build, (a, b, yes, no))


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    """Square roots of a float32 vector."""
    return _lanewise(lambda b, x: _call(b, f"llvm.sqrt.v{a.lanes}f32", x.type, x), (a,))


@intrinsic
def total(_: Any, a: Any) -> Any:
    """The sum of a float32 vector's lanes."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        name, zero = f"llvm.vector.reduce.fadd.v{a.lanes}f32", ir.FloatType()(0)
        result = _call(builder, name, zero.type, zero, args[0])
        result.fastmath.add("reassoc")
        return result

    return a.dtype(a), emit


def _by_register(builder: Any, build: Callable[..., Any], native: int, *vectors: Any) -> Any:
    """`build` on each `native` lanes of the vectors."""
    if (lanes := vectors[0].type.count) <= native:
        return build(builder, *vectors)
    low, high = (
        _by_register(builder, build, native, *(_shuffle(builder, v, v, half) for v in vectors))
        for half in (range(lanes // 2), range(lanes // 2, lanes))
    )
    return _shuffle(builder, low, high, range(lanes))


def _dot_bytes(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    lanes = sums.type.count
    native = 16 if "+avx512vnni" in _FEATURES else 8 if "+avx2" in _FEATURES else lanes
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
        _call(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            builder.bitcast(address, cgutils.voidptr_t),
            _I32(0),
            _I32(3),
            _I32(1),
        )

    return types.none(array, types.intp), emit


@intrinsic(prefer_literal=True)
def look_up(_: Any, codes: Any, offset: Any, tables: Any, count: Any) -> Any:
    """sum_m tables[m, codes[offset + m]] over `count` (a constant) bytes, for (count, 256) tables.

    Written out as plain loads, which are faster than the gathers that LLVM would make of a loop.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        code, table = (
            context.make_array(t)(context, builder, args[i]).data
            for i, t in ((0, codes), (2, tables))
        )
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
def as_float(_: Any, a: Any) -> Any:
    """An int32 vector's values as float32."""
    floats = Vector(types.float32, a.lanes)
    return floats(a), lambda c, b, _, args: b.sitofp(args[0], c.get_value_type(floats))


@intrinsic
def exp2(_: Any, a: Any) -> Any:
    """2 ** a, to 1e-4 of it, with `a` held within 100 of zero."""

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
def pair_halves(_: Any, a: Any, b: Any) -> Any:
    """Two float32 vectors rounded to bfloat16, lane by lane in the halves of int32s."""
    pairs = Vector(types.int32, a.lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = context.get_value_type(pairs)
        low, high = (builder.add(builder.bitcast(v, bits), bits([2**15] * a.lanes)) for v in args)
        high = builder.and_(high, bits([-(2**16)] * a.lanes))
        return builder.or_(high, builder.lshr(low, bits([16] * a.lanes)))

    return pairs(a, b), emit


def _dot_halves(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return _by_register(builder, _dot_halves_16, 16, sums, a, b)


def _dot_halves_16(builder: Any, sums: Any, a: Any, b: Any) -> Any:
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
def _dot(_: Any, sums: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        build = _dot_bytes if sums.dtype == types.int32 else _dot_halves
        return build(builder, args[0], _as_vector(context, builder, args[1], a, b), args[2])

    return sums(sums, a, b), emit


@njit(inline="always")
def six_rows(zero: Any, rows: Any, row: int, start: int, stop: int, panel: Any, out: Any) -> None:
    """out (6, 64) = rows[row : row + 6, start:stop] @ panel[start:stop]; needs `NARROW_PRODUCTS`.

    Both hold int32s. If `zero` is an int32 they are four bytes each, unsigned in `rows`; if it is a
    float32, two bfloat16s. The sums fill 24 of the 32 registers.
    """
    s0 = s1 = s2 = s3 = s4 = s5 = full(zero, 64)
    r0, r1, r2 = rows[row], rows[row + 1], rows[row + 2]
    r3, r4, r5 = rows[row + 3], rows[row + 4], rows[row + 5]
    for k in range(uint64(start), uint64(stop)):
        v = load(panel, intp(k) * 64, 64)
        s0, s1, s2 = _dot(s0, r0[k], v), _dot(s1, r1[k], v), _dot(s2, r2[k], v)
        s3, s4, s5 = _dot(s3, r3[k], v), _dot(s4, r4[k], v), _dot(s5, r5[k], v)
    store(out, 0, s0)
    store(out, 64, s1)
    store(out, 128, s2)
    store(out, 192, s3)
    store(out, 256, s4)
    store(out, 320, s5)


@intrinsic(prefer_literal=True)
def extreme(_: Any, a: Any, greatest: Any) -> Any:
    """The least of a float32 vector's lanes or, if `greatest` (a constant), the greatest."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.{'fmax' if greatest.literal_value else 'fmin'}.v{a.lanes}f32"
        result = _call(builder, name, ir.FloatType(), args[0])
        result.fastmath.add("nnan")
        return result

    return a.dtype(a, greatest), emit
