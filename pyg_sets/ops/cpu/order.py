"""The canonical order of each set."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.tiles import helper, inlined

# Keys are clipped to this, with NaN at the top, so that any two have a finite difference.
KEY_LIMIT = 1e300
# Odd, so that multiplying by it permutes the numbers below any power of two.
MIXER = 0x2C1B3C6D

_MAX_BINS = 4096
_FEW = 12
_MOST_RANGES = 4


@cache
def axis_weights(dim: int) -> np.ndarray:
    """Roots of 1, 2, 3, 5, 6, 7...: no two points of a grid have the same weighted sum."""
    square_free = (
        number
        for number in range(1, 2 * dim + 1)
        if all(number % (root * root) for root in range(2, math.isqrt(number) + 1))
    )
    return np.sqrt(np.fromiter(square_free, np.float64, dim))


def canonical_order(pos: Tensor, features: Tensor, ptr: Tensor) -> Tensor:
    order, work = buffers.empty((pos.size(0),), torch.int64), 30 * pos.size(0)
    bounds, weights, parts = ptr.numpy(), axis_weights(pos.size(1)), buffers.shares(work)
    if len(bounds) == 2 and parts > 1:  # One set: each thread has room for it, and sorts a range.
        parts = min(parts, _MOST_RANGES)
        with np.errstate(all="ignore"):
            keys = np.sort(np.nan_to_num(pos.detach().numpy()[:: len(pos) // 1021 + 1] @ weights))
        pivots = keys[buffers.even_cuts(len(keys), parts)[1:-1]]
        cuts, homes = bounds[:0], np.arange(parts + 1) * len(pos)
    else:
        cuts, pivots = buffers.segment_cuts(bounds, parts), weights[:0]
        homes = bounds[cuts]
    memory = sort_memory(homes[-1])
    _order(pos, features, weights, bounds, cuts, pivots, homes, *memory, order, work=work)
    return order


@inlined
def clip(key: float) -> float:
    key = key if key < KEY_LIMIT else KEY_LIMIT
    return key if key > -KEY_LIMIT else -KEY_LIMIT


def sort_memory(total: int) -> tuple[np.ndarray, np.ndarray]:
    """Room to sort ``total`` rows, which fills several times faster than Numba's own arrays."""
    if total < 1 << 16:
        return np.empty((2, total), np.float64), np.empty((2, total), np.int32)
    keys, rows = (buffers.empty((2, total), dtype) for dtype in (torch.float64, torch.int32))
    return keys.numpy(), rows.numpy()


@helper
def sort_space(all_keys: Any, all_rows: Any, start: int, stop: int) -> Any:
    """One thread's share of :func:`sort_memory`: keys, rows and the rest for :func:`distribute`."""
    ends, stack = np.empty(_MAX_BINS, np.int32), np.empty(stop - start + 2, np.int32)
    spares = all_keys[1, start:stop], all_rows[1, start:stop], ends, stack
    return all_keys[0, start:stop], all_rows[0, start:stop], spares


@helper
def distribute(
    keys: Any, rows: Any, start: int, stop: int, slack: int, fineness: int, space: Any
) -> None:
    """Sort ``keys[start:stop]`` and ``rows`` stably, to within ``slack`` places.

    Keys are dealt into bins by value, ``fineness`` bins to ``slack`` keys. Crowded bins are dealt
    again over their own range, so that outliers cost another pass and spoil nothing.
    """
    spare_keys, spare_rows, ends, stack = space
    stack[0], stack[1] = start, stop
    top = 2 if stop - start > slack else 0
    while top:
        top -= 2
        first, last = np.uint64(stack[top]), np.uint64(stack[top + 1])
        low = high = keys[first]
        for i in range(first, last):
            key = spare_keys[i] = keys[i]
            spare_rows[i] = rows[i]
            low = key if key < low else low
            high = key if key > high else high
        if low == high:
            continue
        bins: Any = fineness * np.int64(last - first) // slack
        bins = bins if bins < _MAX_BINS else _MAX_BINS
        boost = 1.0 if high - low > 1e-200 else 1e200  # Or the scale could overflow.
        scale = (bins - 0.5) / ((high - low) * boost)
        for b in range(bins):
            ends[b] = 0
        for i in range(first, last):
            ends[np.uint32((spare_keys[i] - low) * boost * scale)] += 1
        place = np.int64(first)
        for b in range(bins):
            count = ends[b]
            ends[b] = place
            if count > slack:
                stack[top], stack[top + 1] = place, place + count
                top += 2
            place += count
        for i in range(first, last):
            key = spare_keys[i]
            slot = np.uint32((key - low) * boost * scale)
            to = np.uint32(ends[slot])
            ends[slot] = to + 1
            keys[to], rows[to] = key, spare_rows[i]


