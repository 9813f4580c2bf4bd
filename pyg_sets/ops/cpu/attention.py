"""Softmax attention within paired segments of queries and keys, in memory linear in their sizes.

A thread owns a run of queries, and takes it a piece and a head at a time. The piece is transposed,
so that each lane of a vector is one query: a softmax then needs no sum across lanes, and narrow
heads fill the registers too. Blocks of keys stream past it. The backward pass makes the weights
again from each query's largest score and sum. Scores are in bits, for the sake of ``exp2``.

A thread's matrices lie in its row of ``scratch``. Those with a column per query have rows ``pitch``
apart, and those with a column per channel ``stride``. What lies past their ends is never used.
"""

import math
from typing import Any

import numpy as np
from numba import njit, prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.product_kernels import multiply_tile
from pyg_sets.ops.cpu.simd import fma, full, lanes, load, load_first, prefetch, store_first
from pyg_sets.ops.cpu.simd_math import (
    SQUARE,
    exp2,
    fma_half,
    maximum,
    reciprocal,
    store,
    transpose_square,
)
from pyg_sets.ops.library import operator

_TILE = 8
_KEYS = 64
# Pieces and rows of scratch are multiples of this, and so of every vector's length.
_GRAIN = 32
_BITS = math.log2(math.e)

_inline = njit(forceinline=True, error_model="numpy")


@_inline
def _to_lanes(x: Any, at: int, count: int, scale: float, scratch: Any, to: int, pitch: int) -> None:
    """Transpose one head of ``count`` rows into ``scratch``."""
    row, width = x.shape[1] * x.shape[2], x.shape[2]
    for r in range(0, count, SQUARE):
        _fetch(x, at + (r + 2 * SQUARE) * row, SQUARE)
        for c in range(0, width, SQUARE):
            start, end = at + r * row + c, to + c * pitch + r
            transpose_square(x, start, row, count - r, width - c, scale, scratch, end, pitch)


@_inline
def _from_lanes(scratch: Any, at: int, pitch: int, count: int, out: Any, to: int) -> None:
    """Undo :func:`_to_lanes`."""
    row, width = out.shape[1] * out.shape[2], out.shape[2]
    for r in range(0, count, SQUARE):
        _fetch(out, to + (r + 2 * SQUARE) * row, SQUARE)
        for c in range(0, width, SQUARE):
            start, end = at + c * pitch + r, to + r * row + c
            transpose_square(scratch, start, pitch, width - c, count - r, 1.0, out, end, row)


@_inline
def _fetch(x: Any, at: int, count: int) -> None:
    for r in range(count):
        for c in range(0, x.shape[2], lanes(x)):
            prefetch(x, at + r * x.shape[1] * x.shape[2] + c)


@_inline
def _copy(x: Any, at: int, count: int, scratch: Any, to: int, stride: int) -> None:
    """Copy one head of ``count`` rows into ``scratch``."""
    row, width = x.shape[1] * x.shape[2], x.shape[2]
    for r in range(count):
        for c in range(0, width, lanes(x)):
            prefetch(x, at + (r + _TILE) * row + c)
            store(scratch, to + r * stride + c, load_first(x, at + r * row + c, width - c))


@_inline
def _span(cuts: Any, part: int, s: int, size: int) -> tuple[int, int]:
    """Which of segment ``s``'s queries are this part's. An empty segment counts as one."""
    first = cuts[part, 1] if s == cuts[part, 0] else 0
    return first, cuts[part + 1, 1] if s == cuts[part + 1, 0] else max(size, 1)


@kernel()
def _cut(q_ptr: Any, k_ptr: Any, cuts: Any) -> None:
    """Where parts of equal work start: a segment, and a query in it."""
    grains = (q_ptr[1:] - q_ptr[:-1] + _GRAIN - 1) // _GRAIN
    costs = k_ptr[1:] - k_ptr[:-1] + 16  # Of a grain: its keys, and its two transposes.
    total, parts, s, done = (grains * costs).sum(), len(cuts) - 1, 0, 0
    for part in range(1, parts + 1):
        goal = total * part // parts
        while s < len(grains) and done + grains[s] * costs[s] <= goal:
            done += grains[s] * costs[s]
            s += 1
        cuts[part, 0] = s
        cuts[part, 1] = (goal - done) // costs[s] * _GRAIN if s < len(grains) else 0


