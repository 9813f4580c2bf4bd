"""The scores of gated attention, without storing the activations. A thread owns a run of rows."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers, simd_activations
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.simd import (
    VECTOR_BYTES,
    add_to,
    fma,
    full,
    lanes,
    load,
    load_first,
    repeat,
    store_first,
)
from pyg_sets.ops.cpu.simd_math import lane_sum, store
from pyg_sets.ops.library import operator


@njit(forceinline=True, error_model="numpy")
def _activations(z: Any, row: int, c: int) -> Any:
    """The tanh of a vector in the row's first half, and the sigmoid of its like in the second."""
    at, width = row * z.shape[1] + c, z.shape[1] // 2
    first, second = load_first(z, at, width - c), load_first(z, at + width, width - c)
    return simd_activations.tanh(first, z), simd_activations.sigmoid(second, z)


@kernel()
def _scores(z: Any, query: Any, cuts: Any, out: Any) -> None:
    heads, width = query.shape
    for part in prange(len(cuts) - 1):
        keys = np.empty(width + lanes(z), z.dtype)
        for row in range(cuts[part], cuts[part + 1]):
            for c in range(0, width, lanes(z)):
                tanh, gate = _activations(z, row, c)
                store(keys, c, tanh * gate)
            for head in range(heads):
                total = full(z, 0)
                for c in range(0, width, lanes(z)):
                    total = fma(
                        load(keys, c), load_first(query, head * width + c, width - c), total
                    )
                out[row, head] = lane_sum(total)


@kernel()
def _gradients(z: Any, query: Any, grad: Any, cuts: Any, for_z: Any, totals: Any) -> None:
    heads, width = query.shape
    for part in prange(len(cuts) - 1):
        one = full(z, 1)
        for row in range(cuts[part], cuts[part + 1]):
            for c in range(0, width, lanes(z)):
                tanh, gate = _activations(z, row, c)
                key, slope, n = tanh * gate, full(z, 0), width - c
                for head in range(heads):
                    score = repeat(grad, row * heads + head)
                    slope = fma(score, load_first(query, head * width + c, n), slope)
                    add_to(totals, (part * heads + head) * totals.shape[2] + c, score * key)
                store_first(for_z, 2 * row * width + c, n, slope * (gate - key * tanh))
                store_first(for_z, (2 * row + 1) * width + c, n, slope * key * (one - gate))


@operator(lambda z, query: z.new_empty(z.size(0), query.size(0)))
def gated_scores(z: Tensor, query: Tensor) -> Tensor:
    """``(tanh(a) · sigmoid(b)) queryᵀ``, where ``z`` is ``[a, b]``."""
    out, work = z.new_empty(len(z), len(query)), 4 * z.numel()
    cuts = buffers.even_cuts(len(z), buffers.shares(work))
    _scores(z.contiguous(), query.contiguous(), cuts, out, work=work)
    return out


@operator(lambda z, query, grad: (z.new_empty(z.shape), z.new_empty(query.shape)))
def gated_scores_gradients(z: Tensor, query: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of :func:`gated_scores`."""
    for_z, work = buffers.empty(z.shape, z.dtype), 4 * z.numel()
    cuts, (heads, width) = buffers.even_cuts(len(z), buffers.shares(work)), query.shape
    totals = z.new_zeros(len(cuts) - 1, heads, width + VECTOR_BYTES, dtype=torch.double)
    _gradients(
        z.contiguous(), query.contiguous(), grad.contiguous(), cuts, for_z, totals, work=work
    )
    return for_z, totals[:, :, :width].sum(0).to(z.dtype)
