"""Neighbour tables, and edge lists from them."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.grid import search_grid
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.lanes import LANES, append, lane_numbers
from pyg_sets.ops.cpu.tiles import distances, fill_tiles, helper, inlined, leading
from pyg_sets.ops.cpu.tree import arrange, build_tree
from pyg_sets.ops.cpu.tree_search import search_tree

# Up to this many points in a set, a scan that stops at the k-th hit beats a tree.
SCAN_LIMIT = 4096
# A scan of a large set still wins for this few centres, which do not repay building a tree.
FEW_CENTRES = 256


def neighbours(
    pos: Tensor,
    centres: Tensor,
    ptr: Tensor,
    centre_ptr: Tensor,
    k: int,
    r: float | None,
    largest: int,
) -> tuple[Tensor, Tensor]:
    """The first ``k`` rows within ``r`` of each centre or, without ``r``, the ``k`` nearest."""
    bounds, centre_bounds, total = ptr.numpy(), centre_ptr.numpy(), centres.size(0)
    table = buffers.empty((total, k), torch.int64), buffers.empty((total,), torch.int64)
    if total == 0:
        return table
    squared, reach = squared_radius(r, pos.element_size())
    most = int(np.diff(centre_bounds).max()) if largest > SCAN_LIMIT else 0
    if r is not None and most <= FEW_CENTRES:
        work = total * (4 * k + largest // 4)
        cuts = buffers.even_cuts(total, buffers.shares(work))
        _scan(pos, centres, bounds, centre_bounds, squared, cuts, *table, work=work)
        return table
    if r is not None and len(bounds) == 2 and search_grid(pos, centres, r, squared, *table):
        return table
    # Balls span several leaves, so they gain less from round ones than the last cuts cost.
    tree = build_tree(pos, bounds, largest, LANES if r is None else 4 * LANES)
    # Centres that follow each other in space find the tree's nodes in the cache.
    visits = arrange(centres, centre_bounds, most, LANES * LANES)
    work = total * (k + 10) * 40
    cuts = buffers.even_cuts(total, buffers.shares(work))
    search_tree(
        *tree, *visits, bounds, centre_bounds, r is not None, reach, cuts, *table, work=work
    )
    return table


@lru_cache
def squared_radius(r: float | None, itemsize: int) -> tuple[Any, Any]:
    """``r²`` in the points' dtype, and the largest squared distance that counts as below it."""
    number = np.float32 if itemsize == 4 else np.float64
    squared = number(np.inf if r is None or r * r > float(np.finfo(number).max) else r * r)
    return squared, squared if r is None else np.nextafter(squared, number(-1))


@helper
def _scan_centres(
    pos: Any,
    centres: Any,
    ptr: Any,
    centre_ptr: Any,
    squared: float,
    first: int,
    last: int,
    index: Any,
    count: Any,
) -> None:
    dim, k = pos.shape[1], index.shape[1]
    hits = np.empty(k + LANES, np.int32)
    for s in range(len(ptr) - 1):
        start = centre_ptr[s] if centre_ptr[s] > first else first
        stop = centre_ptr[s + 1] if centre_ptr[s + 1] < last else last
        if start >= stop:
            continue
        base, size = ptr[s], ptr[s + 1] - ptr[s]
        tiles = np.empty((size + LANES) * dim, pos.dtype)
        fill_tiles(pos, base, size, tiles)
        for row in range(start, stop):
            centre, found = leading(centres, row), np.int64(0)
            for i in range(0, size, LANES):
                inside = distances(tiles, i * dim, centres, row, centre) < squared
                found = append(hits, found, inside, lane_numbers() + i)
                if found >= k:
                    found = k
                    break
            count[row] = found
            spare = base + hits[0] if found else 0
            for slot in range(k):
                index[row, slot] = base + hits[slot] if slot < found else spare


@kernel()
def _scan(
    pos: Any,
    centres: Any,
    ptr: Any,
    centre_ptr: Any,
    squared: float,
    cuts: Any,
    index: Any,
    count: Any,
) -> None:
    """A thread owns a run of centres, and makes its own tiles of their sets."""
    for part in prange(len(cuts) - 1):
        first, last = cuts[part], cuts[part + 1]
        _scan_centres(pos, centres, ptr, centre_ptr, squared, first, last, index, count)


def edges(
    index: Tensor, count: Tensor, sources: Tensor, centres: Tensor, skip_self: bool, flip: bool
) -> Tensor:
    ends = count.numpy().cumsum()
    result = buffers.empty((2, int(ends[-1]) if len(ends) else 0), torch.int64)
    rows = result.numpy()[:: -1 if flip else 1]
    _edges(index, count, ends, sources, centres, skip_self, *rows, work=rows.size)
    return result


@inlined
def centre_edges(
    index: Any,
    row: int,
    start: int,
    end: int,
    sources: Any,
    centre: int,
    skip_self: bool,
    centre_row: Any,
    source_row: Any,
) -> None:
    """Write edges ``start:end`` from a row of the table."""
    own, edge, stop = centre if skip_self else -1, np.uint64(start), np.uint64(end)
    for slot in range(index.shape[1]):
        if edge == stop:
            break
        source = sources[np.uint64(index[row, slot])]
        if source != own:
            centre_row[edge], source_row[edge] = centre, source
            edge += np.uint64(1)


@kernel()
def _edges(
    index: Any,
    count: Any,
    ends: Any,
    sources: Any,
    centres: Any,
    skip_self: bool,
    centre_row: Any,
    source_row: Any,
) -> None:
    """A thread owns a run of centres."""
    for row in prange(len(count)):
        start, end = ends[row] - count[row], ends[row]
        centre_edges(
            index, row, start, end, sources, centres[row], skip_self, centre_row, source_row
        )
