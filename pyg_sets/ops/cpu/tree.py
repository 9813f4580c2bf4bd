"""A k-d tree over each set, in which a node has 16 children and a leaf 16 points.

One vector operation then measures the distance to all of a node's boxes or a leaf's points.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.lanes import LANES, greater, greatest, least, lesser, load
from pyg_sets.ops.cpu.order import clip, distribute, sort_memory, sort_space
from pyg_sets.ops.cpu.tiles import fill_tiles, helper, inlined

NO_ROW = 2**31 - 1
# A set has fewer than 2³¹ points, so its tree has no more levels than this.
MAX_DEPTH = 8

_PIECE = 4 * LANES**3


class Tree(NamedTuple):
    """The nodes of all sets. Leaves come first; ``high`` and ``child`` have no entries for them.

    Attributes:
        low: A tile per node: the points of a leaf, or the low corners of the children's boxes.
        high: The high corners.
        rows: Per lane, the row in its set of a point, or the lowest row below a child;
            ``NO_ROW`` in unused lanes.
        child: The first child of a node; the others follow it.
        roots: The root of each set, which is never a leaf.
    """

    low: Tensor
    high: Tensor
    rows: Tensor
    child: np.ndarray
    roots: np.ndarray


def build_tree(pos: Tensor, ptr: np.ndarray, largest: int, grain: int = LANES) -> Tree:
    """Points are left in any order within runs of ``grain``, which makes the build quicker."""
    leaves = (ptr[1:] - ptr[:-1] + (LANES - 1)) // LANES
    level = inner = np.maximum((leaves + (LANES - 1)) // LANES, 1)
    span = LANES * LANES
    while span < largest:
        level = np.where(level > 1, (level + (LANES - 1)) // LANES, 0)
        inner, span = inner + level, span * LANES
    leaf_ends, inner_ends = leaves.cumsum(), inner.cumsum()
    num_leaves, num_inner, dim = int(leaf_ends[-1]), int(inner_ends[-1]), pos.size(1)
    tree = Tree(
        low=buffers.empty(((num_leaves + num_inner) * dim * LANES,), pos.dtype),
        high=buffers.empty((num_inner * dim * LANES,), pos.dtype),
        rows=buffers.empty(((num_leaves + num_inner) * LANES,), torch.int32),
        child=np.empty(num_inner, np.int64),
        roots=inner_ends + (num_leaves - 1),
    )
    work = 10 * pos.size(0)
    cuts = buffers.segment_cuts(ptr, buffers.shares(work))
    firsts = leaf_ends - leaves, inner_ends - inner
    _fill(*arrange(pos, ptr, largest, grain), ptr, *firsts, cuts, *tree[:4], work=work)
    return tree


def arrange(pos: Tensor, ptr: np.ndarray, largest: int, grain: int) -> tuple[Tensor, Tensor]:
    """Points and their rows, moved so that each aligned run of 4ⁱ × ``grain`` is compact."""
    rows = torch.from_numpy(np.arange(pos.size(0), dtype=np.int64))
    if largest > _PIECE:
        # Pieces fit the cache and can be shared among threads. One pass cuts up to 16.
        piece = _PIECE if largest <= LANES * _PIECE else 4 * _PIECE
        pos, rows = _rearrange(pos, rows, ptr, piece)
        large = np.flatnonzero(ptr[1:] - ptr[:-1] > piece)
        inside = [np.arange(ptr[s] + piece, ptr[s + 1], piece) for s in large]
        ptr = np.sort(np.concatenate([ptr, *inside]))
    return _rearrange(pos, rows, ptr, grain) if largest > grain else (pos, rows)


def _rearrange(pos: Tensor, rows: Tensor, ptr: np.ndarray, grain: int) -> tuple[Tensor, Tensor]:
    moved = buffers.empty(pos.shape, pos.dtype), buffers.empty(rows.shape, rows.dtype)
    work = 30 * pos.size(0)
    cuts = buffers.segment_cuts(ptr, buffers.shares(work))
    _split(pos, rows, ptr, grain, cuts, *sort_memory(pos.size(0)), *moved, work=work)
    return moved


@inlined
def box_distances(
    low: Any, high: Any, node: int, inner: int, centres: Any, row: int, centre: Any
) -> Any:
    """Squared distances to a node's boxes. Rounding keeps each at most that to a point inside."""
    dim = centres.shape[1]
    i, j = node * dim * LANES, inner * dim * LANES
    x = outside(load(low, i), load(high, j), centre[0])
    y = outside(load(low, i + LANES), load(high, j + LANES), centre[1])
    z = outside(load(low, i + 2 * LANES), load(high, j + 2 * LANES), centre[2])
    total = x * x + y * y + z * z
    for axis in range(3, dim):
        at = centres[row, axis]
        x = greater(load(low, i + axis * LANES) - at, 0.0)
        x = x + lesser(load(high, j + axis * LANES) - at, 0.0)
        total = total + x * x
    return total


@inlined
def outside(low: Any, high: Any, at: Any) -> Any:
    """How far ``at`` lies outside each interval."""
    return greater(greater(low - at, at - high), 0.0)


