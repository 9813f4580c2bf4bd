"""Sums and maxima over segments of rows, and their gradients.

Segment ``s`` is rows ``ptr[s]:ptr[s + 1]``, read through ``order`` unless that is empty. A thread
owns a run of whole segments, and walks each in blocks that stay in the cache while it takes one
vector of channels after another.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.simd import (
    add_to,
    challenge,
    full,
    lanes,
    load_first,
    no_winners,
    prefetch,
    store_first,
    store_winners,
)
from pyg_sets.ops.cpu.simd_math import exp2_to_smallest
from pyg_sets.ops.cpu.tiles import inlined
from pyg_sets.ops.library import operator

# What to apply to each row's offset from its segment's centre.
PLAIN, SQUARE, EXP = range(3)

_BITS = np.log2(np.e)
_BLOCK = 32
# Torch copies each row by a call, which costs more than a row of fewer numbers than this.
_NARROW = 16
_IN_PLACE = np.empty(0, np.int64)


@inlined
def _applied(function: int, x: Any, at: int, n: int, centre: Any) -> Any:
    offset = load_first(x, at, n) - centre
    if function == EXP:
        return exp2_to_smallest(offset * full(x, _BITS))
    return offset * offset if function == SQUARE else offset


@kernel()
def _sum(x: Any, centres: Any, function: int, ptr: Any, order: Any, cuts: Any, out: Any) -> None:
    width, step = x.shape[1], lanes(x)
    for part in prange(len(cuts) - 1):
        total = np.empty(width + step, np.float64)
        for s in range(cuts[part], cuts[part + 1]):
            long = ptr[s + 1] - ptr[s] > _BLOCK  # Then blocks add up in float64.
            for c in range(width + step if long else 0):
                total[c] = 0
            for start in range(ptr[s], max(ptr[s + 1], ptr[s] + 1), _BLOCK):
                for c in range(0, width, step):
                    centre = load_first(centres, s * width + c, width - c if len(centres) else 0)
                    partial = full(x, 0)
                    for r in range(start, min(start + _BLOCK, ptr[s + 1])):
                        at = (order[r] if len(order) else r) * width + c
                        prefetch(x, at + _BLOCK * width)
                        partial = partial + _applied(function, x, at, width - c, centre)
                    if long:
                        add_to(total, c, partial)
                    else:
                        store_first(out, s * width + c, width - c, partial)
            for c in range(width if long else 0):
                out[s, c] = total[c]


@kernel()
def _offset_rows(
    x: Any, centres: Any, scales: Any, function: int, ptr: Any, order: Any, cuts: Any, out: Any
) -> None:
    """Here a thread owns a run of rows, which may begin and end inside a segment."""
    width, step = x.shape[1], lanes(x)
    for part in prange(len(cuts) - 1):
        for s in range(len(ptr) - 1):
            end = min(ptr[s + 1], cuts[part + 1])
            for start in range(max(ptr[s], cuts[part]), end, _BLOCK):
                for c in range(0, width, step):
                    n, own = width - c, s * width + c
                    centre, scale = load_first(centres, own, n), load_first(scales, own, n)
                    for r in range(start, min(start + _BLOCK, end)):
                        at = (order[r] if len(order) else r) * width + c
                        prefetch(x, at + _BLOCK * width)
                        store_first(out, at, n, _applied(function, x, at, n, centre) * scale)


@kernel()
def _max(x: Any, ptr: Any, order: Any, sign: float, cuts: Any, out: Any, winners: Any) -> None:
    width, step = x.shape[1], lanes(x)
    for part in prange(len(cuts) - 1):
        flip = full(x, sign)
        for s in range(cuts[part], cuts[part + 1]):
            first, end = ptr[s], ptr[s + 1]
            for c in range(width):
                out[s, c] = -sign * np.inf if end > first else 0
                winners[s, c] = first if end > first else -1
            for start in range(first, end, _BLOCK):
                for c in range(0, width, step):
                    best = load_first(out, s * width + c, width - c) * flip
                    rows = no_winners(best)
                    for r in range(start, min(start + _BLOCK, end)):
                        row = order[r] if len(order) else r
                        prefetch(x, (row + _BLOCK) * width + c)
                        value = load_first(x, row * width + c, width - c) * flip
                        best, rows = challenge(best, rows, value, r - start)
                    store_first(out, s * width + c, width - c, best * flip)
                    store_winners(winners, s * width + c, width - c, rows, start)
            if len(order) and end > first:
                for c in range(width):
                    winners[s, c] = order[winners[s, c]]


@kernel()
def _to_winners(values: Any, winners: Any, ptr: Any, order: Any, cuts: Any, out: Any) -> None:
    width, step = out.shape[1], lanes(out)
    for part in prange(len(cuts) - 1):
        for s in range(cuts[part], cuts[part + 1]):
            for r in range(ptr[s], ptr[s + 1]):
                row = order[r] if len(order) else r
                for c in range(0, width, step):
                    store_first(out, row * width + c, width - c, full(out, 0))
            if ptr[s + 1] > ptr[s]:
                for c in range(width):
                    out[winners[s, c], c] = values[s, c]


@kernel()
def _add_to_winners(values: Any, winners: Any, cuts: Any, out: Any) -> None:
    """Segments may share rows, so here a thread owns a range of the channels."""
    for part in prange(len(cuts) - 1):
        for s in range(len(values)):
            for c in range(np.uint64(cuts[part]), np.uint64(cuts[part + 1])):
                out[np.uint64(winners[s, c]), c] += values[s, c]


@kernel()
def _take(table: Any, index: Any, out: Any) -> None:
    for row in prange(len(index)):
        for c in range(table.shape[1]):
            out[row, c] = table[np.uint64(index[row]), c]


@kernel()
def _put(rows: Any, index: Any, out: Any) -> None:
    width, step = out.shape[1], lanes(out)
    for row in prange(len(index)):
        for c in range(0, width, step):
            value = load_first(rows, np.int64(row) * width + c, width - c)
            store_first(out, index[row] * width + c, width - c, value)


def _order(order: Tensor | None) -> Any:
    return _IN_PLACE if order is None else order


def _sums(x: Tensor, centres: Tensor | None, function: int, ptr: np.ndarray, order: Any) -> Tensor:
    work, x = x.numel(), x.contiguous()
    bounds, pieces = buffers.split_long(ptr, work) or (ptr, None)
    rows = x.numpy(force=True)
    table = rows[:0] if centres is None else centres.contiguous().numpy(force=True)
    if centres is not None and pieces is not None:
        table = table.repeat(np.diff(pieces), 0)
    out = buffers.empty((len(bounds) - 1, x.size(1)), x.dtype)
    cuts = buffers.segment_cuts(bounds, buffers.shares(work))
    _sum(rows, table, function, bounds, _order(order), cuts, out, work=work)
    if pieces is None:
        return out
    joined = buffers.empty((len(ptr) - 1, x.size(1)), x.dtype)
    _sum(out, rows[:0], PLAIN, pieces, _IN_PLACE, buffers.segment_cuts(pieces, 1), joined, work=0)
    return joined


@operator(lambda x, ptr, order: x.new_empty(ptr.size(0) - 1, x.size(1)))
def segment_sum(x: Tensor, ptr: Tensor, order: Tensor | None) -> Tensor:
    """The sum of each segment."""
    return _sums(x, None, PLAIN, ptr.numpy(), order)


@operator(lambda x, centres, *_: centres.new_empty(centres.shape))
def offset_sums(
    x: Tensor, centres: Tensor, function: int, ptr: Tensor, order: Tensor | None
) -> Tensor:
    """Each segment's sum of ``function(x − centre)``. With ``EXP``, no offset may be positive."""
    return _sums(x, centres, function, ptr.numpy(), order)


