"""Farthest-point sampling."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.lanes import (
    LANES,
    first_lane,
    greater,
    greatest,
    least,
    lesser,
    load,
    splat,
    store,
    where,
)
from pyg_sets.ops.cpu.order import sort_space
from pyg_sets.ops.cpu.tiles import distances, helper, leading
from pyg_sets.ops.cpu.tree import build_tree, cut_across, outside
from pyg_sets.ops.cpu.tree_sample import sample_tree

# Up to this many points in a set, a tree never repays its building.
_SCAN_LIMIT = 4096
_MIN_SLAB = 4 * LANES


def farthest_points(
    pos: Tensor, ptr: Tensor, sample_ptr: Tensor, starts: Tensor, num_samples: int, largest: int
) -> Tensor:
    bounds, sample_bounds = ptr.numpy(), sample_ptr.numpy()
    chosen = np.empty(num_samples, np.int64)
    arguments = pos, bounds, sample_bounds, starts
    work = num_samples * (largest // 4 + 60)
    cuts = buffers.segment_cuts(bounds, 1)
    if buffers.shares(work) > 1 or largest > _SCAN_LIMIT:
        sizes, counts = bounds[1:] - bounds[:-1], sample_bounds[1:] - sample_bounds[:-1]
        # Nanoseconds, roughly. Boxes prune little in many dimensions.
        scan, walk = (sizes // 30 + 60) * counts + 10 * sizes, 40 * sizes + 300 * counts
        boxed = largest > _SCAN_LIMIT and pos.size(1) <= 8 and walk.sum() < scan.sum()
        costs = np.concatenate([[0], (walk if boxed else scan).cumsum()])
        cuts = buffers.segment_cuts(costs, buffers.shares(work))
        if boxed:
            tree = build_tree(pos, bounds, largest, grain=LANES * LANES)
            gaps = buffers.empty(tree.rows.shape, pos.dtype)
            sample_tree(*tree, gaps, *arguments, cuts, chosen)
            return torch.from_numpy(chosen)
    _scan(*arguments, cuts, largest, chosen, work=work)
    return torch.from_numpy(chosen)


@helper
def scan_sets(
    pos: Any,
    ptr: Any,
    sample_ptr: Any,
    starts: Any,
    first: int,
    last: int,
    largest: int,
    chosen: Any,
) -> None:
    """Cut each set into up to 16 slabs, and update only those that a new sample can reach.

    A point's gap is its squared distance to the nearest sample; -1 marks samples and padding.
    """
    dim, room = pos.shape[1], largest + LANES
    memory = np.empty((2, room), np.float64), np.empty((2, room), np.int32)
    keys, rows, space = sort_space(memory[0], memory[1], np.int64(0), room)
    tiles, gaps = np.empty(room * dim, pos.dtype), np.empty(room, pos.dtype)
    places, sides = np.empty(room, np.int32), np.empty(2 * LANES, pos.dtype)
    for s in range(first, last):
        base, size = ptr[s], ptr[s + 1] - ptr[s]
        if sample_ptr[s] == sample_ptr[s + 1]:
            continue
        width = _MIN_SLAB * ((size - 1) // (_MIN_SLAB * LANES) + 1)
        for i in range(size + LANES):
            rows[i], gaps[i] = i, np.inf if i < size else -1
        axis = np.int64(0)
        if size > 2 * width:
            axis = cut_across(pos, base, keys, rows, np.int64(0), size, width, space)
        for column in range(dim):  # Leftovers in the padding could be slow denormals.
            store(tiles, (size // LANES * dim + column) * LANES, splat(tiles, 0.0))
        for i in range(size):
            place = np.uint64(i // LANES * LANES * dim + i % LANES)
            places[np.uint32(rows[i])] = i
            for column in range(dim):
                tiles[place + np.uint64(column * LANES)] = pos[np.uint64(base + rows[i]), column]
        widest = splat(gaps, -1.0)
        for slab in range(LANES):
            low, high = np.inf, -np.inf
            for i in range(slab * width, (slab + 1) * width if (slab + 1) * width < size else size):
                value = np.float64(pos[np.uint64(base + rows[i]), axis])
                low, high = value if value < low else low, value if value > high else high
            sides[slab], sides[LANES + slab] = low, high
            widest = where(1 << slab if slab * width < size else 0, np.inf, widest)

        row = starts[s] % size
        chosen[sample_ptr[s]], own = base + row, 1 << places[row] // width
        for slot in range(sample_ptr[s] + 1, sample_ptr[s + 1]):
            gaps[places[row]] = -1
            centre, at = leading(pos, base + row), splat(pos, pos[base + row, axis])
            apart = outside(load(sides, 0), load(sides, LANES), at)
            todo = (apart * apart < widest) | own
            while todo:
                start, best = first_lane(todo) * width, splat(gaps, -1.0)
                for i in range(start, start + width if start + width < size else size, LANES):
                    gap = lesser(distances(tiles, i * dim, pos, base + row, centre), load(gaps, i))
                    store(gaps, i, gap)
                    best = greater(gap, best)
                widest = where(todo & -todo, greatest(best), widest)
                todo &= todo - 1
            top, winners = greatest(widest), splat(rows, size)
            todo = own = widest == top
            while todo:
                start = first_lane(todo) * width
                for i in range(start, start + width if start + width < size else size, LANES):
                    winners = where(load(gaps, i) == top, lesser(load(rows, i), winners), winners)
                todo &= todo - 1
            row = least(winners)
            chosen[slot] = base + row


@kernel()
def _scan(
    pos: Any, ptr: Any, sample_ptr: Any, starts: Any, cuts: Any, largest: int, chosen: Any
) -> None:
    """A thread owns a run of whole sets."""
    for part in prange(len(cuts) - 1):
        scan_sets(pos, ptr, sample_ptr, starts, cuts[part], cuts[part + 1], largest, chosen)
