"""Weighted sums over segments of rows, each head of a row with a weight of its own.

A thread owns a run of segments in the sum, and a run of rows in its two transposes.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import Kernel, kernel
from pyg_sets.ops.cpu.segment import segment_sum
from pyg_sets.ops.cpu.simd import fma, full, lanes, load_first, prefetch, repeat, store_first
from pyg_sets.ops.cpu.simd_math import lane_sum
from pyg_sets.ops.library import operator

_BLOCK = 64


@kernel()
def _sum(x: Any, weights: Any, ptr: Any, order: Any, cuts: Any, out: Any) -> None:
    heads, width = x.shape[1:]
    for part in prange(len(cuts) - 1):
        for s in range(cuts[part], cuts[part + 1]):
            for start in range(ptr[s], max(ptr[s + 1], ptr[s] + 1), _BLOCK):
                for head in range(heads):
                    for c in range(0, width, lanes(x)):
                        total, to = full(x, 0), (s * heads + head) * width + c
                        for r in range(start, min(start + _BLOCK, ptr[s + 1])):
                            if len(order):
                                ahead = order[min(r + 8, len(order) - 1)]
                                prefetch(x, (ahead * heads + head) * width + c)
                            at = (order[r] if len(order) else r) * heads + head
                            value = load_first(x, at * width + c, width - c)
                            total = fma(repeat(weights, at), value, total)
                        if start > ptr[s]:
                            total = total + load_first(out, to, width - c)
                        store_first(out, to, width - c, total)


@kernel()
def _dots(x: Any, table: Any, batch: Any, cuts: Any, out: Any) -> None:
    heads, width = x.shape[1:]
    for part in prange(len(cuts) - 1):
        for row in range(cuts[part], cuts[part + 1]):
            for head in range(heads):
                at, entry = (row * heads + head) * width, (batch[row] * heads + head) * width
                total = full(x, 0)
                for c in range(0, width, lanes(x)):
                    value = load_first(x, at + c, width - c)
                    total = fma(value, load_first(table, entry + c, width - c), total)
                out[row, head] = lane_sum(total)


@kernel()
def _spread(weights: Any, table: Any, batch: Any, cuts: Any, out: Any) -> None:
    heads, width = out.shape[1:]
    for part in prange(len(cuts) - 1):
        for row in range(cuts[part], cuts[part + 1]):
            for head in range(heads):
                to, entry = (row * heads + head) * width, (batch[row] * heads + head) * width
                weight = repeat(weights, row * heads + head)
                for c in range(0, width, lanes(out)):
                    value = load_first(table, entry + c, width - c) * weight
                    store_first(out, to + c, width - c, value)


@operator(lambda x, weights, ptr, order: x.new_empty(ptr.size(0) - 1, *x.shape[1:]))
def weighted_sum(x: Tensor, weights: Tensor, ptr: Tensor, order: Tensor | None) -> Tensor:
    """Each segment's sum of ``[rows, heads, width]`` times ``[rows, heads]``."""
    parts = buffers.shares(x.numel())
    split = buffers.split_long(ptr.numpy(), x.numel())
    bounds = ptr.numpy() if split is None else split[0]
    out = buffers.empty((len(bounds) - 1, *x.shape[1:]), x.dtype)
    rows = np.empty(0, np.int64) if order is None else order
    cuts = buffers.segment_cuts(bounds, parts)
    _sum(x.contiguous(), weights.contiguous(), bounds, rows, cuts, out, work=x.numel())
    if split is None:
        return out
    return segment_sum(out.flatten(1), torch.from_numpy(split[1]), None).view(-1, *x.shape[1:])


def _by_rows(run: Kernel, x: Tensor, table: Tensor, batch: Tensor, out: Tensor) -> Tensor:
    work = max(x.numel(), out.numel())
    cuts = buffers.even_cuts(len(x), buffers.shares(work))
    run(x.contiguous(), table.contiguous(), batch.contiguous(), cuts, out, work=work)
    return out


@operator(lambda x, table, batch: x.new_empty(x.shape[:2]))
def set_dots(x: Tensor, table: Tensor, batch: Tensor) -> Tensor:
    """``(x * table[batch]).sum(2)``."""
    return _by_rows(_dots, x, table, batch, buffers.empty(x.shape[:2], x.dtype))


@operator(lambda weights, table, batch: table.new_empty(weights.size(0), *table.shape[1:]))
def weighted_rows(weights: Tensor, table: Tensor, batch: Tensor) -> Tensor:
    """``weights[..., None] * table[batch]``."""
    out = buffers.empty((len(weights), *table.shape[1:]), table.dtype)
    return _by_rows(_spread, weights, table, batch, out)
