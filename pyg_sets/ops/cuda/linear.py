"""A linear map, batch norm and a leaky ReLU. The map is made anew wherever it is needed.

So a layer keeps only its input, and each pass reads and writes each large tensor once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sets.ops.cuda.norm import Norm, new_parts, store_parts, terms, tile_moments
from pyg_sets.ops.cuda.product import (
    Map,
    Tiling,
    is_narrow,
    kept,
    linear_map,
    place,
    precision,
    run_tiles,
    tile,
)

# Here and in the other kernels, the tiling is among the quickest of 14 on an H100.
_NARROW_TILES, _TILES = Tiling(32, 64, 32, 2, 2), Tiling(64, 64, 32, 4, 3)


def _parts(z: Map) -> int:
    return -(-z.x.size(0) // _TILES.ROWS)


def _run(kernel: Any, z: Map, dtype: torch.dtype, *args: Any) -> None:
    narrow = is_narrow(z)
    tiling = _NARROW_TILES if narrow else _TILES
    run_tiles(kernel, z, tiling, _parts(z), precision(z.x, dtype, narrow), *args, z.x.size(0))


def moments(z: Map, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The moments of the rows that ``mask`` keeps, for ``norm.finish``."""
    parts = new_parts(z.weight, _parts(z))
    _run(_moments, z, dtype, mask, parts)
    return parts


def output(z: Map, norm: Norm, slope: float, dtype: torch.dtype) -> Tensor:
    """``leaky_relu(norm(z), slope)``."""
    out = z.x.new_empty(z.x.size(0), z.width, dtype=dtype)
    _run(_output, z, dtype, norm, slope, out)
    return out


