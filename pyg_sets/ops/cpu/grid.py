"""The first points in a ball, from a grid whose cells are as wide as the radius.

For one large cloud this is built several times faster than a tree. Points past the grid's sides
count as in its outer cells, which brings no two of them further apart.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.lanes import LANES, append, lane_numbers, load
from pyg_sets.ops.cpu.tiles import distances, helper, inlined, leading
from pyg_sets.ops.cpu.tree_search import count_lower

# Where the usual point shares its cell with more than this many, a tree is faster.
_CROWD = 128
_CELLS_PER_POINT = 4


def search_grid(
    pos: Tensor, centres: Tensor, r: float, squared: float, index: Tensor, count: Tensor
) -> bool:
    """Fill the table for one set, unless its points are too crowded for a grid."""
    sample = np.sort(pos.detach().numpy()[:: len(pos) // 509 + 1, :3].astype(np.float64), axis=0)
    low, high = sample[1], sample[-2]
    if not np.abs([low, high]).max() < 1e150:
        return False
    # A little wider than the radius, since distances round; and wide enough not to underflow.
    side, most = max(1.001 * r, (high - low).max() / len(pos), 1e-15), _CELLS_PER_POINT * len(pos)
    while np.prod((high - low) // side + 1) > min(most, 2**30):
        side *= 1.25
    grid = low, 1 / side, ((high - low) // side + 1).astype(np.int64)
    rows, ends, crowding = _sort_by_cell(pos, grid)
    if crowding > _CROWD * len(pos):
        return False
    tiles = buffers.empty((len(rows) * pos.size(1),), pos.dtype)
    _gather_tiles(pos, rows, tiles, work=10 * len(pos))
    # Centres that follow each other in space find their cells in the cache.
    visit = _sort_by_cell(centres, grid)[0][: len(centres)]
    work, room = 500 * len(centres), min(len(pos), 27 * int(crowding**0.5 + 1))
    cuts = buffers.even_cuts(len(centres), buffers.shares(work))
    _search(tiles, rows, ends, *grid, centres, visit, squared, room, cuts, index, count, work=work)
    return True


def _sort_by_cell(pos: Tensor, grid: tuple[Any, ...]) -> tuple[Tensor, Tensor, float]:
    """The rows by cell, padded to whole tiles; the cells' bounds; their sum of squared sizes."""
    cells = buffers.empty((len(pos),), torch.int32)
    _number_cells(pos, *grid, cells, work=10 * len(pos))
    rows = buffers.empty((-(-len(pos) // LANES) * LANES,), torch.int32)
    ends = buffers.empty((int(grid[2].prod()) + 2,), torch.int32)
    return rows, ends, _deal(cells, ends, rows, work=0)


@inlined
def _place(pos: Any, row: int, axis: int, low: Any, scale: float, shape: Any) -> int:
    """A point's cell along one axis. NaN goes to the first."""
    at = (np.float64(pos[row, axis]) - low[axis]) * scale
    at = at if at > 0 else 0.0
    return np.int64(at if at < shape[axis] - 1 else shape[axis] - 1.0)  # type: ignore[return-value]


@inlined
def _cell(pos: Any, row: int, low: Any, scale: float, shape: Any) -> tuple[int, int, int]:
    return (
        _place(pos, row, 0, low, scale, shape),
        _place(pos, row, 1, low, scale, shape),
        _place(pos, row, 2, low, scale, shape),
    )


@kernel()
def _number_cells(pos: Any, low: Any, scale: float, shape: Any, cells: Any) -> None:
    for row in prange(len(pos)):
        x, y, z = _cell(pos, row, low, scale, shape)
        cells[row] = (x * shape[1] + y) * shape[2] + z


@kernel()
def _deal(cells: Any, ends: Any, rows: Any) -> float:
    """A counting sort, after which cell ``c`` has ``rows[ends[c]:ends[c + 1]]``."""
    for cell in range(len(ends)):
        ends[cell] = 0
    for cell in cells:
        ends[np.uint32(cell + 2)] += 1
    total = crowding = 0
    for cell in range(len(ends)):
        crowding += np.int64(ends[cell]) * ends[cell]
        total += ends[cell]
        ends[cell] = total
    for row in range(len(cells)):
        home = np.uint32(cells[row] + 1)
        rows[np.uint32(ends[home])] = row
        ends[home] += 1
    for slot in range(len(cells), len(rows)):
        rows[slot] = -1
    return crowding


@kernel()
def _gather_tiles(pos: Any, rows: Any, tiles: Any) -> None:
    dim = pos.shape[1]
    for tile in prange(len(rows) // LANES):
        for lane in range(LANES):
            row = rows[tile * LANES + lane]
            for axis in range(dim):
                value = pos[np.uint32(row), axis] if row >= 0 else np.nan
                tiles[np.uint64((tile * dim + axis) * LANES + lane)] = value


@inlined
def _lowest(hits: Any, found: int, k: int, size: int, kept: Any) -> int:
    """Copy to ``kept`` the rows below a bound that leaves from ``k`` to about twice as many."""
    # Rows in canonical order are spread evenly, so the first guess seldom misses.
    guess = int(size * (k + 2 * np.sqrt(k)) / max(found, 1)) + 1
    low, high, bound = 0, size, min(size, guess)
    while True:
        count = np.int64(0)
        for i in range(0, found, LANES):
            rows = load(hits, i)
            count = append(kept, count, (rows < bound) & (lane_numbers() < found - i), rows)
        if count < min(k, found):
            low = bound
        elif count > 2 * k + LANES:
            high = bound
        else:
            return count  # type: ignore[return-value]
        bound = (low + high + 1) // 2


@helper
def _search_centres(
    tiles: Any,
    rows: Any,
    ends: Any,
    low: Any,
    scale: float,
    shape: Any,
    centres: Any,
    visit: Any,
    squared: float,
    room: int,
    index: Any,
    count: Any,
) -> None:
    dim, k = centres.shape[1], index.shape[1]
    room += 3 * LANES
    hits, kept, ranks = np.empty(room, np.int32), np.empty(room, np.int32), np.empty(room, np.int32)
    for row in visit:
        centre, found, done = leading(centres, row), np.int64(0), 0
        x, y, z = _cell(centres, row, low, scale, shape)
        for i in range(max(x - 1, 0), min(x + 2, shape[0])):
            for j in range(max(y - 1, 0), min(y + 2, shape[1])):
                column = (i * shape[1] + j) * shape[2]
                start, stop = ends[column + max(z - 1, 0)], ends[column + min(z + 2, shape[2])]
                # A tile can hold the end of one run of cells and the start of the next.
                for at in range(max(start & -LANES, done), stop, LANES):
                    inside = distances(tiles, at * dim, centres, row, centre) < squared
                    found, done = append(hits, found, inside, load(rows, at)), at + LANES
        found = _lowest(hits, found, k, len(rows), kept)
        count_lower(kept, found, ranks)
        for i in range(found):
            hits[np.uint32(ranks[i])] = kept[i]
        count[row], spare = min(found, k), hits[0] if found else 0
        for slot in range(k):
            index[np.uint32(row), slot] = hits[slot] if slot < found else spare


@kernel()
def _search(
    tiles: Any,
    rows: Any,
    ends: Any,
    low: Any,
    scale: float,
    shape: Any,
    centres: Any,
    visit: Any,
    squared: float,
    room: int,
    cuts: Any,
    index: Any,
    count: Any,
) -> None:
    """A thread owns a run of the centres in ``visit``."""
    for part in prange(len(cuts) - 1):
        own = visit[cuts[part] : cuts[part + 1]]
        _search_centres(
            tiles, rows, ends, low, scale, shape, centres, own, squared, room, index, count
        )
