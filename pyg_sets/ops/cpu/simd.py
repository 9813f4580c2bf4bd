"""Explicit SIMD vectors for Numba kernels, as wide as suits this processor's registers.

LLVM vectorises simple loops on its own, but will not hold a tile of a matrix product or a running
maximum with its index in registers. Offsets count entries from the start of a C-contiguous array.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()

# Eight vectors and their operands must fit the registers: two each with AVX-512 or NEON, one
# with AVX2.
VECTOR_BYTES = 128 if "+avx512f" in _FEATURES else 32

_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    """``count`` numbers of one type, held in registers."""

    def __init__(self, dtype: Any, count: int | None = None) -> None:
        self.dtype = dtype
        self.count = count or VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        entry = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(entry, vector.count))


def _splat(builder: Any, value: Any, count: int) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, count), None)
    first = builder.insert_element(blank, value, _I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, count), None))


def _first(builder: Any, n: Any, count: int) -> Any:
    """The mask of lanes below ``n``."""
    n = builder.trunc(
        builder.select(builder.icmp_signed("<", n, _I64(count)), n, _I64(count)), _I32
    )
    lane = ir.Constant(ir.VectorType(_I32, count), list(range(count)))
    return builder.icmp_signed("<", lane, _splat(builder, n, count))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any, count: int) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(kind.dtype), count)
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _call(builder: Any, name: str, vector: Any, result: Any, args: list[Any]) -> Any:
    """Call the LLVM intrinsic ``name``, whose ``{}`` stands for the type ``vector``."""
    name = name.format(f"v{vector.count}{vector.element.intrinsic_name}")
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _store_masked(builder: Any, value: Any, address: Any, mask: Any) -> None:
    args = [value, address, _I32(1), mask]
    _call(builder, "llvm.masked.store.{}.p0", value.type, ir.VoidType(), args)


@intrinsic
def lanes(_: Any, array: Any) -> Any:
    """How many entries of ``array`` one vector holds."""
    return types.int64(array), lambda *_: _I64(Vector(array.dtype).count)


@intrinsic
def full(_: Any, array: Any, value: Any) -> Any:
    """A vector of the dtype of ``array``, with ``value`` in every lane."""
    vector = Vector(array.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _splat(builder, args[1], vector.count)

    return vector(array, array.dtype), emit


@intrinsic
def repeat(_: Any, array: Any, offset: Any) -> Any:
    """One entry of ``array`` in every lane."""
    vector = Vector(array.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return _splat(builder, builder.load(builder.gep(data, [args[1]])), vector.count)

    return vector(array, types.int64), emit


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """A whole vector of ``array``."""
    vector = Vector(array.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(
            _address(context, builder, array, args[0], args[1], vector.count), align=1
        )

    return vector(array, types.int64), emit


@intrinsic
def load_first(_: Any, array: Any, offset: Any, n: Any) -> Any:
    """At most ``n`` entries of ``array``; the other lanes are 0."""
    vector = Vector(array.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = _address(context, builder, array, args[0], args[1], vector.count)
        kind = context.get_value_type(vector)
        operands = [address, _I32(1), _first(builder, args[2], vector.count), kind(None)]
        return _call(builder, "llvm.masked.load.{}.p0", kind, kind, operands)

    return vector(array, types.int64, types.int64), emit


@intrinsic
def store_first(_: Any, array: Any, offset: Any, n: Any, vector: Any) -> Any:
    """Write at most ``n`` lanes to ``array``."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _address(context, builder, array, args[0], args[1], vector.count)
        whole = builder.icmp_signed(">=", args[2], _I64(vector.count))
        with builder.if_else(whole, likely=True) as (then, otherwise):
            with then:  # Masked stores are slow on some processors.
                builder.store(args[3], address, align=1)
            with otherwise:
                _store_masked(builder, args[3], address, _first(builder, args[2], vector.count))

    return types.void(array, types.int64, types.int64, Vector(array.dtype)), emit


@intrinsic
def add_to(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Add a whole vector to ``array``, whose dtype may be wider."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _address(context, builder, array, args[0], args[1], vector.count)
        total = builder.load(address, align=1)
        term = args[2] if array.dtype == vector.dtype else builder.fpext(args[2], total.type)
        builder.store(builder.fadd(total, term), address, align=1)

    return types.void(array, types.int64, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask for a vector of ``array`` ahead of its use. The offset may lie past the end."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        start = builder.bitcast(
            _address(context, builder, array, args[0], args[1], 1), cgutils.voidptr_t
        )
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        for line in range(0, VECTOR_BYTES, 64):
            builder.call(function, [builder.gep(start, [_I64(line)]), _I32(0), _I32(2), _I32(1)])

    return types.void(array, types.int64), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _call(builder, "llvm.fmuladd.{}", args[0].type, args[0].type, list(args))

    return a(a, a, a), emit


@intrinsic
def where_positive(_: Any, gate: Any, a: Any, b: Any) -> Any:
    """``a`` in the lanes where ``gate > 0``, else ``b``."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[0].type(None)), *args[1:])

    return a(a, a, a), emit


@intrinsic
def no_winners(_: Any, best: Any) -> Any:
    """The start of a search by :func:`challenge`: −1 for each lane of ``best``."""
    rows = Vector(types.int32, best.count)
    return rows(best), lambda _, builder, *rest: _splat(builder, _I32(-1), best.count)


@intrinsic
def challenge(_: Any, best: Any, rows: Any, value: Any, row: Any) -> Any:
    """``best`` and its ``rows`` after ``value`` from ``row``. Ties and a first NaN stay."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        old, old_rows, new, new_row = args
        wins = builder.and_(
            builder.fcmp_unordered(">", new, old), builder.fcmp_ordered("ord", old, old)
        )
        results = [
            builder.select(wins, new, old),
            builder.select(wins, _splat(builder, new_row, best.count), old_rows),
        ]
        return context.make_tuple(builder, signature.return_type, results)

    return types.Tuple([best, rows])(best, rows, best, types.int32), emit


@intrinsic
def store_winners(_: Any, array: Any, offset: Any, n: Any, rows: Any, base: Any) -> Any:
    """Write ``base + rows`` as int64, in those of the first ``n`` lanes that have a row."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _address(context, builder, array, args[0], args[1], rows.count)
        found = builder.icmp_signed(">=", args[3], args[3].type(None))
        wide = builder.sext(args[3], ir.VectorType(_I64, rows.count))
        value = builder.add(wide, _splat(builder, args[4], rows.count))
        mask = builder.and_(found, _first(builder, args[2], rows.count))
        _store_masked(builder, value, address, mask)

    return types.void(array, types.int64, types.int64, rows, types.int64), emit


def _define(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda _, builder, __, args: getattr(builder, instruction)(*args)

    @overload(function, jit_options={"forceinline": True})
    def on_vectors(a, b):  # type: ignore[no-untyped-def]  # Numba compares the signatures.
        return (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