def gradients(
    z: Map, norm: Norm, share: Tensor, mask: Tensor | None, slope: float, grad: Tensor, for_x: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For ``x``, the weight, the table, and the norm's bias and gain. What is unwanted is empty.

    ``share`` is the weight of a row in the statistics.
    """
    dtype, new, narrow = grad.dtype, z.weight.new_empty, is_narrow(z)
    parts = new(2, z.width, _parts(z))
    _run(_gradient_sums, z, dtype, norm, slope, grad, parts)
    sums = parts.sum(2)
    for_table = new(0) if z.table is None else z.weight.new_zeros(z.table.shape)
    in_order = z.rows is not None and torch.are_deterministic_algorithms_enabled()
    for_z = torch.empty_like(grad) if for_x or in_order or not narrow else None
    added = None if z.table is None or in_order else for_table
    columns = new(_parts(z), z.depth, z.width) if narrow else None
    _run(_map_gradient, z, dtype, norm, slope, grad, mask, share, sums, for_z, added, columns)

    for_weight = for_z.T @ z.x.to(dtype) if columns is None else columns.sum(0).T  # type: ignore[union-attr]
    for_rows = z.x.new_empty(0)
    if for_z is not None and z.rows is not None and in_order:
        for_table.index_add_(0, z.rows, for_z.float())
    if for_z is not None and for_x and dtype == torch.float32:
        plain = Norm(None, None, None, None, 0.0)
        for_rows = output(linear_map(for_z, z.weight.T), plain, 1.0, dtype)
    elif for_z is not None and for_x:
        for_rows = (for_z @ z.weight.to(dtype)).to(z.x.dtype)
    return for_rows, for_weight.float().contiguous(), for_table, sums


@triton.jit
def _own_tile(
    z: tl.tuple,
    total: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Any:
    part, channel = place(z.width, CHANNELS)
    row = part * ROWS + tl.arange(0, ROWS)
    return part, channel, row, tile(z, tl.minimum(row, total - 1), channel, None, DEPTH, PRECISION)


@triton.jit
def _entries(channel: tl.tensor, row: tl.tensor, width: tl.tensor, total: tl.tensor) -> Any:
    """Where a tile lies in a ``[total, width]`` tensor, and which of its entries exist."""
    return row[None, :] * width + channel[:, None], (channel < width)[:, None] & (row < total)


@triton.jit(do_not_specialize=["total"])
def _moments(
    z: tl.tuple,
    mask: tl.tensor,
    parts: tl.tensor,
    total: tl.int64,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    part, channel, row, values = _own_tile(z, total, CHANNELS, ROWS, DEPTH, PRECISION)
    store_parts(parts, part, channel, z.width, tile_moments(values, kept(mask, row, row < total)))


@triton.jit(do_not_specialize=["total"])
def _output(
    z: tl.tuple,
    norm: tl.tuple,
    slope: tl.float32,
    out: tl.tensor,
    total: tl.int64,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    _, channel, row, values = _own_tile(z, total, CHANNELS, ROWS, DEPTH, PRECISION)
    mean, inverse, gain, bias = terms(norm, channel, z.width)
    values = (values - mean[:, None]) * inverse[:, None] * gain[:, None] + bias[:, None]
    values = tl.where(values < 0, tl.where(slope == 0, 0, values * slope), values)
    at, real = _entries(channel, row, z.width, total)
    tl.store(out + at, values, real)


@triton.jit
def _before_activation(
    values: tl.tensor, known: tl.tuple, slope: tl.tensor, grad: tl.tensor, real: tl.tensor
) -> Any:
    """The standardised map, and the gradient for the norm's output."""
    mean, inverse, gain, bias = known
    standard = (values - mean[:, None]) * inverse[:, None]
    given = tl.load(grad, real, 0).to(tl.float32)
    return standard, tl.where(standard * gain[:, None] + bias[:, None] > 0, given, given * slope)


@triton.jit(do_not_specialize=["total"])
def _gradient_sums(
    z: tl.tuple,
    norm: tl.tuple,
    slope: tl.float32,
    grad: tl.tensor,
    parts: tl.tensor,
    total: tl.int64,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    part, channel, row, values = _own_tile(z, total, CHANNELS, ROWS, DEPTH, PRECISION)
    at, real = _entries(channel, row, z.width, total)
    known = terms(norm, channel, z.width)
    standard, gated = _before_activation(values, known, slope, grad + at, real)
    store_parts(parts, part, channel, z.width, (tl.sum(gated, 1), tl.sum(gated * standard, 1)))


@triton.jit(do_not_specialize=["total"])
def _map_gradient(
    z: tl.tuple,
    norm: tl.tuple,
    slope: tl.float32,
    grad: tl.tensor,
    mask: tl.tensor,
    share: tl.tensor,
    sums: tl.tensor,
    for_z: tl.tensor,
    for_table: tl.tensor,
    columns: tl.tensor,
    total: tl.int64,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    part, channel, row, values = _own_tile(z, total, CHANNELS, ROWS, DEPTH, PRECISION)
    at, real = _entries(channel, row, z.width, total)
    known = terms(norm, channel, z.width)
    standard, gated = _before_activation(values, known, slope, grad + at, real)
    for_bias = tl.load(sums + channel, channel < z.width, 0) * tl.load(share)
    for_gain = tl.load(sums + z.width + channel, channel < z.width, 0) * tl.load(share)
    counted = kept(mask, row, row < total)[None, :]
    gated -= tl.where(counted, for_bias[:, None] + standard * for_gain[:, None], 0)
    gated *= (known[1] * known[2])[:, None]
    if for_z is not None:
        tl.store(for_z + at, gated, real)
    if columns is not None:  # This tile's share of a narrow weight's gradient.
        for k in range(z.depth):
            column = tl.load(z.x + row * z.depth + k, row < total, 0).to(tl.float32)
            own = columns + (part * z.depth + k) * z.width + channel
            tl.store(own, tl.sum(gated * column[None, :], 1), channel < z.width)
    if for_table is not None:
        shared = tl.load(z.rows + row, row < total, 0).to(tl.int64)
        tl.atomic_add(
            for_table + _entries(channel, shared, z.width, total)[0], gated, real, "relaxed"
        )
