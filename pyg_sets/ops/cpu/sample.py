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
    greater,
    greatest,
    lane_numbers,
    least,
    lesser,
    load,
    splat,
    store,
    where,
)
from pyg_sets.ops.cpu.tiles import distances, fill_tiles, helper, leading
from pyg_sets.ops.cpu.tree import build_tree
from pyg_sets.ops.cpu.tree_sample import sample_tree

# Up to this many points in a set, a tree never repays its building.
_SCAN_LIMIT = 4096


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
        scan, walk = (sizes // 7 + 30) * counts, 40 * sizes + 300 * counts
        boxed = largest > _SCAN_LIMIT and pos.size(1) <= 8 and walk.sum() < scan.sum()
        costs = np.concatenate([[0], (walk if boxed else scan).cumsum()])
        cuts = buffers.segment_cuts(costs, buffers.shares(work))
        if boxed:
            tree = build_tree(pos, bounds, largest, grain=LANES * LANES)
            gaps = buffers.empty(tree.rows.shape, pos.dtype)
            sample_tree(*tree, gaps, *arguments, cuts, chosen)
            return torch.from_numpy(chosen)
    _scan(*arguments, cuts, chosen, work=work)
    return torch.from_numpy(chosen)


@helper
def _scan_sets(
    pos: Any, ptr: Any, sample_ptr: Any, starts: Any, first: int, last: int, chosen: Any
) -> None:
    dim = pos.shape[1]
    for s in range(first, last):
        base, size = ptr[s], ptr[s + 1] - ptr[s]
        if sample_ptr[s] == sample_ptr[s + 1]:
            continue
        tiles = np.empty((size + LANES) * dim, pos.dtype)
        fill_tiles(pos, base, size, tiles)
        # The distance to the nearest sample; -1 keeps samples and padding from being chosen.
        gaps = np.empty(size + LANES, pos.dtype)
        for i in range(size + LANES):
            gaps[i] = np.inf if i < size else -1
        row = starts[s] % size
        chosen[sample_ptr[s]] = base + row
        for slot in range(sample_ptr[s] + 1, sample_ptr[s + 1]):
            gaps[row] = -1
            centre = leading(pos, base + row)
            widest, tile = splat(gaps, -1.0), lane_numbers()
            for i in range(0, size, LANES):
                gap = lesser(distances(tiles, i * dim, pos, base + row, centre), load(gaps, i))
                store(gaps, i, gap)
                tile = where(gap > widest, i, tile)
                widest = greater(gap, widest)
            row = least(where(widest == greatest(widest), tile + lane_numbers(), size))
            chosen[slot] = base + row


@kernel()
def _scan(pos: Any, ptr: Any, sample_ptr: Any, starts: Any, cuts: Any, chosen: Any) -> None:
    """A thread owns a run of whole sets, and passes over all of a set for each sample."""
    for part in prange(len(cuts) - 1):
        _scan_sets(pos, ptr, sample_ptr, starts, cuts[part], cuts[part + 1], chosen)
