"""Farthest-point sampling.

A program owns a set, since each sample depends on the one before. A point's gap is its squared
distance to the nearest sample, or -1 once it is one. Small and large sets share one compiled
kernel, which branches when it runs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sets.ops.cuda.tiles import (
    INF,
    NO_ROW,
    Boxes,
    along_curve,
    any_size,
    box_distances,
    distances,
    highest_score,
    launch_search,
)

TILE, WARPS = 1024, 4
SCAN_LIMIT = 16384


def farthest_points(
    pos: Tensor, ptr: Tensor, sample_ptr: Tensor, starts: Tensor, num_samples: int, largest: int
) -> Tensor:
    chosen, num_sets = ptr.new_empty(num_samples), len(ptr) - 1
    if num_samples == 0:
        return chosen
    gaps, boxed = torch.full_like(pos[:, 0], torch.inf), largest > SCAN_LIMIT
    if boxed:
        points = along_curve(pos, ptr)
        boxes = points.merged(TILE)
        # Two sets may share a tile, so each set's entries are shifted by its number.
        widest = pos.new_full((len(boxes.rows) + num_sets,), torch.inf)
        winners = torch.full_like(widest, -1, dtype=torch.int32)
    else:  # Never read.
        widest, winners = gaps, chosen.view(torch.int32)
        points = boxes = Boxes(pos, pos, winners)
    tree = points.low, points.rows, boxes.low, boxes.high, widest, winners
    arguments = pos, ptr, sample_ptr, starts, gaps, chosen, int(boxed), *tree
    launch_search(_sample, num_sets, *arguments, DIM=pos.size(1), TILE=TILE, num_warps=WARPS)
    return chosen


@triton.jit
def _scan(
    pos: tl.tensor,
    gaps: tl.tensor,
    size: tl.tensor,
    row: tl.tensor,
    base: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Pass over all points for each sample. The first tile stays in registers."""
    lanes = tl.arange(0, TILE)
    axes = (tl.load(pos + lanes * DIM, lanes < size, 0.0),)
    for axis in tl.static_range(1, DIM):
        axes += (tl.load(pos + lanes * DIM + axis, lanes < size, 0.0),)  # type: ignore[assignment]
    resident = tl.where(lanes < size, INF, -1.0).to(pos.dtype.element_ty)
    slot = 1
    while slot < count:
        centre = pos + row.to(tl.int64) * DIM
        gap = tl.zeros_like(resident)
        for axis in tl.static_range(DIM):
            offset = axes[axis] - tl.load(centre + axis)
            gap += offset * offset
        resident = tl.where(lanes == row, -1.0, tl.where(gap < resident, gap, resident))
        widest, winners = resident, lanes
        first = TILE
        while first < size:
            rows = first + lanes
            gap = distances(pos, rows.to(tl.int64), rows < size, centre, DIM)
            gap = tl.minimum(tl.load(gaps + rows, rows < size, -1.0), gap)
            gap = tl.where(rows == row, -1.0, gap)
            tl.store(gaps + rows, gap, rows < size)
            winners = tl.where(gap > widest, rows, winners)
            widest = tl.maximum(gap, widest)
            first += TILE
            tl.debug_barrier()  # Another thread may read these gaps next.
        _, row = highest_score(widest, winners)
        tl.store(chosen + slot, base + row)
        slot += 1


@triton.jit
def _update_tile(
    points: tl.tensor,
    rows: tl.tensor,
    gaps: tl.tensor,
    places: tl.tensor,
    valid: tl.tensor,
    centre: tl.tensor,
    row: tl.tensor,
    DIM: tl.constexpr,
) -> Any:
    names = tl.load(rows + places, valid, NO_ROW)
    gap = tl.load(gaps + places, valid, -1.0)
    gap = tl.minimum(gap, distances(points, places, valid, centre, DIM))
    gap = tl.where(names == row, -1.0, gap)
    tl.store(gaps + places, gap, valid)
    return highest_score(gap, names)


@any_size
def _sample(
    pos: tl.tensor,
    ptr: tl.tensor,
    sample_ptr: tl.tensor,
    starts: tl.tensor,
    gaps: tl.tensor,
    chosen: tl.tensor,
    boxed: tl.tensor,
    points: tl.tensor,
    rows: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    widest: tl.tensor,
    winners: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    which = tl.program_id(0)
    base, stop = tl.load(ptr + which), tl.load(ptr + which + 1)
    chosen += tl.load(sample_ptr + which)
    count = tl.load(sample_ptr + which + 1) - tl.load(sample_ptr + which)
    row = (tl.load(starts + which) % tl.maximum(stop - base, 1)).to(tl.int32)
    tl.store(chosen, base + row, count > 0)
    if boxed == 0:
        _scan(pos + base * DIM, gaps + base, stop - base, row, base, chosen, count, DIM, TILE)
    else:
        # A sample changes nothing in a tile whose box is farther away than its widest gap.
        lanes, end = tl.arange(0, TILE), tl.cdiv(stop, TILE)
        slot = 1
        while slot < count:
            centre = pos + (base + row) * DIM
            best, best_rows = tl.full([TILE], -1, pos.dtype.element_ty), lanes
            first = base // TILE
            while first < end:
                tiles, valid = first + lanes, first + lanes < end
                gap = tl.load(widest + which + tiles, valid, -1.0)
                names = tl.load(winners + which + tiles, valid, NO_ROW)
                todo = box_distances(low, high, tiles, valid, centre, DIM) < gap
                todo |= (names == row) | (names < 0)
                lane = tl.min(tl.where(todo, lanes, TILE))
                while lane < TILE:
                    places = (first + lane) * TILE + lanes
                    inside = (places >= base) & (places < stop)
                    wide, name = _update_tile(points, rows, gaps, places, inside, centre, row, DIM)
                    gap = tl.where(lanes == lane, wide, gap)
                    names = tl.where(lanes == lane, name, names)
                    lane = tl.min(tl.where(todo & (lanes > lane), lanes, TILE))
                tl.store(widest + which + tiles, gap, todo)
                tl.store(winners + which + tiles, names, todo)
                wins = (gap > best) | ((gap == best) & (names < best_rows))
                best, best_rows = tl.where(wins, gap, best), tl.where(wins, names, best_rows)
                first += TILE
            tl.debug_barrier()
            _, row = highest_score(best, best_rows)
            tl.store(chosen + slot, base + row)
            slot += 1
