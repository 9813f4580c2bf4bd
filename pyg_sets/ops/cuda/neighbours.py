"""Neighbour tables.

A program is one warp and owns one centre, so it stops when its own list is full and needs no
memory beyond the table. It keeps the lowest pairs of (score, row), one per thread, where the
score is the squared distance or, in a ball, 0; a longer list takes more passes. Small and large
sets and every ``k`` share one compiled kernel, which branches when it runs.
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
    launch_search,
    lowest_pair,
)

TILE = 128
SLOTS = 32
SCAN_LIMIT = 16384


def neighbours(
    pos: Tensor,
    centres: Tensor,
    ptr: Tensor,
    centre_ptr: Tensor,
    k: int,
    r: float | None,
    largest: int,
) -> tuple[Tensor, Tensor]:
    index, count = ptr.new_empty(len(centres), k), ptr.new_empty(len(centres))
    if len(pos) == 0 or len(centres) == 0:
        return index.zero_(), count.zero_()
    boxed = largest > SCAN_LIMIT
    if boxed:
        points = along_curve(pos, ptr)
        tiles = points.merged(TILE)
        groups = tiles.merged(TILE)
    else:  # Only the positions are read.
        points = tiles = groups = Boxes(pos, pos, count.view(torch.int32))
    squared = torch.inf if r is None or r * r > torch.finfo(pos.dtype).max else r * r
    sizes = ptr, centre_ptr, len(ptr) - 1, pos.new_full((1,), squared), k, int(boxed)
    arguments = centres, *sizes, points.low, points.rows, *tiles, *groups, index, count
    options = {"BALL": r is not None, "DIM": pos.size(1), "TILE": TILE, "SLOTS": SLOTS}
    launch_search(_search, len(centres), *arguments, **options, num_warps=1)
    return index, count


@triton.jit
def _below(score: tl.tensor, row: tl.tensor, other_score: tl.tensor, other_row: tl.tensor) -> Any:
    return (score < other_score) | ((score == other_score) & (row < other_row))


@triton.jit
def _scores(
    squared: tl.tensor, rows: tl.tensor, valid: tl.tensor, reach: tl.tensor, BALL: tl.constexpr
) -> Any:
    """Pairs of score and row. What does not count is (INF, NO_ROW), which is below nothing."""
    if BALL:
        valid &= squared < reach
        squared = tl.zeros_like(squared)
    return tl.where(valid, squared, INF), tl.where(valid, rows, NO_ROW)


@triton.jit
def _offer(scores: tl.tensor, rows: tl.tensor, kept: tl.tuple, floor: tl.tuple) -> Any:
    """Swap the worst of ``kept`` for the best pair on offer above ``floor``, while that gains."""
    kept_scores, kept_rows, worst, worst_row = kept
    slots = tl.arange(0, kept_rows.shape[0])
    fresh = _below(floor[0], floor[1], scores, rows)
    scores, rows = tl.where(fresh, scores, INF), tl.where(fresh, rows, NO_ROW)
    score, row = lowest_pair(scores, rows)
    while _below(score, row, worst, worst_row):
        slot = tl.max(tl.where(kept_rows == worst_row, slots, 0))
        kept_scores = tl.where(slots == slot, score, kept_scores)
        kept_rows = tl.where(slots == slot, row, kept_rows)
        worst = tl.max(kept_scores)
        worst_row = tl.max(tl.where(kept_scores == worst, kept_rows, -1))
        scores, rows = tl.where(rows == row, INF, scores), tl.where(rows == row, NO_ROW, rows)
        score, row = lowest_pair(scores, rows)
    return kept_scores, kept_rows, worst, worst_row


@triton.jit
def _box_scores(
    boxes: tl.tuple,
    numbers: tl.tensor,
    valid: tl.tensor,
    centre: tl.tensor,
    reach: tl.tensor,
    BALL: tl.constexpr,
    DIM: tl.constexpr,
) -> Any:
    """For each box, a pair that is at most those of the points inside."""
    squared = box_distances(boxes[0], boxes[1], numbers, valid, centre, DIM)
    return _scores(squared, tl.load(boxes[2] + numbers, valid, NO_ROW), valid, reach, BALL)


@triton.jit
def _next_box(scores: tl.tensor, rows: tl.tensor, kept: tl.tuple) -> Any:
    """The lane of the most promising box, or -1 if none can gain; and the boxes left."""
    lanes = tl.arange(0, rows.shape[0])
    score, row = lowest_pair(scores, rows)
    lane = tl.max(tl.where((scores == score) & (rows == row), lanes, -1))
    lane = tl.where(_below(score, row, kept[2], kept[3]), lane, -1)
    return lane, tl.where(lanes == lane, INF, scores), tl.where(lanes == lane, NO_ROW, rows)


@triton.jit
def _walk_boxes(
    points: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tuple,
    groups: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    centre: tl.tensor,
    reach: tl.tensor,
    kept: tl.tuple,
    floor: tl.tuple,
    BALL: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> Any:
    """Offer the points of each tile that could gain, nearest group and tile first."""
    lanes = tl.arange(0, TILE)
    first = start // (TILE * TILE)
    while first * (TILE * TILE) < stop:
        valid = (first + lanes) * (TILE * TILE) < stop
        outer, outer_rows = _box_scores(groups, first + lanes, valid, centre, reach, BALL, DIM)
        group, outer, outer_rows = _next_box(outer, outer_rows, kept)
        while group >= 0:
            numbers = (first + group) * TILE + lanes
            valid = ((numbers + 1) * TILE > start) & (numbers * TILE < stop)
            inner, inner_rows = _box_scores(tiles, numbers, valid, centre, reach, BALL, DIM)
            tile, inner, inner_rows = _next_box(inner, inner_rows, kept)
            while tile >= 0:
                places = ((first + group) * TILE + tile) * TILE + lanes
                valid = (places >= start) & (places < stop)
                squared = distances(points, places, valid, centre, DIM)
                scores, names = _scores(squared, tl.load(rows + places, valid), valid, reach, BALL)
                kept = _offer(scores, names, kept, floor)
                tile, inner, inner_rows = _next_box(inner, inner_rows, kept)
            group, outer, outer_rows = _next_box(outer, outer_rows, kept)
        first += TILE
    return kept


@triton.jit
def _scan_ball(
    points: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    centre: tl.tensor,
    reach: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> Any:
    """Write the first ``k`` rows in the ball. Returns how many, and the first in its set."""
    found, head, first = 0, tl.full([], NO_ROW, tl.int32), start
    while (first < stop) & (found < k):
        places = first + tl.arange(0, TILE)
        inside = (places < stop) & (distances(points, places, places < stop, centre, DIM) < reach)
        slots = found + tl.cumsum(inside.to(tl.int32), 0) - 1
        tl.store(out + slots, places, inside & (slots < k))
        if found == 0:
            head = tl.min(tl.where(inside, (places - start).to(tl.int32), NO_ROW))
        found += tl.sum(inside.to(tl.int32))
        first += TILE
    return tl.minimum(found, k), head


@any_size
def _search(
    centres: tl.tensor,
    ptr: tl.tensor,
    centre_ptr: tl.tensor,
    num_sets: tl.tensor,
    squared_radius: tl.tensor,
    k: tl.tensor,
    boxed: tl.tensor,
    points: tl.tensor,
    rows: tl.tensor,
    tile_low: tl.tensor,
    tile_high: tl.tensor,
    tile_rows: tl.tensor,
    group_low: tl.tensor,
    group_high: tl.tensor,
    group_rows: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    BALL: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64)
    which, past = 0, num_sets
    while past - which > 1:
        middle = (which + past) // 2
        later = tl.load(centre_ptr + middle) <= own
        which, past = tl.where(later, middle, which), tl.where(later, past, middle)
    start, stop = tl.load(ptr + which), tl.load(ptr + which + 1)
    centre, out, reach = centres + own * DIM, index + own * k, tl.load(squared_radius)
    slots = tl.arange(0, SLOTS)
    dtype: tl.constexpr = centres.dtype.element_ty

    if (boxed == 0) & BALL:
        found, head = _scan_ball(points, start, stop, centre, reach, k, out, DIM, TILE)
    else:
        # Each pass finds the lowest pairs above the last one that was written.
        score, row = tl.full([], -1, dtype), tl.full([], -1, tl.int32)
        found, head = 0, row
        while (found < k) & (row != NO_ROW):
            wanted = slots < k - found  # The other slots hold a score that is never the worst.
            kept_scores = tl.where(wanted, INF, -1.0).to(dtype)
            kept_rows = tl.where(wanted, NO_ROW, -1)
            kept = kept_scores, kept_rows, tl.max(kept_scores), tl.max(kept_rows)
            if boxed != 0:
                tiles, groups = (
                    (tile_low, tile_high, tile_rows),
                    (group_low, group_high, group_rows),
                )
                kept = _walk_boxes(
                    points, rows, tiles, groups, start, stop, centre, reach, kept, (score, row),
                    BALL, DIM, TILE,
                )  # fmt: skip
            else:
                first = start
                while first < stop:
                    places = first + tl.arange(0, TILE)
                    squared = distances(points, places, places < stop, centre, DIM)
                    names = (places - start).to(tl.int32)
                    scores, names = _scores(squared, names, places < stop, reach, BALL)
                    kept = _offer(scores, names, kept, (score, row))
                    first += TILE
            kept_scores = tl.where(wanted, kept[0], INF)
            kept_rows = tl.where(wanted, kept[1], NO_ROW)
            end = tl.minimum(found + SLOTS, k)
            while (found < end) & (row != NO_ROW):
                score, row = lowest_pair(kept_scores, kept_rows)
                tl.store(out + found, start + row, row != NO_ROW)
                head = tl.where(found == 0, row, head)
                found += (row != NO_ROW).to(tl.int32)
                kept_scores = tl.where(kept_rows == row, INF, kept_scores)
                kept_rows = tl.where(kept_rows == row, NO_ROW, kept_rows)

    tl.store(count + own, found)
    spare = tl.where(found > 0, start + head, 0)
    while found < k:
        tl.store(out + found + slots, spare, found + slots < k)
        found += SLOTS