@kernel()
def _forward(
    q: Any,
    k: Any,
    v: Any,
    shared: bool,
    q_ptr: Any,
    k_ptr: Any,
    scale: float,
    cuts: Any,
    piece: int,
    stride: int,
    scratch: Any,
    out: Any,
    stats: Any,
) -> None:
    rows, heads, width = q.shape
    step, pitch = lanes(q), piece + _GRAIN // 2
    for part in prange(len(cuts) - 1):
        queries = np.int64(part) * scratch.shape[1]
        mixes = queries + stride * pitch
        peaks = mixes + stride * pitch
        sums = peaks + pitch
        weights = sums + pitch
        keys = weights + _KEYS * step
        values = keys if shared else keys + _KEYS * stride
        for s in range(cuts[part, 0], min(cuts[part + 1, 0] + 1, len(q_ptr) - 1)):
            first, end = _span(cuts, np.int64(part), s, q_ptr[s + 1] - q_ptr[s])
            for start in range(q_ptr[s] + first, q_ptr[s] + end, piece):
                count = min(piece, q_ptr[s] + end - start, q_ptr[s + 1] - start)
                for head in range(heads):
                    own = (start * heads + head) * width
                    _to_lanes(q, own, count, scale * _BITS, scratch, queries, pitch)
                    for block in range(k_ptr[s], max(k_ptr[s + 1], k_ptr[s] + 1), _KEYS):
                        depth, at = min(_KEYS, k_ptr[s + 1] - block), (block * heads + head) * width
                        fresh, last = block == k_ptr[s], block + _KEYS >= k_ptr[s + 1]
                        _copy(k, at, depth, scratch, keys, stride)
                        _copy(v, at, 0 if shared else depth, scratch, values, stride)
                        for j in range(0, count, step):
                            before = full(q, -np.inf) if fresh else load(scratch, peaks + j)
                            peak = before
                            for r in range(0, depth, _TILE):
                                at = keys + r * stride
                                tile = multiply_tile(
                                    scratch, at, stride, 1, scratch, queries + j, pitch, width
                                )
                                for i in range(_TILE):
                                    if r + i < depth:
                                        store(scratch, weights + (r + i) * step, tile[i])
                                        peak = maximum(tile[i], peak)
                            total = full(q, 0)
                            for at in range(weights, weights + depth * step, step):
                                weight = exp2(load(scratch, at) - peak)
                                store(scratch, at, weight)
                                total = total + weight
                            decay = share = full(q, 1)
                            if not fresh:
                                decay = exp2(before - peak)
                                total = fma(load(scratch, sums + j), decay, total)
                            store(scratch, peaks + j, peak)
                            store(scratch, sums + j, total)
                            if last and depth:
                                share, to = reciprocal(total), 2 * head * rows + start + j
                                store_first(stats, to, count - j, peak)
                                store_first(stats, to + rows, count - j, share)
                            for c in range(0, width, _TILE):
                                tile = multiply_tile(
                                    scratch, values + c, 1, stride, scratch, weights, step, depth
                                )
                                for i in range(_TILE):
                                    to, mix = mixes + (c + i) * pitch + j, tile[i]
                                    if not fresh:
                                        mix = fma(load(scratch, to), decay, mix)
                                    store(scratch, to, mix * share)
                    _from_lanes(scratch, mixes, pitch, count, out, own)


@_inline
def _half_tile(a: Any, at: int, across: int, to: int, step: int, depth: int) -> Any:
    """A tile of half the lanes, in half the time."""
    c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = full(a, 0)
    for k in range(at, at + depth):
        column = load(a, to)
        c0 = fma_half(a, k, column, c0)
        c1 = fma_half(a, k + across, column, c1)
        c2 = fma_half(a, k + 2 * across, column, c2)
        c3 = fma_half(a, k + 3 * across, column, c3)
        c4 = fma_half(a, k + 4 * across, column, c4)
        c5 = fma_half(a, k + 5 * across, column, c5)
        c6 = fma_half(a, k + 6 * across, column, c6)
        c7 = fma_half(a, k + 7 * across, column, c7)
        to += step
    return c0, c1, c2, c3, c4, c5, c6, c7


