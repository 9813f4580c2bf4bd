"""Neighbour tables, and edge lists from them."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.lanes import LANES, append, lane_numbers
from pyg_sets.ops.cpu.tiles import allocate, distances, fill_tiles, helper, leading
from pyg_sets.ops.cpu.tree import build_tree, spatial_order
from pyg_sets.ops.cpu.tree_search import search_tree

# Up to this many points in a set, a scan that stops at the k-th hit beats a tree.
SCAN_LIMIT = 4096
# A scan of a large set still wins for this few centres, which do not repay building a tree.
FEW_CENTRES = 256


def neighbours(
    pos: Tensor, centres: Tensor, ptr: Tensor, centre_ptr: Tensor, k: int, r: float | None
) -> tuple[Tensor, Tensor]:
    """The first ``k`` rows within ``r`` of each centre or, without ``r``, the ``k`` nearest."""
    points, queries = pos.numpy(), centres.numpy()
    bounds, centre_bounds = ptr.numpy(), centre_ptr.numpy()
    index, count = allocate((len(queries), k), np.int64), np.empty(len(queries), np.int64)
    if len(queries) == 0:
        return torch.from_numpy(index), torch.from_numpy(count)
    largest = np.diff(bounds).max()
    threads = torch.get_num_threads()
    parts = np.arange(threads + 1) * len(queries) // threads
    with np.errstate(over="ignore"):
        squared = points.dtype.type(np.inf if r is None else r * r)
    if r is not None and (largest <= SCAN_LIMIT or np.diff(centre_bounds).max() <= FEW_CENTRES):
        work = len(queries) * (k + largest // 8)
        _scan(points, queries, bounds, centre_bounds, squared, parts, index, count, work=work)
    else:
        tree = build_tree(points, bounds)
        # Centres that follow each other in space find the tree's nodes in the cache.
        visit = spatial_order(queries, centre_bounds, 256 if largest > SCAN_LIMIT else None)
        # `d < r²` is `d <= bound` for the number just below.
        bound = squared if r is None else np.nextafter(squared, points.dtype.type(-1))
        arguments = queries, visit, bounds, centre_bounds, r is not None, bound, parts
        search_tree(*tree, *arguments, index, count, work=len(queries) * (k + 50) * 4)
    return torch.from_numpy(index), torch.from_numpy(count)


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
    parts: Any,
    index: Any,
    count: Any,
) -> None:
    """A thread owns a run of centres, and makes its own tiles of their sets."""
    for part in prange(len(parts) - 1):
        first, last = parts[part], parts[part + 1]
        _scan_centres(pos, centres, ptr, centre_ptr, squared, first, last, index, count)


def edges(
    index: Tensor, count: Tensor, sources: Tensor, centres: Tensor, skip_self: bool, flip: bool
) -> Tensor:
    ends = count.numpy().cumsum()
    result = allocate((2, int(ends[-1]) if len(ends) else 0), np.int64)
    rows = result[int(flip)], result[1 - flip]
    _edges(index, count, ends, sources, centres, skip_self, *rows, work=result.size)
    return torch.from_numpy(result)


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
        centre, start = centres[row], np.uint64(ends[row] - count[row])
        own = centre if skip_self else -1
        slot = np.uint64(0)
        for edge in range(start, np.uint64(ends[row])):
            slot += np.uint64(sources[np.uint64(index[row, slot])] == own)
            centre_row[edge], source_row[edge] = centre, sources[np.uint64(index[row, slot])]
            slot += np.uint64(1)
