"""Weighted sums over segments of rows, each head of a row with a weight of its own.

A thread owns a run of segments going forward, and a run of rows going back.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.segment import segment_sum
from pyg_sets.ops.cpu.simd import fma, full, lanes, load_first, repeat, store_first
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
                            at = (order[r] if len(order) else r) * heads + head
                            value = load_first(x, at * width + c, width - c)
                            total = fma(repeat(weights, at), value, total)
                        if start > ptr[s]:
                            total = total + load_first(out, to, width - c)
                        store_first(out, to, width - c, total)


@kernel("reassoc", "contract")
def _gradients(
    x: Any, weights: Any, grad: Any, batch: Any, cuts: Any, for_x: Any, for_weights: Any
) -> None:
    heads, width = x.shape[1:]
    for part in prange(len(cuts) - 1):
        for row in range(cuts[part], cuts[part + 1]):
            s = batch[row]
            for head in range(heads):
                total = x.dtype.type(0)
                for c in range(width):
                    total += x[row, head, c] * grad[s, head, c]
                for_weights[row, head] = total
                weight = repeat(weights, row * heads + head)
                for c in range(0, width, lanes(x)):
                    value = load_first(grad, (s * heads + head) * width + c, width - c) * weight
                    store_first(for_x, (row * heads + head) * width + c, width - c, value)


@operator(lambda x, weights, ptr, order: x.new_empty(ptr.size(0) - 1, *x.shape[1:]))
def weighted_sum(x: Tensor, weights: Tensor, ptr: Tensor, order: Tensor | None) -> Tensor:
    """Each segment's sum of ``[rows, heads, width]`` times ``[rows, heads]``."""
    parts = buffers.shares(x.numel())
    split = buffers.split_long(ptr.numpy(), parts)
    bounds = ptr.numpy() if split is None else split[0]
    out = buffers.empty((len(bounds) - 1, *x.shape[1:]), x.dtype)
    rows = np.empty(0, np.int64) if order is None else order
    cuts = buffers.segment_cuts(bounds, parts)
    _sum(x.contiguous(), weights.contiguous(), bounds, rows, cuts, out, work=x.numel())
    if split is None:
        return out
    return segment_sum(out.flatten(1), torch.from_numpy(split[1]), None).view(-1, *x.shape[1:])


@operator(lambda x, weights, grad, batch: (x.new_empty(x.shape), x.new_empty(weights.shape)))
def weighted_sum_gradients(
    x: Tensor, weights: Tensor, grad: Tensor, batch: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of :func:`weighted_sum` for ``x`` and for the weights."""
    results = buffers.empty(x.shape, x.dtype), buffers.empty(weights.shape, x.dtype)
    cuts = buffers.even_cuts(len(x), buffers.shares(x.numel()))
    operands = (tensor.contiguous() for tensor in (x, weights, grad, batch))
    _gradients(*operands, cuts, *results, work=x.numel())
    return results
