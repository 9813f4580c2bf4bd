"""What a softmax needs beyond plain SIMD: maxima, powers of 2 and transposes."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pyg_sets.ops.cpu.simd import _address, _call, _first, _splat, _store_masked

SQUARE = 8

_I32, _I64 = ir.IntType(32), ir.IntType(64)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a whole vector to ``array``."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _address(context, builder, array, args[0], args[1], vector.count)
        builder.store(args[2], address, align=1)

    return types.void(array, types.int64, vector), emit


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger in each lane; ``b`` where either is NaN."""
    return a(a, a), lambda _, builder, __, args: builder.select(
        builder.fcmp_ordered(">", *args), *args
    )


@intrinsic
def reciprocal(_: Any, a: Any) -> Any:
    """``1 / a``."""
    return a(a), lambda _, builder, __, args: builder.fdiv(args[0].type([1.0] * a.count), args[0])


@intrinsic
def lane_sum(_: Any, a: Any) -> Any:
    """The sum of all lanes."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        (x,) = args
        while x.type.count > 1:
            x = builder.fadd(*_halves(builder, x))
        return builder.extract_element(x, _I32(0))

    return a.dtype(a), emit


def _halves(builder: Any, x: Any) -> list[Any]:
    count = x.type.count // 2
    masks = (ir.VectorType(_I32, count)([*range(start, start + count)]) for start in (0, count))
    return [builder.shuffle_vector(x, x, mask) for mask in masks]


@intrinsic
def fma_half(_: Any, array: Any, offset: Any, b: Any, c: Any) -> Any:
    """``array[offset] * b + c`` in the first half of the lanes; the rest are 0."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        entry = builder.load(_address(context, builder, array, args[0], args[1], 1), align=1)
        factor = _splat(builder, builder.extract_element(entry, _I32(0)), b.count // 2)
        operands = [factor, *(_halves(builder, x)[0] for x in args[2:])]
        half = _call(builder, "llvm.fmuladd.{}", factor.type, factor.type, operands)
        order = ir.VectorType(_I32, b.count)([*range(b.count)])
        return builder.shuffle_vector(half, half.type(None), order)

    return b(array, types.int64, b, b), emit


def _series(terms: int) -> list[float]:
    """Taylor's polynomial for ``2**f``, highest power first."""
    return [math.log(2) ** n / math.factorial(n) for n in reversed(range(terms))]


def _power_of_2(floors: tuple[float, float], single: list[float]) -> Any:
    """``2**a`` for ``a ≤ 0``. NaN stays, and below the float32 or float64 floor it gives 0.

    ``single`` is a polynomial that gives ``2**f`` in float32 for ``|f| ≤ 0.5``.
    """

    def power(_: Any, a: Any) -> Any:
        bits = a.dtype.bitwidth
        mantissa, bias, floor = (23, 127, floors[0]) if bits == 32 else (52, 1023, floors[1])

        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            (x,) = args
            integers = ir.VectorType(ir.IntType(bits), a.count)

            def constant(value: float) -> Any:
                return x.type([value] * a.count)

            # Adding this rounds to an integer, and leaves its power's exponent in the low bits.
            magic = constant(1.5 * 2**mantissa + bias)
            shifted = builder.fadd(x, magic)
            fraction = builder.fsub(x, builder.fsub(shifted, magic))
            whole = builder.shl(builder.bitcast(shifted, integers), integers([mantissa] * a.count))
            out, *rest = map(constant, single if bits == 32 else _series(14))
            for term in rest:
                out = _call(builder, "llvm.fmuladd.{}", x.type, x.type, [out, fraction, term])
            out = builder.fmul(out, builder.bitcast(whole, x.type))
            return builder.select(builder.fcmp_ordered("<", x, constant(floor)), constant(0.0), out)

        return a(a), emit

    return intrinsic(power)


_FIT = np.polynomial.Chebyshev.interpolate(np.exp2, 5, [-0.5, 0.5])
# Powers too small to count beside 1 become 0, which keeps slow subnormals out of later products.
exp2 = _power_of_2((-80.0, -800.0), _FIT.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())
# For results that users see: exactly 1 at 0, and 0 only below the normal numbers.
exp2_to_smallest = _power_of_2((-126.0, -1022.0), _series(8))


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Interleaving the first half of the rows with the second, three times, transposes eight."""
    half, order = SQUARE // 2, ir.VectorType(_I32, SQUARE)
    masks = [order([start + i // 2 + i % 2 * SQUARE for i in range(SQUARE)]) for start in (0, half)]
    for _ in range(3):
        rows = [builder.shuffle_vector(*rows[i::half], mask) for i in range(half) for mask in masks]
    return rows


@intrinsic
def transpose_square(
    _: Any,
    source: Any,
    at: Any,
    source_pitch: Any,
    height: Any,
    width: Any,
    scale: Any,
    target: Any,
    to: Any,
    target_pitch: Any,
) -> Any:
    """Write the scaled transpose of the corner, 8 by 8 at most, of a matrix that is not empty."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        height, width, scale = args[3], args[4], _splat(builder, args[5], SQUARE)
        kind = scale.type

        def addresses(array_type: Any, matrix: Any, count: Any = None) -> list[Any]:
            """Rows past ``count`` repeat the last one."""
            (array, start, pitch), found = matrix, []
            for row in map(_I64, range(SQUARE)):
                if count is not None:
                    inside = builder.icmp_signed("<", row, count)
                    row = builder.select(inside, row, builder.sub(count, _I64(1)))
                offset = builder.add(start, builder.mul(row, pitch))
                found.append(_address(context, builder, array_type, array, offset, SQUARE))
            return found

        sides = (builder.icmp_signed(">=", side, _I64(SQUARE)) for side in (height, width))
        with builder.if_else(builder.and_(*sides), likely=True) as (whole, partial):
            with whole:
                rows = [builder.load(address, align=1) for address in addresses(source, args[:3])]
                columns = _transposed(builder, rows)
                for column, address in zip(columns, addresses(target, args[6:]), strict=True):
                    builder.store(builder.fmul(column, scale), address, align=1)
            with partial:
                rest = [_I32(1), _first(builder, width, SQUARE), kind(None)]
                rows = [
                    _call(builder, "llvm.masked.load.{}.p0", kind, kind, [address, *rest])
                    for address in addresses(source, args[:3], height)
                ]
                mask, targets = _first(builder, height, SQUARE), addresses(target, args[6:], width)
                # Backwards, so that the true last column overwrites those past it.
                for column, address in [*zip(_transposed(builder, rows), targets, strict=True)][
                    ::-1
                ]:
                    _store_masked(builder, builder.fmul(column, scale), address, mask)

    number = types.int64
    arguments = source, number, number, number, number, source.dtype, target, number, number
    return types.void(*arguments), emit
