"""Exact farthest-point sampling that skips what a new sample cannot reach.

Each lane of the tree holds the widest gap below it (the distance from a point to its nearest
sample) and the lowest row with that gap. A new sample changes nothing in a box that is farther
away than the box's widest gap, so the i-th sample touches about ``size / i`` points.
"""

from typing import Any

import numpy as np
from numba import prange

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
from pyg_sets.ops.cpu.tiles import distances, helper, leading
from pyg_sets.ops.cpu.tree import MAX_DEPTH, NO_ROW, box_distances


@helper
def _sample_set(
    low: Any,
    high: Any,
    rows: Any,
    child: Any,
    gaps: Any,
    root: int,
    pos: Any,
    base: int,
    row: int,
    chosen: Any,
) -> None:
    dim, num_leaves = pos.shape[1], len(rows) // LANES - len(child)
    path, pending = np.empty(MAX_DEPTH, np.int64), np.empty(MAX_DEPTH, np.int64)
    chosen[0] = base + row
    for slot in range(1, len(chosen)):
        centre, node, depth = leading(pos, base + row), root, np.int64(0)
        while True:
            gap, lowest = load(gaps, node * LANES), load(rows, node * LANES)
            first = child[node - num_leaves]
            if first < num_leaves:  # A bucket: one pass over its leaves beats testing each.
                last = first + first_lane((lowest == NO_ROW) | 1 << LANES)
                gap, todo = splat(gaps, -1.0), 0
                for i in range(first * LANES, last * LANES, LANES):
                    new = lesser(distances(low, i * dim, pos, base + row, centre), load(gaps, i))
                    names = load(rows, i)
                    new = where(names == row, -1.0, new)
                    store(gaps, i, new)
                    lowest = where(new == gap, lesser(names, lowest), lowest)
                    lowest, gap = where(new > gap, names, lowest), greater(new, gap)
            else:
                boxes = box_distances(low, high, node, node - num_leaves, pos, base + row, centre)
                todo = (boxes < gap) | (lowest == row)
            while todo == 0:  # This node is done: report to its parent.
                widest = greatest(gap)
                winner = least(where(gap == widest, lowest, NO_ROW))
                depth -= 1
                if depth < 0:
                    break
                below, node, todo = node, path[depth], pending[depth]
                lane = node * LANES + below - child[node - num_leaves]
                gaps[lane], rows[lane] = widest, winner
                if todo == 0:
                    gap, lowest = load(gaps, node * LANES), load(rows, node * LANES)
            if depth < 0:
                break
            path[depth], pending[depth] = node, todo & (todo - 1)
            node = child[node - num_leaves] + first_lane(todo)
            depth += 1
        row = int(np.int64(winner))
        chosen[slot] = base + row


@kernel()
def sample_tree(
    low: Any,
    high: Any,
    rows: Any,
    child: Any,
    roots: Any,
    gaps: Any,
    pos: Any,
    ptr: Any,
    sample_ptr: Any,
    starts: Any,
    cuts: Any,
    chosen: Any,
) -> None:
    """A thread owns a run of whole sets. Overwrites the ``rows`` of inner nodes."""
    for i in range(len(rows)):
        gaps[i] = -1 if rows[i] == NO_ROW else np.inf
    for part in prange(len(cuts) - 1):
        for s in range(cuts[part], cuts[part + 1]):
            if sample_ptr[s] < sample_ptr[s + 1]:
                start = starts[s] % (ptr[s + 1] - ptr[s])
                samples = chosen[sample_ptr[s] : sample_ptr[s + 1]]
                _sample_set(low, high, rows, child, gaps, roots[s], pos, ptr[s], start, samples)
