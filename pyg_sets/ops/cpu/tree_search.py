"""The nearest points, or the first points in a ball, from a tree.

Both keep the ``k`` lowest of some pairs: (distance, row) for the nearest, the row alone for a
ball. A box's distance and lowest row bound everything in it, so one walk serves both, and neither
a huge ball nor a pile of equal points makes it visit the whole set.
"""

from typing import Any

import numpy as np
from numba import prange

from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.lanes import (
    LANES,
    append,
    first_lane,
    lane_numbers,
    least,
    lesser,
    load,
    splat,
    store,
    where,
)
from pyg_sets.ops.cpu.tiles import distances, helper, inlined, leading
from pyg_sets.ops.cpu.tree import MAX_DEPTH, NO_ROW, box_distances


@inlined
def count_lower(values: Any, count: int, ranks: Any) -> None:
    """How many values lie below each. For short lists, counting beats a sort: it never branches."""
    for i in range(0, count, 2 * LANES):
        left, right = load(values, i), load(values, i + LANES)
        left_rank = right_rank = splat(ranks, 0)
        for j in range(count):
            left_rank = where(left > values[j], left_rank + 1, left_rank)
            right_rank = where(right > values[j], right_rank + 1, right_rank)
        store(ranks, i, left_rank)
        store(ranks, i + LANES, right_rank)


@inlined
def _sort(
    ball: bool, scores: Any, hits: Any, count: int, ranks: Any, by_rank: Any, sorted_hits: Any
) -> None:
    """Sort the candidates, from ``scores`` and ``hits`` to ``by_rank`` and ``sorted_hits``."""
    if ball:
        count_lower(hits, count, ranks)
        for i in range(count):
            sorted_hits[np.uint32(ranks[i])] = hits[i]
        return
    count_lower(scores, count, ranks)
    for i in range(0, count, LANES):
        store(sorted_hits, i, splat(hits, -1))
    for i in range(count):
        place, row = np.uint32(ranks[i]), hits[i]
        while sorted_hits[place] >= 0:  # Equal distances share a rank: insert by row.
            if sorted_hits[place] > row:
                sorted_hits[place], row = row, sorted_hits[place]
            place = np.uint32(place + 1)
        sorted_hits[place], by_rank[place] = row, scores[i]


@helper
def search_centres(
    low: Any,
    high: Any,
    rows: Any,
    child: Any,
    roots: Any,
    centres: Any,
    visit: Any,
    ptr: Any,
    centre_ptr: Any,
    ball: bool,
    reach: float,
    first: int,
    last: int,
    index: Any,
    count: Any,
) -> None:
    dim, k = centres.shape[1], index.shape[1]
    num_leaves = len(rows) // LANES - len(child)
    crowd = 2 * k + LANES // 2
    room = crowd + 3 * LANES
    scores, by_rank = np.empty(room, low.dtype), np.empty(room, low.dtype)
    hits, sorted_hits = np.empty(room, np.int32), np.empty(room, np.int32)
    ranks = np.empty(room, np.int32)
    stack = np.empty((MAX_DEPTH + 1) * LANES, np.int32)
    stack_scores = np.empty((MAX_DEPTH + 1) * LANES, low.dtype)
    # The k-th score or row of the last few centres predicts the next. A search that starts just
    # above it sorts only once, and starts again if it finds too few.
    s, usual, margin = 0, np.inf, 1 + 2.5 / np.sqrt(k)
    for row in range(first, last):
        while centre_ptr[s + 1] <= row:
            s, usual = s + 1, np.inf
        centre, guess = leading(centres, row), margin * usual
        # A candidate counts if it is below `sure`, or at most `bound` with a row below `cutoff`.
        bound = splat(low, reach if ball else guess)
        sure = splat(low, 0.0) if ball else bound
        cutoff = splat(rows, guess if ball and guess < NO_ROW else NO_ROW)
        stack[0], stack_scores[0], top, found = roots[s], 0.0, np.int64(1), np.int64(0)
        while True:
            if top == 0 and found < k and guess < np.inf:
                guess, bound, cutoff = np.inf, splat(low, reach), splat(rows, NO_ROW)
                stack[0], stack_scores[0], top, found = roots[s], 0.0, np.int64(1), np.int64(0)
                sure = sure if ball else bound
            if top == 0 or found >= crowd:
                _sort(ball, scores, hits, found, ranks, by_rank, sorted_hits)
                found = found if found < k else k
                if top == 0:
                    break
                for i in range(0, k, LANES):
                    store(hits, i, load(sorted_hits, i))
                    store(scores, i, load(by_rank, i))
                cutoff = splat(rows, sorted_hits[k - 1])
                if not ball:
                    sure = bound = splat(low, by_rank[k - 1])
            top -= 1
            node = np.int64(stack[top])
            if bound < stack_scores[top]:
                continue
            lowest = load(rows, node * LANES)
            if node < num_leaves:
                score = lesser(distances(low, node * dim * LANES, centres, row, centre), np.inf)
                keep = (score < sure) | ((score <= bound) & (lowest < cutoff))
                append(scores, found, keep, score)
                found = append(hits, found, keep, lowest)
                continue
            score = box_distances(low, high, node, node - num_leaves, centres, row, centre)
            score = lesser(score, np.inf)
            keep = (score < sure) | ((score <= bound) & (lowest < cutoff))
            if keep:  # The nearest child goes on top, since it tightens the bound most.
                nearest = least(where(keep, score, np.inf))
                lane = first_lane(keep & (score == nearest))
                keep ^= 1 << lane
                append(stack_scores, top, keep, score)
                top = append(stack, top, keep, lane_numbers() + child[node - num_leaves])
                stack[top], stack_scores[top] = child[node - num_leaves] + lane, nearest
                top += 1
        kth = np.inf if found < k else sorted_hits[k - 1] if ball else by_rank[k - 1]
        usual = 0.75 * usual + 0.25 * kth if usual < 4 * kth else kth
        count[visit[row]] = found
        base, to = ptr[s], np.uint64(visit[row])
        spare = base + sorted_hits[0] if found else 0
        for slot in range(k):
            index[to, slot] = base + sorted_hits[slot] if slot < found else spare


@kernel()
def search_tree(
    low: Any,
    high: Any,
    rows: Any,
    child: Any,
    roots: Any,
    centres: Any,
    visit: Any,
    ptr: Any,
    centre_ptr: Any,
    ball: bool,
    reach: float,
    cuts: Any,
    index: Any,
    count: Any,
) -> None:
    """A thread owns a run of centres; ``visit`` has their rows in the table."""
    for part in prange(len(cuts) - 1):
        first, last = cuts[part], cuts[part + 1]
        search_centres(
            low, high, rows, child, roots, centres, visit, ptr, centre_ptr, ball, reach,
            first, last, index, count,
        )  # fmt: skip