@_inline
def _add_product(
    scratch: Any,
    left: int,
    pitch: int,
    right: int,
    stride: int,
    count: int,
    depth: int,
    add: bool,
    out: Any,
    to: int,
) -> None:
    """Set one head of ``depth`` rows to, or add to it, ``[depth, count] · [count, width]``."""
    row, width = out.shape[1] * out.shape[2], out.shape[2]
    for r in range(0, depth, _TILE):
        _fetch(out, to + (r + _TILE) * row, _TILE)
        for c in range(0, width, lanes(out)):
            at = left + r * pitch
            if 2 * (width - c) <= lanes(out):
                tile = _half_tile(scratch, at, pitch, right + c, stride, count)
            else:
                tile = multiply_tile(scratch, at, pitch, 1, scratch, right + c, stride, count)
            for i in range(_TILE):
                if r + i < depth:
                    at, value = to + (r + i) * row + c, tile[i]
                    if add:
                        value = value + load_first(out, at, width - c)
                    store_first(out, at, width - c, value)


@kernel()
def _backward(
    q: Any,
    k: Any,
    v: Any,
    shared: bool,
    q_ptr: Any,
    k_ptr: Any,
    scale: float,
    cuts: Any,
    piece: int,
    stride: int,
    scratch: Any,
    out: Any,
    stats: Any,
    grad: Any,
    spills: Any,
    for_q: Any,
    for_k: Any,
    for_v: Any,
) -> None:
    """A part that starts inside a segment sums for its keys in the rows from ``spills[part]``."""
    rows, heads, width = q.shape
    step, pitch = lanes(q), piece + _GRAIN // 2
    for part in prange(len(cuts) - 1):
        queries = np.int64(part) * scratch.shape[1]
        grads = queries + stride * pitch
        results = grads + stride * pitch
        means = results + stride * pitch
        weights = means + pitch
        slopes = weights + _KEYS * pitch
        query_rows = slopes + _KEYS * pitch
        grad_rows = query_rows + piece * stride
        keys = grad_rows + piece * stride
        values = keys if shared else keys + _KEYS * stride
        for s in range(cuts[part, 0], min(cuts[part + 1, 0] + 1, len(q_ptr) - 1)):
            first, end = _span(cuts, np.int64(part), s, q_ptr[s + 1] - q_ptr[s])
            shift = spills[part] - k_ptr[s] if first else 0
            for start in range(q_ptr[s] + first, q_ptr[s] + end, piece):
                count = min(piece, q_ptr[s] + end - start, q_ptr[s + 1] - start)
                add = start > q_ptr[s] + first
                for head in range(heads):
                    own = (start * heads + head) * width
                    _to_lanes(q, own, count, scale * _BITS, scratch, queries, pitch)
                    _to_lanes(grad, own, count, 1.0, scratch, grads, pitch)
                    _to_lanes(out, own, count, 1.0, scratch, results, pitch)
                    _copy(q, own, count, scratch, query_rows, stride)
                    _copy(grad, own, count, scratch, grad_rows, stride)
                    for j in range(0, count, step):
                        mean = full(q, 0)  # Of the weights' gradients, under those weights.
                        for at in range(j, width * pitch, pitch):
                            mean = fma(load(scratch, grads + at), load(scratch, results + at), mean)
                            store(scratch, results + at, full(q, 0))
                        store(scratch, means + j, mean)
                    for block in range(k_ptr[s], k_ptr[s + 1], _KEYS):
                        depth, at = min(_KEYS, k_ptr[s + 1] - block), (block * heads + head) * width
                        _copy(k, at, depth, scratch, keys, stride)
                        _copy(v, at, 0 if shared else depth, scratch, values, stride)
                        for j in range(0, count, step):
                            at, mean = 2 * head * rows + start + j, load(scratch, means + j)
                            peak = load_first(stats, at, count - j)
                            share = load_first(stats, at + rows, count - j)
                            for r in range(0, depth, _TILE):
                                at = keys + r * stride
                                tile = multiply_tile(
                                    scratch, at, stride, 1, scratch, queries + j, pitch, width
                                )
                                for i in range(_TILE):
                                    store(scratch, weights + (r + i) * pitch + j, tile[i] - peak)
                            for at in range(weights + j, weights + depth * pitch, pitch):
                                store(scratch, at, exp2(load(scratch, at)) * share)
                            for r in range(0, depth, _TILE):
                                at = values + r * stride
                                tile = multiply_tile(
                                    scratch, at, stride, 1, scratch, grads + j, pitch, width
                                )
                                for i in range(_TILE):
                                    at = (r + i) * pitch + j
                                    weight = load(scratch, weights + at) * full(q, scale)
                                    store(scratch, slopes + at, weight * (tile[i] - mean))
                            for c in range(0, width, _TILE):
                                tile = multiply_tile(
                                    scratch, keys + c, 1, stride, scratch, slopes + j, pitch, depth
                                )
                                for i in range(_TILE):
                                    to = results + (c + i) * pitch + j
                                    store(scratch, to, load(scratch, to) + tile[i])
                        to = ((block + shift) * heads + head) * width
                        _add_product(
                            scratch, slopes, pitch, query_rows, stride, count, depth, add, for_k, to
                        )
                        _add_product(
                            scratch,
                            weights,
                            pitch,
                            grad_rows,
                            stride,
                            count,
                            depth,
                            add or shared,
                            for_v,
                            to,
                        )
                    _from_lanes(scratch, results, pitch, count, for_q, own)


