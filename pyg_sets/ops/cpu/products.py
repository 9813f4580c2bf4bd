"""Matrix products of many rows with a small matrix, fused with what comes before and after.

A thread owns a run of rows. It copies a block of them into the cache, centring or gating them on
the way, and multiplies tiles of eight rows by one vector of columns in registers, where the
activation or the maximum is then applied. So no wide intermediate ever reaches memory.
``pyg_sets.ops.products`` has the same functions in torch, with their formulas.
"""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.segment import fake_maxima, find_maxima
from pyg_sets.ops.cpu.simd import (
    VECTOR_BYTES,
    add_to,
    challenge,
    fma,
    full,
    lanes,
    load,
    load_first,
    no_winners,
    prefetch,
    repeat,
    store_first,
    store_winners,
    where_positive,
)
from pyg_sets.ops.library import operator

_TILE = 8
_BLOCK = 32
_GRAM_BLOCK = 128
_NO_INDEX = np.empty(0, np.int64)

_inline = njit(forceinline=True, error_model="numpy")


@_inline
def _tile(a: Any, at: int, across: int, down: int, b: Any, to: int, step: int, depth: int) -> Any:
    """For i below 8, the sum over k of ``a[at + i·across + k·down] · b[to + k·step:]``."""
    c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = full(a, 0)
    for _ in range(depth):
        column = load(b, to)
        c0 = fma(repeat(a, at), column, c0)
        c1 = fma(repeat(a, at + across), column, c1)
        c2 = fma(repeat(a, at + 2 * across), column, c2)
        c3 = fma(repeat(a, at + 3 * across), column, c3)
        c4 = fma(repeat(a, at + 4 * across), column, c4)
        c5 = fma(repeat(a, at + 5 * across), column, c5)
        c6 = fma(repeat(a, at + 6 * across), column, c6)
        c7 = fma(repeat(a, at + 7 * across), column, c7)
        at += down
        to += step
    return c0, c1, c2, c3, c4, c5, c6, c7


@_inline
def _copy_centred(x: Any, centre: Any, row: int, block: Any, to: int, ahead: int) -> None:
    width = x.shape[1]
    for c in range(0, width, lanes(x)):
        prefetch(x, (row + ahead) * width + c)
        value = load_first(x, row * width + c, width - c) - load_first(centre, c, width - c)
        store_first(block, to + c, width - c, value)


@_inline
def _gated(grad: Any, gate: Any, slope: float, row: int, c: int, ahead: int) -> Any:
    width = grad.shape[1]
    prefetch(grad, (row + ahead) * width + c)
    value = load_first(grad, row * width + c, width - c)
    if slope == 1:
        return value
    prefetch(gate, (row + ahead) * width + c)
    opened = load_first(gate, row * width + c, width - c)
    return where_positive(opened, value, value * full(grad, slope))


@kernel()
def _multiply(
    x: Any,
    centre: Any,
    grad: Any,
    gate: Any,
    gate_slope: float,
    panels: Any,
    table: Any,
    index: Any,
    slope: float,
    add: bool,
    cuts: Any,
    blocks: Any,
    out: Any,
) -> None:
    """Set ``out`` to, or add to it, ``leaky([x − centre, gated grad] · panels + table[index or 0])``."""
    depth, step, width, stride = panels.shape[1], lanes(x), out.shape[1], blocks.shape[2]
    for part in prange(len(cuts) - 1):
        home = part * _BLOCK * stride
        for start in range(cuts[part], cuts[part + 1], _BLOCK):
            count = min(_BLOCK, cuts[part + 1] - start)
            for r in range(count):
                _copy_centred(x, centre, start + r, blocks, home + r * stride, _BLOCK)
                for c in range(0, grad.shape[1], step):
                    value = _gated(grad, gate, gate_slope, start + r, c, _BLOCK)
                    to = home + r * stride + x.shape[1] + c
                    store_first(blocks, to, grad.shape[1] - c, value)
            for r in range(0, count, _TILE):
                for c in range(0, width, step):
                    tile = _tile(
                        blocks, home + r * stride, stride, 1, panels, c * depth, step, depth
                    )
                    for i in range(_TILE):
                        if r + i < count:
                            row = start + r + i
                            entry = index[row] if len(index) else 0
                            value = tile[i] + load_first(table, entry * width + c, width - c)
                            value = where_positive(value, value, value * full(x, slope))
                            prefetch(out, (row + _TILE) * width + c)
                            if add:
                                value = value + load_first(out, row * width + c, width - c)
                            store_first(out, row * width + c, width - c, value)


