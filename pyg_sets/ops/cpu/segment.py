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
from pyg_sets.ops.library import operator

_BLOCK = 32
# Torch copies each row by a call, which costs more than a row of fewer numbers than this.
_NARROW = 16
_IN_PLACE = np.empty(0, np.int64)


@kernel()
def _sum(x: Any, ptr: Any, order: Any, cuts: Any, out: Any) -> None:
    width, step = x.shape[1], lanes(x)
    for part in prange(len(cuts) - 1):
        total = np.empty(width + step, np.float64)
        for s in range(cuts[part], cuts[part + 1]):
            long = ptr[s + 1] - ptr[s] > _BLOCK  # Then blocks add up in float64.
            if long:
                for c in range(width + step):
                    total[c] = 0
            for start in range(ptr[s], max(ptr[s + 1], ptr[s] + 1), _BLOCK):
                for c in range(0, width, step):
                    partial = full(x, 0)
                    for r in range(start, min(start + _BLOCK, ptr[s + 1])):
                        row = order[r] if len(order) else r
                        prefetch(x, (row + _BLOCK) * width + c)
                        partial = partial + load_first(x, row * width + c, width - c)
                    if long:
                        add_to(total, c, partial)
                    else:
                        store_first(out, s * width + c, width - c, partial)
            if long:
                for c in range(width):
                    out[s, c] = total[c]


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


def _order(order: Tensor | None) -> Any:
    return _IN_PLACE if order is None else order


def _run_sum(x: Tensor, ptr: np.ndarray, order: Tensor | None, parts: int) -> Tensor:
    out = buffers.empty((len(ptr) - 1, x.size(1)), x.dtype)
    _sum(x, ptr, _order(order), buffers.segment_cuts(ptr, parts), out, work=x.numel())
    return out


@operator(lambda x, ptr, order: x.new_empty(ptr.size(0) - 1, x.size(1)))
def segment_sum(x: Tensor, ptr: Tensor, order: Tensor | None) -> Tensor:
    """The sum of each segment."""
    x, bounds, parts = x.contiguous(), ptr.numpy(), buffers.shares(x.numel())
    split = buffers.split_long(bounds, x.numel())
    if split is None:
        return _run_sum(x, bounds, order, parts)
    return _run_sum(_run_sum(x, split[0], order, parts), split[1], None, 1)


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
