"""A stack of linear maps and leaky ReLUs on pairs of rows, reduced per element.

A thread owns a run of elements. It lists their pairs a block at a time, across elements and sets,
so that tiny sets fill blocks too, and takes each block through all layers inside the cache. The
backward pass makes the block again and overwrites each layer's output with its gradient.
Rows are padded to whole vectors. ``pyg_sets.ops.pairs`` has the formula.

``graph`` is ``(firsts, counts, sources, self_pairs)``. Partner ``k`` of element ``i`` is row
``firsts[i] + k``, read through ``sources`` unless that is empty, for ``k`` below ``counts[i]``.
The rows of ``pairs`` hold each pair's element, its partner's row, and ``k``.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from pyg_sets.ops.cpu.jit import kernel
from pyg_sets.ops.cpu.product_kernels import TILE, multiply_tile
from pyg_sets.ops.cpu.simd import (
    add_to,
    challenge,
    full,
    lanes,
    load,
    no_winners,
    store_first,
    store_winners,
    where_positive,
)
from pyg_sets.ops.cpu.tiles import helper, inlined

BLOCK = 96


@intrinsic
def _signs(_: Any, vector: Any) -> Any:
    """One bit per lane, set where it is positive."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        positive = builder.fcmp_ordered(">", args[0], args[0].type(None))
        return builder.zext(builder.bitcast(positive, ir.IntType(vector.count)), ir.IntType(32))

    return types.int32(vector), emit


@intrinsic
def _where_set(_: Any, bits: Any, a: Any, b: Any) -> Any:
    """``a`` in the lanes whose bit is set, else ``b``."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        mask = builder.trunc(args[0], ir.IntType(a.count))
        return builder.select(
            builder.bitcast(mask, ir.VectorType(ir.IntType(1), a.count)), *args[1:]
        )

    return a(types.int32, a, a), emit


@inlined
def _next_pairs(
    graph: Any, i: int, done: int, stop: int, winners: Any, marks: Any, pairs: Any
) -> tuple[int, int, int]:
    """List the next block, from element ``i`` on, of whose partners ``done`` were seen.

    Given ``winners``, only they are listed. Returns the count, and where to go on.
    """
    firsts, counts, sources, self_pairs = graph
    count = 0
    while i < stop and count < BLOCK:
        if done == 0:
            for c in range(winners.shape[1]):
                if winners[i, c] >= 0:
                    marks[int(winners[i, c])] = i
        while done < counts[i] and count < BLOCK:
            j = sources[firsts[i] + done] if len(sources) else firsts[i] + done
            pairs[0, count], pairs[1, count], pairs[2, count] = i, j, done
            count += (winners.shape[1] == 0 or marks[done] == i) and (self_pairs or j != i)
            done += 1
        if done == counts[i]:
            i, done = i + 1, 0
    return count, i, done


@helper
def _run_layers(
    own: Any, other: Any, network: Any, layers: int, pairs: Any, count: int, block: Any
) -> None:
    """Fill ``block[layer]`` with the output of each of the first ``layers``."""
    widths, slopes, panels, biases = network
    step, width, stride = lanes(own), own.shape[1], block.shape[2]
    slope = full(own, slopes[0])
    for r in range(count if layers else 0):
        i, j = pairs[0, r] * width, pairs[1, r] * width
        for c in range(0, width, step):
            value = load(own, i + c) + load(other, j + c)
            store_first(block, r * stride + c, step, where_positive(value, value, value * slope))
    for layer in range(1, layers):
        depth, slope = widths[layer - 1], full(own, slopes[layer])
        for c in range(0, widths[layer], step):
            bias = load(biases, (layer - 1) * biases.shape[1] + c)
            panel = (layer - 1) * panels.shape[1] + c * depth
            for r in range(0, count, TILE):
                at = ((layer - 1) * BLOCK + r) * stride
                tile = multiply_tile(block, at, stride, 1, panels, panel, step, depth)
                for k in range(TILE):
                    value = tile[k] + bias
                    value = where_positive(value, value, value * slope)
                    store_first(block, at + (BLOCK + k) * stride + c, step, value)


@inlined
def _run_end(pairs: Any, start: int, count: int) -> int:
    """Where the block's pairs with the same element as pair ``start`` end."""
    end = start + 1
    while end < count and pairs[0, end] == pairs[0, start]:
        end += 1
    return end


