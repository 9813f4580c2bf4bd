"""Sixteen numbers as one value inside Numba kernels.

LLVM does not vectorise a search by itself, since the loops stop early and append their hits. A
``Lanes`` value is an LLVM vector, which becomes whatever registers the processor has. ``+``,
``-`` and ``*`` work lane by lane, with a scalar allowed on the right, and are never fused or
reordered. A comparison gives an integer with one bit per lane.

Offsets count the items of a contiguous array, whatever its shape, and are not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

_INT32, _INT64, _BITS = ir.IntType(32), ir.IntType(64), ir.IntType(LANES)
_MASK = ir.VectorType(ir.IntType(1), LANES)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        item = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(item, LANES))


def _shuffle(builder: Any, value: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(value, value, ir.VectorType(_INT32, LANES)(list(lanes)))


def _broadcast(context: Any, builder: Any, value: Any, given: Any, kind: Lanes) -> Any:
    if isinstance(given, Lanes):
        return value
    item = context.cast(builder, value, given, kind.dtype)
    first = builder.insert_element(context.get_value_type(kind)(None), item, _INT32(0))
    return _shuffle(builder, first, [0] * LANES)


def _compare(builder: Any, kind: Lanes, symbol: str, left: Any, right: Any) -> Any:
    floats = isinstance(kind.dtype, types.Float)
    return (builder.fcmp_ordered if floats else builder.icmp_signed)(symbol, left, right)


def _mask(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, _BITS), _MASK)


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def _store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=4)


def _define(function: Callable[..., Any], name: str) -> None:
    arithmetic = name.isalpha()

    def result(left: Any, right: Any) -> Any:
        if isinstance(left, Lanes) and (right == left or isinstance(right, types.Number)):
            return left if arithmetic else types.int64
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = signature.args[0]
        right = _broadcast(context, builder, args[1], signature.args[1], kind)
        if arithmetic:
            prefix = "f" if isinstance(kind.dtype, types.Float) else ""
            return getattr(builder, prefix + name)(args[0], right)
        mask = _compare(builder, kind, name, args[0], right)
        return builder.zext(builder.bitcast(mask, _BITS), _INT64)

    type_callable(function)(lambda context: result)
    lower_builtin(function, Lanes, Lanes)(lower)
    lower_builtin(function, Lanes, types.Number)(lower)


for _function, _name in [
    (operator.add, "add"),
    (operator.sub, "sub"),
    (operator.mul, "mul"),
    (operator.lt, "<"),
    (operator.le, "<="),
    (operator.eq, "=="),
    (operator.gt, ">"),
]:
    _define(_function, _name)


@intrinsic
def splat(typing: Any, like: Any, value: Any) -> Any:
    """``value`` in every lane, in the dtype of the array ``like``."""
    kind = Lanes(like.dtype)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(context, builder, args[1], value, kind)

    return kind(like, value), lower


@intrinsic
def lane_numbers(typing: Any) -> Any:
    """0 to 15, as int32."""
    numbers = ir.VectorType(_INT32, LANES)(list(range(LANES)))
    return Lanes(types.int32)(), lambda *_: numbers


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = context.get_value_type(signature.return_type).as_pointer()
        address = _address(context, builder, array, *args)
        return builder.load(builder.bitcast(address, pointer), align=4)

    return Lanes(array.dtype)(array, types.int64), lower


@intrinsic
def store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write all lanes. Integers are widened to the array's dtype."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = args[2]
        if value.dtype != array.dtype:
            lanes = builder.sext(lanes, context.get_value_type(Lanes(array.dtype)))
        _store(builder, lanes, _address(context, builder, array, *args[:2]))

    return types.void(array, types.int64, value), lower


@intrinsic
def append(typing: Any, array: Any, offset: Any, bits: Any, value: Any) -> Any:
    """Write the lanes in ``bits`` side by side and return their end. May overwrite 16 items."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, array, *args[:2])
        bits, lanes = args[2:]
        count = builder.ctpop(bits)
        if value.dtype.bitwidth == 32 and "+avx512f" in context.codegen().magic_tuple()[2]:
            words = ir.VectorType(_INT32, LANES)
            kind = ir.FunctionType(words, [words, words, _MASK])
            name = "llvm.x86.avx512.mask.compress.v16i32"
            compress = cgutils.get_or_insert_function(builder.module, kind, name)
            lanes = builder.bitcast(lanes, words)
            _store(builder, builder.call(compress, [lanes, lanes, _mask(builder, bits)]), address)
        else:
            left = cgutils.alloca_once_value(builder, bits)
            with cgutils.for_range(builder, count) as loop:
                bits = builder.load(left)
                item = builder.extract_element(lanes, builder.cttz(bits, cgutils.true_bit))
                builder.store(item, builder.gep(address, [loop.index]))
                builder.store(builder.and_(bits, builder.sub(bits, _INT64(1))), left)
        return builder.add(args[1], count)

    return types.int64(array, types.int64, types.int64, Lanes(array.dtype)), lower


@intrinsic
def where(typing: Any, bits: Any, chosen: Any, other: Any) -> Any:
    """Lanes of ``chosen`` where ``bits`` is set, else of ``other``. One may be a scalar."""
    kind = chosen if isinstance(chosen, Lanes) else other

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sides = [_broadcast(context, builder, args[i], signature.args[i], kind) for i in (1, 2)]
        return builder.select(_mask(builder, args[0]), *sides)

    return kind(types.int64, chosen, other), lower


def _extremes(symbol: str) -> tuple[Any, Any]:
    def pick(builder: Any, kind: Lanes, left: Any, right: Any) -> Any:
        return builder.select(_compare(builder, kind, symbol, left, right), left, right)

    def pairwise(typing: Any, left: Any, right: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return pick(builder, left, args[0], _broadcast(context, builder, args[1], right, left))

        return left(left, right), lower

    def across(typing: Any, value: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            lanes = args[0]
            for step in (8, 4, 2, 1):
                partners = _shuffle(builder, lanes, (lane ^ step for lane in range(LANES)))
                lanes = pick(builder, value, lanes, partners)
            return builder.extract_element(lanes, _INT32(0))

        return value.dtype(value), lower

    return intrinsic(pairwise), intrinsic(across)


# Lane by lane (a NaN on the left gives the right), and across the lanes (none may be NaN).
lesser, least = _extremes("<")
greater, greatest = _extremes(">")


@intrinsic
def first_lane(typing: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.int64), lower
