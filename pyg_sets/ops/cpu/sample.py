"""Farthest-point sampling."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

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
from pyg_sets.ops.cpu.tiles import allocate, distances, fill_tiles, helper, leading, shares
from pyg_sets.ops.cpu.tree import build_tree
from pyg_sets.ops.cpu.tree_sample import sample_tree

GRAIN = 256


def farthest_points(
    pos: Tensor, ptr: Tensor, sample_ptr: Tensor, starts: Tensor, num_samples: int
) -> Tensor:
    bounds, sample_bounds = ptr.numpy(), sample_ptr.numpy()
    sizes, counts = np.diff(bounds), np.diff(sample_bounds)
    chosen = np.empty(num_samples, np.int64)
    # Nanoseconds, roughly. Boxes prune little in many dimensions.
    scan_costs, tree_costs = (sizes / 9 + 30) * counts, 40 * sizes + 400 * counts
    if pos.size(1) > 8 or scan_costs.sum() <= tree_costs.sum():
        _scan(pos, bounds, sample_bounds, starts, shares(scan_costs), chosen, work=scan_costs.sum())
    else:
        tree = build_tree(pos.numpy(), bounds, grain=GRAIN)
        gaps = allocate(tree.rows.shape, tree.low.dtype)
        arguments = gaps, pos, bounds, sample_bounds, starts, shares(tree_costs), chosen
        sample_tree(*tree, *arguments)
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
def _scan(pos: Any, ptr: Any, sample_ptr: Any, starts: Any, parts: Any, chosen: Any) -> None:
    """A thread owns a run of whole sets, and passes over all of a set for each sample."""
    for part in prange(len(parts) - 1):
        _scan_sets(pos, ptr, sample_ptr, starts, parts[part], parts[part + 1], chosen)
