"""A whole search of one small set in one call, where the steps' calls would cost more than they do.

The steps are those of the general kernels, so the results are the same.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.lanes import LANES
from pyg_sets.ops.cpu.neighbours import centre_edges, squared_radius
from pyg_sets.ops.cpu.order import axis_weights, order_sets, sort_space
from pyg_sets.ops.cpu.sample import scan_sets
from pyg_sets.ops.cpu.tiles import helper
from pyg_sets.ops.cpu.tree import fill_set
from pyg_sets.ops.cpu.tree_search import search_centres

# As many points as one node of a tree holds.
MOST_POINTS = LANES * LANES


def points(x: Tensor) -> np.ndarray | None:
    """``x`` as an array, if these kernels take it."""
    if type(x) is not Tensor or not x.is_cpu or x.dtype not in (torch.float32, torch.float64):
        return None
    shape = x.shape
    if len(shape) != 2 or not (0 < shape[0] <= MOST_POINTS and 3 <= shape[1] <= MOST_POINTS):
        return None
    return np.ascontiguousarray(x.numpy(force=True))


def farthest_points(pos: np.ndarray, count: int, random_start: bool) -> Tensor | None:
    """The sampled rows, or ``None`` if a coordinate is not finite or is huge."""
    start = int(torch.randint(2**62, ())) if random_start else 0
    rows = _sample.serial(pos, axis_weights(pos.shape[1]), count, start)
    return None if rows is None else torch.from_numpy(rows)


def edges(
    pos: np.ndarray,
    centres: np.ndarray | None,
    k: int,
    r: float | None,
    skip_self: bool,
    flip: bool,
) -> Tensor | None:
    """The edges, or ``None`` as above or if the two sides differ in kind."""
    if centres is None or pos.dtype != centres.dtype or pos.shape[1] != centres.shape[1]:
        return None
    reach, weights = squared_radius(r, pos.itemsize)[1], axis_weights(pos.shape[1])
    slots = min(k + skip_self, len(pos))
    found = _search.serial(pos, centres, weights, slots, r is not None, reach, skip_self, flip)
    return None if found is None else torch.from_numpy(found)


@helper
def _moderate(pos: Any) -> bool:
    fine = True
    for value in pos.ravel():
        fine &= abs(value) < 1e17
    return fine


@helper
def _bounds(size: int) -> Any:
    ptr = np.empty(2, np.int64)
    ptr[0], ptr[1] = 0, size
    return ptr


@helper
def _in_order(pos: Any, weights: Any) -> Any:
    size, dim = pos.shape
    zero, one = np.int64(0), np.int64(1)
    memory = sort_space(np.empty((2, size)), np.empty((2, size), np.int32), zero, size)
    order, moved, no_features = np.empty(size, np.int64), np.empty_like(pos), pos[:0].reshape(1, 0)
    order_sets(pos, no_features, weights, _bounds(size), zero, one, -np.inf, np.inf, memory, order)
    for row in range(size):
        for axis in range(dim):
            moved[row, axis] = pos[order[row], axis]
    return moved, order


@kernel()
def _sample(pos: Any, weights: Any, count: int, start: int) -> Any:
    if not _moderate(pos):
        return None
    pos, order = _in_order(pos, weights)
    chosen, starts, size = np.empty(count, np.int64), _bounds(start)[1:], len(pos)
    scan_sets(pos, _bounds(size), _bounds(count), starts, np.int64(0), np.int64(1), size, chosen)
    for i in range(count):
        chosen[i] = order[chosen[i]]
    return chosen


@kernel()
def _search(
    pos: Any,
    centres: Any,
    weights: Any,
    k: int,
    ball: bool,
    reach: float,
    skip_self: bool,
    flip: bool,
) -> Any:
    if not (_moderate(pos) and _moderate(centres)):
        return None
    pos, order = _in_order(pos, weights)
    (size, dim), total, zero = pos.shape, len(centres), np.int64(0)
    leaves, numbers = (size + LANES - 1) // LANES, np.arange(max(size, total))
    low, high = np.empty((leaves + 1) * dim * LANES, pos.dtype), np.empty(dim * LANES, pos.dtype)
    rows, child = np.empty((leaves + 1) * LANES, np.int32), np.empty(1, np.int64)
    fill_set(pos, numbers, zero, size, zero, zero, low, high, rows, child)
    index, count = np.empty((total, k), np.int64), np.empty(total, np.int64)
    search_centres(
        low, high, rows, child, _bounds(leaves)[1:], centres, numbers, _bounds(size),
        _bounds(total), ball, reach, zero, total, index, count,
    )  # fmt: skip
    end = 0
    for row in range(total):
        count[row] = max(count[row] - skip_self, 0)
        end += count[row]
    result, end = np.empty((2, end), np.int64), 0
    centre_row, source_row = result[1 if flip else 0], result[0 if flip else 1]
    for row in range(total):
        start, end = end, end + count[row]
        centre_edges(index, row, start, end, order, row, skip_self, centre_row, source_row)
    return result
