"""Standardisation within each set, with its scale, shift and leaky ReLU, and its gradients.

A thread owns whole sets, so a set is still in the cache when it is read again. Blocks of rows add
up in registers, and the blocks' sums in float64. ``pyg_sets.ops.standardize`` has the formula.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.simd import (
    add_to,
    fma,
    full,
    lanes,
    load_first,
    prefetch,
    store_first,
    where_positive,
)
from pyg_sets.ops.cpu.tiles import inlined
from pyg_sets.ops.library import operator

_BLOCK = 32


@inlined
def _average(sums: Any, width: int, count: int, joint: bool) -> None:
    """Turn each channel's sum into its mean or, if ``joint``, into the mean of all channels."""
    total, share = 0.0, 1 / max(count, 1)
    for c in range(width if joint else 0):
        total += sums[c]
    for c in range(width):
        sums[c] = (total / width if joint else sums[c]) * share


@inlined
def _add_offsets(x: Any, first: int, end: int, centre: Any, square: bool, sums: Any) -> None:
    """Set ``sums`` to the sums of ``x − centre``, or of its square."""
    width = x.shape[1]
    for c in range(len(sums)):
        sums[c] = 0
    for start in range(first, end, _BLOCK):
        for c in range(0, width, lanes(x)):
            middle, total = load_first(centre, c, width - c), full(x, 0)
            for r in range(start, min(start + _BLOCK, end)):
                prefetch(x, (r + _BLOCK) * width + c)
                offset = load_first(x, r * width + c, width - c) - middle
                total = fma(offset, offset, total) if square else total + offset
            add_to(sums, c, total)


@inlined
def _columns(affine: Any, stats: Any, s: int, c: int) -> Any:
    """The weight and bias, and the mean and inverse deviation of set ``s``, from column ``c``."""
    width = affine.shape[1]
    n, at = width - c, 2 * s * width + c
    weight, bias = load_first(affine, c, n), load_first(affine, width + c, n)
    return weight, bias, load_first(stats, at, n), load_first(stats, at + width, n)


@kernel()
def _forward(
    x: Any,
    affine: Any,
    ptr: Any,
    joint: bool,
    eps: float,
    slope: float,
    cuts: Any,
    stats: Any,
    out: Any,
) -> None:
    width, step = x.shape[1], lanes(x)
    for part in prange(len(cuts) - 1):
        sums = np.empty(width + step)
        for s in range(cuts[part], cuts[part + 1]):
            first, end, centre = ptr[s], ptr[s + 1], stats[s, 0]
            for c in range(width):  # Offsets from the set's own values are 0 where it is constant.
                centre[c] = x[first, 0 if joint else c] if end > first else 0
            _add_offsets(x, first, end, centre, False, sums)
            _average(sums, width, end - first, joint)
            for c in range(width):
                centre[c] += sums[c]
            _add_offsets(x, first, end, centre, True, sums)
            _average(sums, width, end - first, joint)
            for c in range(width):
                stats[s, 1, c] = 1 / np.sqrt(sums[c] + eps)
            for start in range(first, end, _BLOCK):
                for c in range(0, width, step):
                    weight, bias, mean, scale = _columns(affine, stats, s, c)
                    for r in range(start, min(start + _BLOCK, end)):
                        z = (load_first(x, r * width + c, width - c) - mean) * scale
                        y = fma(z, weight, bias)
                        y = where_positive(y, y, y * full(x, slope))
                        prefetch(out, (r + _BLOCK) * width + c)
                        store_first(out, r * width + c, width - c, y)


@inlined
def _gated(x: Any, grad: Any, at: int, n: int, columns: Any, slope: float) -> Any:
    """The standardised values at ``at``, and their gradient before the activation."""
    weight, bias, mean, scale = columns
    z, value = (load_first(x, at, n) - mean) * scale, load_first(grad, at, n)
    return z, where_positive(fma(z, weight, bias), value, value * full(x, slope))


@kernel()
def _backward(
    x: Any,
    affine: Any,
    ptr: Any,
    joint: bool,
    slope: float,
    stats: Any,
    grad: Any,
    cuts: Any,
    totals: Any,
    out: Any,
) -> None:
    """With g the gradient of the standardised z, that of x is ``(g − mean g − z mean(gz)) / σ``."""
    width, step = x.shape[1], lanes(x)
    for part in prange(len(cuts) - 1):
        sums, means = np.empty((2, width + step)), np.empty((2, width), x.dtype)
        for s in range(cuts[part], cuts[part + 1]):
            first, end = ptr[s], ptr[s + 1]
            for c in range(width + step):
                sums[0, c] = sums[1, c] = 0
            for start in range(first, end, _BLOCK):
                for c in range(0, width, step):
                    columns, products, plain = _columns(affine, stats, s, c), full(x, 0), full(x, 0)
                    for r in range(start, min(start + _BLOCK, end)):
                        prefetch(x, (r + _BLOCK) * width + c)
                        prefetch(grad, (r + _BLOCK) * width + c)
                        z, value = _gated(x, grad, r * width + c, width - c, columns, slope)
                        products, plain = fma(value, z, products), plain + value
                    add_to(sums, c, products)
                    add_to(sums, width + step + c, plain)
            for k in range(2):
                for c in range(width):
                    totals[part, k, c] += sums[k, c]
                    sums[k, c] *= affine[0, c]
                _average(sums[k], width, end - first, joint)
                for c in range(width):
                    means[k, c] = sums[k, c]
            for start in range(first, end, _BLOCK):
                for c in range(0, width, step):
                    n, columns = width - c, _columns(affine, stats, s, c)
                    products, plain = load_first(means, c, n), load_first(means, width + c, n)
                    for r in range(start, min(start + _BLOCK, end)):
                        z, value = _gated(x, grad, r * width + c, n, columns, slope)
                        value = (value * columns[0] - fma(z, products, plain)) * columns[3]
                        prefetch(out, (r + _BLOCK) * width + c)
                        store_first(out, r * width + c, n, value)


def _fake_forward(x: Tensor, affine: Tensor, ptr: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(ptr.size(0) - 1, 2, x.size(1))


@operator(_fake_forward)
def standardize(
    x: Tensor, affine: Tensor, ptr: Tensor, joint: bool, eps: float, slope: float
) -> tuple[Tensor, Tensor]:
    """The result, and each set's means and inverse deviations. ``affine`` is weight over bias."""
    out, bounds = buffers.empty(x.shape, x.dtype), ptr.numpy()
    stats = buffers.empty((len(ptr) - 1, 2, x.size(1)), x.dtype)
    cuts = buffers.segment_cuts(bounds, buffers.shares(x.numel()))
    operands = x.contiguous(), affine.contiguous(), bounds
    _forward(*operands, joint, eps, slope, cuts, stats, out, work=x.numel())
    return out, stats


@operator(lambda x, affine, *_: (x.new_empty(x.shape), x.new_empty(affine.shape)))
def standardize_gradients(
    x: Tensor, affine: Tensor, ptr: Tensor, joint: bool, slope: float, stats: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of ``x`` and of ``affine``."""
    out, bounds = buffers.empty(x.shape, x.dtype), ptr.numpy()
    cuts = buffers.segment_cuts(bounds, buffers.shares(x.numel()))
    totals = x.new_zeros(len(cuts) - 1, *affine.shape, dtype=torch.float64)
    operands = x.contiguous(), affine.contiguous(), bounds
    _backward(*operands, joint, slope, stats, grad.contiguous(), cuts, totals, out, work=x.numel())
    return out, totals.sum(0).to(x.dtype)