@operator(lambda x, *_: x.new_empty(x.shape))
def offset_rows(
    x: Tensor, centres: Tensor, scales: Tensor, function: int, ptr: Tensor, order: Tensor | None
) -> Tensor:
    """``function(x − centre) · scale`` for each row."""
    out = buffers.empty(x.shape, x.dtype)
    cuts = buffers.even_cuts(len(x), buffers.shares(x.numel()))
    operands = x.contiguous(), centres.contiguous(), scales.contiguous(), function
    _offset_rows(*operands, ptr, _order(order), cuts, out, work=x.numel())
    return out


def find_maxima(
    run: Callable[[np.ndarray, np.ndarray, Tensor, Tensor], None],
    ptr: np.ndarray,
    width: int,
    dtype: torch.dtype,
    work: float,
    sign: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Have ``run(ptr, cuts, out, winners)`` fill in the maxima, long segments piece by piece."""
    parts = buffers.shares(work)
    split = buffers.split_long(ptr, work)
    bounds = ptr if split is None else split[0]
    out = buffers.empty((len(bounds) - 1, width), dtype)
    winners = buffers.empty(out.shape, torch.int64)
    run(bounds, buffers.segment_cuts(bounds, parts), out, winners)
    if split is None:
        return out, winners
    out, pieces = segment_max(out, torch.from_numpy(split[1]), None, sign)
    return out, winners.gather(0, pieces)


def fake_maxima(x: Tensor, ptr: Tensor, width: int) -> tuple[Tensor, Tensor]:
    shape = ptr.size(0) - 1, width
    return x.new_empty(shape), ptr.new_empty(shape)


@operator(lambda x, ptr, order, sign: fake_maxima(x, ptr, x.size(1)))
def segment_max(x: Tensor, ptr: Tensor, order: Tensor | None, sign: float) -> tuple[Tensor, Tensor]:
    """Each segment's maximum (minimum if ``sign`` is −1) and its row; 0 and −1 if empty."""

    def run(bounds: np.ndarray, cuts: np.ndarray, out: Tensor, winners: Tensor) -> None:
        _max(x.contiguous(), bounds, _order(order), sign, cuts, out, winners, work=x.numel())

    return find_maxima(run, ptr.numpy(), x.size(1), x.dtype, x.numel(), sign)


@operator(lambda values, winners, ptr, order, rows: values.new_empty(rows, values.size(1)))
def to_winners(
    values: Tensor, winners: Tensor, ptr: Tensor, order: Tensor | None, rows: int
) -> Tensor:
    """Zeros, but for each segment's ``values`` at its ``winners``."""
    out, bounds = buffers.empty((rows, values.size(1)), values.dtype), ptr.numpy()
    cuts = buffers.segment_cuts(bounds, buffers.shares(out.numel()))
    _to_winners(values.contiguous(), winners, bounds, _order(order), cuts, out, work=out.numel())
    return out


@operator(lambda values, winners, rows: values.new_empty(rows, values.size(1)))
def add_to_winners(values: Tensor, winners: Tensor, rows: int) -> Tensor:
    """:func:`to_winners` for segments that overlap, and none of which is empty."""
    out = buffers.empty((rows, values.size(1)), values.dtype).zero_()
    cuts = buffers.even_cuts(values.size(1), buffers.shares(values.numel()))
    _add_to_winners(values.contiguous(), winners, cuts, out, work=values.numel())
    return out


@operator(lambda table, index: table.new_empty(index.size(0), table.size(1)))
def take_rows(table: Tensor, index: Tensor) -> Tensor:
    """``table[index]``, for an ``index`` that is known to be in range."""
    out, table = buffers.empty((len(index), table.size(1)), table.dtype), table.contiguous()
    if table.size(1) >= _NARROW or len(index) < 4096:
        return torch.index_select(table.detach(), 0, index, out=out)
    _take(table, index.contiguous(), out, work=4 * len(index))
    return out


@operator(lambda parts, places: torch.cat(parts))
def put_rows(parts: list[Tensor], places: list[Tensor]) -> Tensor:
    """The rows of each part at its ``places``, which together name every row once."""
    out = buffers.empty((sum(map(len, parts)), parts[0].size(1)), parts[0].dtype)
    for part, index in zip(parts, places, strict=True):
        _put(part.contiguous(), index.contiguous(), out, work=part.numel())
    return out