def _arguments(
    q: Tensor, k: Tensor, v: Tensor | None, q_ptr: Tensor, k_ptr: Tensor, scale: float
) -> tuple[tuple[Any, ...], np.ndarray, float]:
    """The arguments that both kernels start with, the cuts among them, and the work."""
    rows, heads, width = q.shape
    work = rows * (len(k) / max(len(k_ptr) - 1, 1) + 16) * heads * width / 4
    cuts = np.zeros((buffers.shares(work) + 1, 2), np.int64)
    _cut(q_ptr, k_ptr, cuts, work=0)
    # A spare cache line keeps the rows of a matrix out of each other's cache sets.
    stride = -(-width // _GRAIN) * _GRAIN + _GRAIN // 2
    piece = min(max(256 // width, 2), 8, rows // _GRAIN + 1) * _GRAIN
    size = (5 * stride + 2 * _KEYS + 2) * (piece + _GRAIN // 2) + 2 * _KEYS * stride
    scratch = q.new_zeros(len(cuts) - 1, size)
    k = k.contiguous()
    tensors = q.contiguous(), k, k if v is None else v.contiguous()
    return (*tensors, v is None, q_ptr, k_ptr, scale, cuts, piece, stride, scratch), cuts, work


@operator(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.size(1), 2, q.size(0))))
def attention(
    q: Tensor, k: Tensor, v: Tensor | None, q_ptr: Tensor, k_ptr: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The result for ``[rows, heads, width]``, and what the gradients need of the softmax.

    Without ``v`` the keys are the values too.
    """
    arguments, _, work = _arguments(q, k, v, q_ptr, k_ptr, scale)
    out, stats = buffers.empty(q.shape, q.dtype), q.new_zeros(q.size(1), 2, len(q))
    _forward(*arguments, out, stats, work=work)
    return out, stats


def _fake_gradients(q: Tensor, k: Tensor, v: Tensor | None, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v) if x is not None]


@operator(_fake_gradients)
def attention_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    q_ptr: Tensor,
    k_ptr: Tensor,
    scale: float,
    out: Tensor,
    stats: Tensor,
    grad: Tensor,
) -> list[Tensor]:
    """The gradients of :func:`attention` for ``q``, ``k`` and any ``v``."""
    arguments, cuts, work = _arguments(q, k, v, q_ptr, k_ptr, scale)
    bounds = k_ptr.numpy()
    spilled = [bounds[s : s + 2] if inside else (0, 0) for s, inside in cuts[:-1]]
    # A part without queries writes nothing.
    sizes = np.diff(np.array(spilled))[:, 0] * (cuts[1:] != cuts[:-1]).any(1)
    spills = len(k) + np.cumsum(sizes) - sizes
    shape = len(k) + int(sizes.sum()), *k.shape[1:]
    for_q = buffers.empty(q.shape, q.dtype)
    totals = [buffers.empty(shape, q.dtype) for _ in range(1 if v is None else 2)]
    given = out.contiguous(), stats.contiguous(), grad.contiguous()
    _backward(*arguments, *given, spills, for_q, totals[0], totals[-1], work=work)
    for (start, end), spill, size in zip(spilled, spills, sizes, strict=True):
        for total in totals if size else ():
            total[start:end] += total[spill : spill + size]
    return [for_q, *(total[: len(k)] for total in totals)]