@kernel()
def _multiply_max(
    x: Any, centre: Any, panels: Any, ptr: Any, cuts: Any, blocks: Any, out: Any, winners: Any
) -> None:
    depth, step, width, stride = panels.shape[1], lanes(x), out.shape[1], blocks.shape[2]
    for part in prange(len(cuts) - 1):
        home = part * _BLOCK * stride
        for s in range(cuts[part], cuts[part + 1]):
            first, end = ptr[s], ptr[s + 1]
            for c in range(width):
                out[s, c] = -np.inf if end > first else 0
                winners[s, c] = first if end > first else -1
            for start in range(first, end, _BLOCK):
                count = min(_BLOCK, (end - start + _TILE - 1) // _TILE * _TILE)
                for r in range(count):  # Repeats of the last row fill a tile, and never win.
                    row = min(start + r, end - 1)
                    _copy_centred(x, centre, row, blocks, home + r * stride, _BLOCK)
                for c in range(0, width, step):
                    best = load_first(out, s * width + c, width - c)
                    rows = no_winners(best)
                    for r in range(0, count, _TILE):
                        at = home + r * stride
                        tile = _tile(blocks, at, stride, 1, panels, c * depth, step, depth)
                        for i in range(_TILE):
                            best, rows = challenge(best, rows, tile[i], r + i)
                    store_first(out, s * width + c, width - c, best)
                    store_winners(winners, s * width + c, width - c, rows, start)


@kernel()
def _gram(
    x: Any,
    centre: Any,
    grad: Any,
    gate: Any,
    slope: float,
    cuts: Any,
    blocks: Any,
    totals: Any,
    sums: Any,
) -> None:
    """Each part's ``(x − centre)ᵀ · gated grad`` and column sums of the second factor.

    A ``grad`` without columns stands for ``x − centre``; then only the upper triangle is made.
    """
    step, stride, height, width = lanes(x), blocks.shape[2], totals.shape[1], totals.shape[2]
    symmetric = grad.shape[1] == 0
    for part in prange(len(cuts) - 1):
        left = part * _GRAM_BLOCK * stride
        right = left if symmetric else left + (x.shape[1] + step - 1) // step * step
        for start in range(cuts[part], cuts[part + 1], _GRAM_BLOCK):
            count = min(_GRAM_BLOCK, cuts[part + 1] - start)
            for r in range(count):
                _copy_centred(x, centre, start + r, blocks, left + r * stride, _TILE)
                for c in range(0, grad.shape[1], step):
                    value = _gated(grad, gate, slope, start + r, c, _TILE)
                    store_first(blocks, right + r * stride + c, step, value)
            for c in range(0, width, step):
                column = full(x, 0)
                for r in range(count):
                    column = column + load(blocks, right + r * stride + c)
                add_to(sums, part * width + c, column)
                for top in range(0, min(height, c + step) if symmetric else height, _TILE):
                    tile = _tile(blocks, left + top, 1, stride, blocks, right + c, stride, count)
                    for i in range(_TILE):
                        add_to(totals, (part * height + top + i) * width + c, tile[i])


@_inline
def _list_live(grad: Any, winners: Any, s: int, live: Any) -> int:
    """List the channels of segment ``s`` that have a gradient to pass on."""
    count = 0
    for o in range(grad.shape[1]):  # Without a branch: which ones a ReLU shut is random.
        live[count] = o
        count += (grad[s, o] != 0) & (winners[s, o] >= 0)
    return count


@kernel()
def _from_winners(x: Any, centre: Any, grad: Any, winners: Any, cuts: Any, totals: Any) -> None:
    step, width, channels, stride = lanes(x), x.shape[1], grad.shape[1], totals.shape[2]
    for part in prange(len(cuts) - 1):
        live = np.empty(channels, np.int64)
        for s in range(cuts[part], cuts[part + 1]):
            for i in range(_list_live(grad, winners, s, live)):
                o = live[i]
                at, scale = winners[s, o] * width, full(x, grad[s, o])
                for c in range(0, width, step):
                    prefetch(x, winners[min(s + 1, len(grad) - 1), o] * width + c)
                    value = load_first(x, at + c, width - c) - load_first(centre, c, width - c)
                    add_to(totals, (part * channels + o) * stride + c, value * scale)


@kernel()
def _to_winners(grad: Any, winners: Any, weight: Any, ptr: Any, cuts: Any, out: Any) -> None:
    """A thread owns whole segments, so only it writes their rows."""
    step, width = lanes(out), out.shape[1]
    for part in prange(len(cuts) - 1):
        live = np.empty(grad.shape[1], np.int64)
        for s in range(cuts[part], cuts[part + 1]):
            for row in range(ptr[s], ptr[s + 1]):
                for c in range(0, width, step):
                    store_first(out, row * width + c, width - c, full(out, 0))
            for i in range(_list_live(grad, winners, s, live)):
                o = live[i]
                at, scale = winners[s, o] * width, full(out, grad[s, o])
                for c in range(0, width, step):
                    n = width - c
                    column = load_first(weight, o * width + c, n)
                    store_first(out, at + c, n, fma(scale, column, load_first(out, at + c, n)))


@kernel()
def _add_rows(grad: Any, gate: Any, slope: float, index: Any, cuts: Any, out: Any) -> None:
    """A thread owns a range of the table's rows, and skips the gradients of the others."""
    width = grad.shape[1]
    for part in prange(len(cuts) - 1):
        for row in range(len(index)):
            if cuts[part] <= index[row] < cuts[part + 1]:
                for c in range(0, width, lanes(grad)):
                    to = index[row] * width + c
                    value = _gated(grad, gate, slope, row, c, _TILE)
                    store_first(out, to, width - c, load_first(out, to, width - c) + value)


def _round_up(count: int, x: Tensor) -> int:
    step = max(VECTOR_BYTES // x.element_size(), _TILE)
    return -(-count // step) * step


def _panels(weight: Tensor) -> Tensor:
    """``[out, in]`` as ``[panels, in, vector]``, so that a tile reads its columns in one run."""
    step = VECTOR_BYTES // weight.element_size()
    if spare := -weight.size(0) % step:
        weight = torch.cat([weight, weight.new_zeros(spare, weight.size(1))])
    return weight.reshape(len(weight) // step, step, weight.size(1)).transpose(1, 2).contiguous()


def _blocks(parts: int, rows: int, columns: int, x: Tensor) -> Tensor:
    # A spare cache line keeps the rows of a block out of each other's cache sets.
    return x.new_zeros(parts, rows, _round_up(columns, x) + 64 // x.element_size())


def _check_rows(index: Tensor | None, rows: int) -> None:
    if index is not None and len(index):
        low, high = (int(bound) for bound in index.aminmax())
        if low < 0 or high >= rows:
            raise ValueError(f"the table has {rows} rows, but rows {low} to {high} were asked for")


def _run_multiply(
    x: Tensor,
    centre: Tensor,
    gated: tuple[Tensor, Tensor, float],
    weight: Tensor,
    table: Tensor,
    index: Tensor | None,
    slope: float,
    total: Tensor | None = None,
) -> Tensor:
    out = buffers.empty((len(x), len(weight)), x.dtype) if total is None else total
    work = len(x) * weight.numel() / 8 + out.numel()
    parts = buffers.shares(work)
    _multiply(
        *(x.contiguous(), centre.contiguous(), *gated, _panels(weight), table.contiguous()),
        *(_NO_INDEX if index is None else index.contiguous(), slope, total is not None),
        *(buffers.even_cuts(len(x), parts), _blocks(parts, _BLOCK, weight.size(1), x), out),
        work=work,
    )
    return out


def _gating(grad: Tensor, gate: Tensor | None, slope: float) -> tuple[Tensor, Tensor, float]:
    grad = grad.contiguous()
    return (grad, grad, 1.0) if gate is None else (grad, gate.contiguous(), slope)


def _no_gating(x: Tensor) -> tuple[Tensor, Tensor, float]:
    return _gating(x.new_empty(0, 0), None, 1.0)


def _run_gram(
    x: Tensor, centre: Tensor, gated: tuple[Tensor, Tensor, float], width: int
) -> tuple[Tensor, Tensor]:
    height = x.size(1)
    work = len(x) * (height / 8 + 1) * width
    parts = buffers.shares(work)
    totals = x.new_zeros(
        parts, -(-height // _TILE) * _TILE, _round_up(width, x), dtype=torch.double
    )
    sums = totals.new_zeros(parts, totals.size(2))
    blocks = _blocks(parts, _GRAM_BLOCK, _round_up(height, x) + gated[0].size(1), x)
    cuts = buffers.even_cuts(len(x), parts)
    _gram(x.contiguous(), centre.contiguous(), *gated, cuts, blocks, totals, sums, work=work)
    return totals.sum(0)[:height, :width], sums.sum(0)[:width]


@operator(lambda x, centre, weight, *_: x.new_empty(x.size(0), weight.size(0)))
def affine(
    x: Tensor, centre: Tensor, weight: Tensor, table: Tensor, index: Tensor | None, slope: float
) -> Tensor:
    _check_rows(index, len(table))
    return _run_multiply(x, centre, _no_gating(x), weight, table, index, slope)


@operator(lambda x, centre, weight, ptr: fake_maxima(x, ptr, weight.size(0)))
def affine_max(x: Tensor, centre: Tensor, weight: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
    work = len(x) * (weight.numel() / 8 + len(weight))

    def run(bounds: np.ndarray, cuts: np.ndarray, out: Tensor, winners: Tensor) -> None:
        blocks = _blocks(len(cuts) - 1, _BLOCK, x.size(1), x)
        operands = x.contiguous(), centre.contiguous(), _panels(weight)
        _multiply_max(*operands, bounds, cuts, blocks, out, winners, work=work)

    return find_maxima(run, ptr.numpy(), len(weight), x.dtype, work)


def _fake_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.size(1), dtype=torch.double), x.new_empty(x.size(1), x.size(1)).double()


@operator(_fake_moments)
def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    # A rough centre from a sample saves a pass over the rows; the sums correct for it.
    centre = x[:: max(len(x) // 251, 1)].mean(0)
    upper, sums = _run_gram(x, centre, _no_gating(x), x.size(1))
    shift = sums / len(x)
    return centre + shift, (upper.triu() + upper.triu(1).T) / len(x) - shift.outer(shift)


def _fake_weight_gradient(x: Tensor, centre: Tensor, grad: Tensor, *_: Any) -> Any:
    return x.new_empty(grad.size(1), x.size(1)), x.new_empty(grad.size(1))


@operator(_fake_weight_gradient)
def weight_gradient(
    x: Tensor, centre: Tensor, grad: Tensor, gate: Tensor | None, slope: float
) -> tuple[Tensor, Tensor]:
    product, sums = _run_gram(x, centre, _gating(grad, gate, slope), grad.size(1))
    return x.new_empty(product.T.shape).copy_(product.T), sums.to(x.dtype, copy=True)


@operator(lambda grad, gate, slope, weight: grad.new_empty(grad.size(0), weight.size(1)))
def input_gradient(grad: Tensor, gate: Tensor | None, slope: float, weight: Tensor) -> Tensor:
    nothing, zeros = grad.new_empty(len(grad), 0), grad.new_zeros(1, weight.size(1))
    return _run_multiply(nothing, zeros[0], _gating(grad, gate, slope), weight.T, zeros, None, 1.0)


@operator(lambda *_: None, mutates=("total",))
def add_affine(x: Tensor, centre: Tensor, weight: Tensor, bias: Tensor, total: Tensor) -> None:
    _run_multiply(x, centre, _no_gating(x), weight, bias[None], None, 1.0, total)


@operator(lambda x, centre, grad, winners: x.new_empty(grad.size(1), x.size(1)))
def winners_weight_gradient(x: Tensor, centre: Tensor, grad: Tensor, winners: Tensor) -> Tensor:
    work = grad.numel() * x.size(1)
    cuts = buffers.even_cuts(len(grad), buffers.shares(work))
    totals = x.new_zeros(len(cuts) - 1, grad.size(1), _round_up(x.size(1), x))
    operands = x.contiguous(), centre.contiguous(), grad.contiguous()
    _from_winners(*operands, winners, cuts, totals, work=work)
    return totals[:, :, : x.size(1)].sum(0)


@operator(lambda grad, winners, weight, ptr, rows: grad.new_empty(rows, weight.size(1)))
def winners_input_gradient(
    grad: Tensor, winners: Tensor, weight: Tensor, ptr: Tensor, rows: int
) -> Tensor:
    out, bounds = buffers.empty((rows, weight.size(1)), grad.dtype), ptr.numpy()
    work = (grad.numel() + rows) * weight.size(1)
    cuts = buffers.segment_cuts(bounds, buffers.shares(work))
    _to_winners(grad.contiguous(), winners, weight.contiguous(), bounds, cuts, out, work=work)
    return out


@operator(lambda grad, gate, slope, index, rows: grad.new_empty(rows, grad.size(1)))
def table_gradient(
    grad: Tensor, gate: Tensor | None, slope: float, index: Tensor, rows: int
) -> Tensor:
    _check_rows(index, rows)
    out = buffers.empty((rows, grad.size(1)), grad.dtype).zero_()
    cuts = buffers.even_cuts(rows, buffers.shares(grad.numel()))
    _add_rows(*_gating(grad, gate, slope), index.contiguous(), cuts, out, work=grad.numel())
    return out