@helper
def _forward_part(
    own: Any,
    other: Any,
    network: Any,
    graph: Any,
    span: Any,
    block: Any,
    out: Any,
    winners: Any,
    signs: Any,
) -> None:
    step, width, stride, last = lanes(own), out.shape[1], block.shape[2], len(block) - 1
    pairs = np.empty((3, BLOCK), np.int64)
    everyone, marks = np.empty((0, 0), own.dtype), np.empty(0, np.int64)
    i, stop, pair, done = span[0], span[1], span[2], 0
    while i < stop:
        count, i, done = _next_pairs(graph, i, done, stop, everyone, marks, pairs)
        _run_layers(own, other, network, last + 1, pairs, count, block)
        start = 0
        while start < count:
            end = _run_end(pairs, start, count)
            for c in range(0, width, step):
                at, to = last * BLOCK * stride + c, pairs[0, start] * width + c
                if winners.shape[1]:
                    best = load(out, to)
                    rows = no_winners(best)
                    for r in range(start, end):
                        value = load(block, at + r * stride)
                        best, rows = challenge(best, rows, value, pairs[2, r])
                    store_first(out, to, step, best)
                    store_winners(winners, to, step, rows, 0)
                else:
                    total = full(own, 0)
                    for r in range(start, end):
                        value = load(block, at + r * stride)
                        total = total + value
                        if len(signs):
                            signs[pair + r, c // step] = _signs(value)
                    add_to(out, to, total)
            start = end
        pair += count


@kernel()
def forward(
    own: Any,
    other: Any,
    network: Any,
    graph: Any,
    spans: Any,
    blocks: Any,
    out: Any,
    winners: Any,
    signs: Any,
) -> None:
    """Add each pair's output to ``out``; or, if ``winners`` has columns, keep the greatest.

    A row of ``spans`` is a thread's first element, its end, and the number of its first pair.
    If ``signs`` has rows, it gets the signs of each pair's output.
    """
    for part in prange(len(spans)):
        _forward_part(own, other, network, graph, spans[part], blocks[part], out, winners, signs)


@helper
def _back_through(
    layer: int, widths: Any, slopes: Any, panels: Any, count: int, block: Any, totals: Any
) -> None:
    """Add to a layer's gradients, the bias's in the last row, and pass the gradient on."""
    step, stride, (height, width) = lanes(block), block.shape[2], totals.shape
    before, after = (layer - 1) * BLOCK * stride, layer * BLOCK * stride
    for c in range(0, widths[layer], step):
        column = full(block, 0)
        for r in range(count):
            column = column + load(block, after + r * stride + c)
        add_to(totals, (height - 1) * width + c, column)
        for top in range(0, widths[layer - 1], TILE):
            tile = multiply_tile(block, before + top, 1, stride, block, after + c, stride, count)
            for k in range(TILE):
                add_to(totals, (top + k) * width + c, tile[k])
    depth, slope = widths[layer], full(block, slopes[layer - 1])
    for c in range(0, widths[layer - 1], step):
        panel = (layer - 1) * panels.shape[1] + c * depth
        for r in range(0, count, TILE):
            tile = multiply_tile(block, after + r * stride, stride, 1, panels, panel, step, depth)
            for k in range(TILE):
                at = before + (r + k) * stride + c
                value = where_positive(load(block, at), tile[k], tile[k] * slope)
                store_first(block, at, step, value)


@helper
def _backward_part(
    own: Any, other: Any, network: Any, graph: Any, span: Any, block: Any, given: Any, found: Any
) -> None:
    widths, slopes, _, _ = network
    grad, winners, signs, transposed, largest = given
    for_own, for_other, totals = found
    step, width, stride, last = lanes(own), grad.shape[1], block.shape[2], len(block) - 1
    pairs, marks = np.empty((3, BLOCK), np.int64), np.full(largest, -1)
    slope, zero, half = full(own, slopes[last]), full(own, 0), full(own, 0.5)
    layers = last if winners.shape[1] or len(signs) else last + 1
    i, stop, pair, shift, done = span[0], span[1], span[2], span[3], 0
    while i < stop:
        count, i, done = _next_pairs(graph, i, done, stop, winners, marks, pairs)
        _run_layers(own, other, network, layers, pairs, count, block)
        for r in range(count):
            at, row = (last * BLOCK + r) * stride, pairs[0, r] * width
            for c in range(0, width, step):
                value = load(grad, row + c)
                if winners.shape[1]:
                    miss = load(winners, row + c) - full(own, pairs[2, r])
                    value = where_positive(half - miss * miss, value, zero)
                elif len(signs):
                    value = _where_set(signs[pair + r, c // step], value, value * slope)
                else:
                    value = where_positive(load(block, at + c), value, value * slope)
                store_first(block, at + c, step, value)
        for layer in range(last, 0, -1):
            _back_through(layer, widths, slopes, transposed, count, block, totals[layer - 1])
        start = 0
        while start < count:
            end = _run_end(pairs, start, count)
            for c in range(0, own.shape[1], step):
                total = zero
                for r in range(start, end):
                    value = load(block, r * stride + c)
                    total = total + value
                    add_to(for_other, (pairs[1, r] + shift) * own.shape[1] + c, value)
                add_to(for_own, pairs[0, start] * own.shape[1] + c, total)
            start = end
        pair += count


@kernel()
def backward(
    own: Any,
    other: Any,
    network: Any,
    graph: Any,
    spans: Any,
    blocks: Any,
    given: Any,
    for_own: Any,
    for_other: Any,
    totals: Any,
) -> None:
    """The gradients of :func:`forward`.

    Two threads may share a set, so each adds to its own rows of ``for_other``, which lie further
    on by the fourth entry of its span. Winners come as floats, so that lanes can compare them.
    """
    for part in prange(len(spans)):
        found = for_own, for_other, totals[part]
        _backward_part(own, other, network, graph, spans[part], blocks[part], given, found)
