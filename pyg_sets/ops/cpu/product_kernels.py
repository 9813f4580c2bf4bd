"""Matrix products of many rows with a small matrix, fused with what comes before and after.

A thread owns a run of rows. It copies a block of them into the cache, centring or gating them on
the way, and multiplies tiles of eight rows by one vector of columns in registers, where the
activation or the maximum is then applied. So no wide intermediate ever reaches memory.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.simd import (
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
)
from pyg_sets.ops.cpu.simd_activations import activated, before_activation

TILE = 8
BLOCK = 32
GRAM_BLOCK = 128

_inline = njit(forceinline=True, error_model="numpy")


@_inline
def multiply_tile(
    a: Any, at: int, across: int, down: int, b: Any, to: int, step: int, depth: int
) -> Any:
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
    return before_activation(value, opened, slope, grad)


@kernel()
def multiply(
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
    """``out`` becomes, or gains, ``act([x − centre, gated grad] · panels + table[index])``."""
    depth, step, width, stride = panels.shape[1], lanes(x), out.shape[1], blocks.shape[2]
    for part in prange(len(cuts) - 1):
        home = part * BLOCK * stride
        for start in range(cuts[part], cuts[part + 1], BLOCK):
            count = min(BLOCK, cuts[part + 1] - start)
            for r in range(count):
                _copy_centred(x, centre, start + r, blocks, home + r * stride, BLOCK)
                for c in range(0, grad.shape[1], step):
                    value = _gated(grad, gate, gate_slope, start + r, c, BLOCK)
                    to = home + r * stride + x.shape[1] + c
                    store_first(blocks, to, grad.shape[1] - c, value)
            for r in range(0, count, TILE):
                for c in range(0, width, step):
                    tile = multiply_tile(
                        blocks, home + r * stride, stride, 1, panels, c * depth, step, depth
                    )
                    for i in range(TILE):
                        if r + i < count:
                            row = start + r + i
                            entry = index[row] if len(index) else 0
                            value = tile[i] + load_first(table, entry * width + c, width - c)
                            value = activated(value, slope, x)
                            prefetch(out, (row + TILE) * width + c)
                            if add:
                                value = value + load_first(out, row * width + c, width - c)
                            store_first(out, row * width + c, width - c, value)


@kernel()
def multiply_max(
    x: Any, centre: Any, panels: Any, ptr: Any, cuts: Any, blocks: Any, out: Any, winners: Any
) -> None:
    depth, step, width, stride = panels.shape[1], lanes(x), out.shape[1], blocks.shape[2]
    for part in prange(len(cuts) - 1):
        home = part * BLOCK * stride
        for s in range(cuts[part], cuts[part + 1]):
            first, end = ptr[s], ptr[s + 1]
            for c in range(width):
                out[s, c] = -np.inf if end > first else 0
                winners[s, c] = first if end > first else -1
            for start in range(first, end, BLOCK):
                count = min(BLOCK, (end - start + TILE - 1) // TILE * TILE)
                for r in range(count):  # Repeats of the last row fill a tile, and never win.
                    row = min(start + r, end - 1)
                    _copy_centred(x, centre, row, blocks, home + r * stride, BLOCK)
                for c in range(0, width, step):
                    best = load_first(out, s * width + c, width - c)
                    rows = no_winners(best)
                    for r in range(0, count, TILE):
                        at = home + r * stride
                        tile = multiply_tile(blocks, at, stride, 1, panels, c * depth, step, depth)
                        for i in range(TILE):
                            best, rows = challenge(best, rows, tile[i], r + i)
                    store_first(out, s * width + c, width - c, best)
                    store_winners(winners, s * width + c, width - c, rows, start)


@kernel()
def gram(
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
        left = part * GRAM_BLOCK * stride
        right = left if symmetric else left + (x.shape[1] + step - 1) // step * step
        for start in range(cuts[part], cuts[part + 1], GRAM_BLOCK):
            count = min(GRAM_BLOCK, cuts[part + 1] - start)
            for r in range(count):
                _copy_centred(x, centre, start + r, blocks, left + r * stride, TILE)
                for c in range(0, grad.shape[1], step):
                    value = _gated(grad, gate, slope, start + r, c, TILE)
                    store_first(blocks, right + r * stride + c, step, value)
            for c in range(0, width, step):
                column = full(x, 0)
                for r in range(count):
                    column = column + load(blocks, right + r * stride + c)
                add_to(sums, part * width + c, column)
                for top in range(0, min(height, c + step) if symmetric else height, TILE):
                    tile = multiply_tile(
                        blocks, left + top, 1, stride, blocks, right + c, stride, count
                    )
                    for i in range(TILE):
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
def from_winners(x: Any, centre: Any, grad: Any, winners: Any, cuts: Any, totals: Any) -> None:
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
def to_winners(grad: Any, winners: Any, weight: Any, ptr: Any, cuts: Any, out: Any) -> None:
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
def add_rows(grad: Any, gate: Any, slope: float, index: Any, cuts: Any, out: Any) -> None:
    """A thread owns a range of the table's rows, and skips the gradients of the others."""
    width = grad.shape[1]
    for part in prange(len(cuts) - 1):
        for row in range(len(index)):
            if cuts[part] <= index[row] < cuts[part + 1]:
                for c in range(0, width, lanes(grad)):
                    to = index[row] * width + c
                    value = _gated(grad, gate, slope, row, c, TILE)
                    store_first(out, to, width - c, load_first(out, to, width - c) + value)