@inlined
def _shuffle(rank: int, size: int, bits: int) -> int:
    """A fixed permutation below ``size``: mix ``bits`` bits until the result is in range."""
    mask, shift = (1 << bits) - 1, (bits + 1) >> 1
    while True:
        for _ in range(3):
            rank = (rank * MIXER) & mask
            rank ^= rank >> shift
        if rank < size:
            return rank


@helper
def order_sets(
    pos: Any,
    features: Any,
    weights: Any,
    ptr: Any,
    first: int,
    last: int,
    low: float,
    high: float,
    memory: Any,
    order: Any,
) -> None:
    """Place the rows of sets ``first:last`` whose keys are at least ``low`` and under ``high``."""
    dim = pos.shape[1]
    keys, rows, space = memory
    runs = np.empty(2 * len(rows) + 3, np.int32)
    for s in range(first, last):
        base, size = ptr[s], ptr[s + 1] - ptr[s]
        count = below = 0
        for i in range(size):
            key = 0.0
            for axis in range(dim):
                key += weights[axis] * pos[base + i, axis]
            key = clip(key)
            keys[count], rows[count] = key, i
            count += (key >= low) & (key < high)
            below += key < low

        # Each run of rows that tie so far is sorted by the next column.
        runs[0], runs[1], runs[2] = 0, count, -1
        top = 3
        while top:
            top -= 3
            start, stop, column = np.int64(runs[top]), np.int64(runs[top + 1]), runs[top + 2]
            if column >= 0:
                for i in range(start, stop):
                    row = base + rows[i]
                    value = pos[row, column] if column < dim else features[row, column - dim]
                    keys[i] = clip(np.float64(value))
            distribute(keys, rows, start, stop, np.int64(_FEW), np.int64(2 * _FEW), space)
            for i in range(start + 1, stop):
                key, moved, j = keys[i], rows[i], i
                while j > start and keys[j - 1] > key:
                    keys[j], rows[j] = keys[j - 1], rows[j - 1]
                    j -= 1
                keys[j], rows[j] = key, moved
            if column + 1 < dim + features.shape[1]:
                for i in range(start + 1, stop + 1):
                    if i == stop or keys[i] != keys[i - 1]:
                        if i - start > 1:
                            runs[top], runs[top + 1], runs[top + 2] = start, i, column + 1
                            top += 3
                        start = np.int64(i)

        bits: Any = np.int64(0)
        while 1 << bits < size:
            bits += 1
        for rank in range(count):
            order[base + _shuffle(below + rank, size, bits)] = base + rows[rank]


@kernel()
def _order(
    pos: Any,
    features: Any,
    weights: Any,
    ptr: Any,
    cuts: Any,
    pivots: Any,
    homes: Any,
    keys: Any,
    rows: Any,
    order: Any,
) -> None:
    """A thread owns a run of whole sets or, in a single set, the keys between two ``pivots``."""
    for part in prange(len(homes) - 1):
        first, last = (cuts[part], cuts[part + 1]) if len(cuts) else (0, 1)
        low = pivots[np.int64(part) - 1] if 0 < part <= len(pivots) else -np.inf
        high = pivots[part] if part < len(pivots) else np.inf
        memory = sort_space(keys, rows, homes[part], homes[part + 1])
        order_sets(pos, features, weights, ptr, first, last, low, high, memory, order)