@helper
def cut_across(
    pos: Any, base: int, keys: Any, rows: Any, start: int, stop: int, width: int, space: Any
) -> int:
    """Sort 16 or more ``rows`` into slabs of ``width`` along their widest axis, and return it."""
    best, widest = 0, -1.0
    for axis in range(pos.shape[1]):
        low, high = np.inf, -np.inf
        for i in range(start, stop, (stop - start) // 16):
            value = np.float64(pos[base + rows[i], axis])
            low = value if value < low else low
            high = value if value > high else high
        if high - low > widest:
            best, widest = axis, high - low
    for i in range(start, stop):
        keys[i] = clip(np.float64(pos[base + rows[i], best]))
    distribute(keys, rows, start, stop, width >> 2, np.int64(4), space)
    return best


@helper
def _split_sets(
    pos: Any,
    names: Any,
    ptr: Any,
    grain: int,
    first: int,
    last: int,
    all_keys: Any,
    all_rows: Any,
    new_pos: Any,
    new_names: Any,
) -> None:
    keys, rows, space = sort_space(all_keys, all_rows, ptr[first], ptr[last])
    stack = np.empty(4 * MAX_DEPTH * LANES, np.int32)
    for s in range(first, last):
        base, size = ptr[s], ptr[s + 1] - ptr[s]
        for i in range(size):
            rows[i] = i
        stack[0], stack[1] = 0, size
        top = 2 if size > grain else 0
        while top:
            top -= 2
            start, stop = np.int64(stack[top]), np.int64(stack[top + 1])
            # Up to 16 slabs save passes; the last cuts make only 4, which keeps leaves round.
            part = grain
            while part * (4 if part < 256 else 16) < stop - start:
                part *= 4 if part < 256 else 16
            cut_across(pos, base, keys, rows, start, stop, part, space)
            for i in range(start, stop, part):
                end = i + part if i + part < stop else stop
                if end - i > grain:
                    stack[top], stack[top + 1] = i, end
                    top += 2
        # Reading in order and writing to a few hundred runs misses the cache less than a gather.
        places = space[1]
        for i in range(size):
            places[np.uint32(rows[i])] = i
        for i in range(size):
            to, row = np.uint64(base + places[i]), np.uint64(base + i)
            new_names[to] = names[row]
            new_pos[to, 0], new_pos[to, 1], new_pos[to, 2] = pos[row, 0], pos[row, 1], pos[row, 2]
            for axis in range(3, pos.shape[1]):
                new_pos[to, axis] = pos[row, axis]


@kernel()
def _split(
    pos: Any,
    names: Any,
    ptr: Any,
    grain: int,
    cuts: Any,
    keys: Any,
    rows: Any,
    new_pos: Any,
    new_names: Any,
) -> None:
    """A thread owns a run of whole sets."""
    for part in prange(len(cuts) - 1):
        _split_sets(
            pos, names, ptr, grain, cuts[part], cuts[part + 1], keys, rows, new_pos, new_names
        )


@helper
def fill_set(
    pos: Any,
    order: Any,
    base: int,
    size: int,
    leaf: int,
    inner: int,
    low: Any,
    high: Any,
    rows: Any,
    child: Any,
) -> None:
    dim, num_leaves = pos.shape[1], len(rows) // LANES - len(child)
    count = (size + LANES - 1) // LANES
    for i in range(count * LANES):
        rows[leaf * LANES + i] = order[base + i] - base if i < size else NO_ROW
    fill_tiles(pos, base, size, low[leaf * dim * LANES :])

    below = leaf
    while True:
        parents = (count + LANES - 1) // LANES if count else 1
        for i in range(parents * LANES):
            parent, lane, node = inner + i // LANES, i % LANES, below + i
            child[parent] = node - lane
            lowest = least(load(rows, node * LANES)) if i < count else NO_ROW
            rows[(num_leaves + parent) * LANES + lane] = lowest
            for axis in range(dim):
                start, end = np.inf, -np.inf  # Boxes leave NaN out.
                if i < count:
                    lows = highs = load(low, (node * dim + axis) * LANES)
                    if node >= num_leaves:
                        highs = load(high, ((node - num_leaves) * dim + axis) * LANES)
                    start, end = least(lesser(lows, np.inf)), greatest(greater(highs, -np.inf))
                low[((num_leaves + parent) * dim + axis) * LANES + lane] = start
                high[(parent * dim + axis) * LANES + lane] = end
        if parents == 1:
            return
        below, inner, count = num_leaves + inner, inner + parents, parents


@kernel()
def _fill(
    pos: Any,
    order: Any,
    ptr: Any,
    leaves: Any,
    inners: Any,
    cuts: Any,
    low: Any,
    high: Any,
    rows: Any,
    child: Any,
) -> None:
    """A thread owns a run of whole sets, and fills each tree from the leaves up."""
    for part in prange(len(cuts) - 1):
        for s in range(cuts[part], cuts[part + 1]):
            size = ptr[s + 1] - ptr[s]
            fill_set(pos, order, ptr[s], size, leaves[s], inners[s], low, high, rows, child)
