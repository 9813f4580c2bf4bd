"""The gradients of :mod:`pyg_sets.ops.cuda.linear_max`.

The maximum's own gradient reaches only the winners. That of the batch statistics reaches every
row, but it is affine in the row, so it costs a square product of the input's width and not the
wide one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sets.ops.cuda.norm import Norm
from pyg_sets.ops.cuda.product import (
    Tiling,
    kept,
    linear_map,
    multiply,
    place,
    precision,
    run_tiles,
    tile,
)
from pyg_sets.ops.cuda.spread import PROGRAMS, origin, spread
from pyg_sets.ops.cuda.tiles import launch, owners

_GATHER = {"CHANNELS": 128, "DEPTH": 32, "num_warps": 4}
_TILES = Tiling(64, 64, 32, 4, 1)


def gradients(
    x: Tensor,
    weight: Tensor,
    norm: Norm,
    share: Tensor | None,
    mask: Tensor | None,
    ptr: Tensor,
    size: int,
    winners: Tensor,
    grad: Tensor,
    for_x: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For ``x`` (empty unless ``for_x``), the weight, and the norm's bias and gain.

    ``share`` is the weight of a row in the batch statistics, if there is a norm.
    """
    width, depth = weight.shape
    zero = None if share is None else origin(x, mask)
    won = _winning_rows(x, zero, winners, grad)
    if zero is None:
        found = won[:-width].view(width, depth), won[-width:].clone(), weight.new_empty(0)
        scaled, pull = weight.T.contiguous(), None
    else:
        found = weight.new_empty(width, depth), weight.new_empty(width), weight.new_empty(width)
        scaled, bend = weight.new_empty(depth, width), weight.new_empty(depth + 1, width)
        sums, centre = spread(x, zero, mask, grad.dtype), torch.empty_like(zero)
        arguments = zero, weight.contiguous(), norm, share, won, sums, found, scaled, bend, centre
        launch(_through_norm, width, x.device, *arguments, depth, BLOCK=128, num_warps=1)
        found[0].addmm_(bend[:-1].T, sums[:-1])
        pull = (bend @ weight, centre) if for_x else None
    rows = _for_rows(x, scaled, pull, mask, ptr, size, winners, grad) if for_x else x.new_empty(0)
    return rows, *found


@triton.jit
def _through_norm(
    zero: tl.tensor,
    weight: tl.tensor,
    norm: tl.tuple,
    share: tl.tensor,
    won: tl.tensor,
    sums: tl.tensor,
    found: tl.tuple,
    scaled: tl.tensor,
    bend: tl.tensor,
    centre: tl.tensor,
    depth: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One channel's algebra. A kept row's share of the gradient is ``[x − centre, 1] bend``."""
    for_weight, for_bias, for_gain = found
    channel, width = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    inverse = tl.rsqrt(tl.load(norm.variance + channel) + norm.eps)
    scale, given = inverse * tl.load(norm.gain + channel), tl.load(won + width * depth + channel)
    part, totals = tl.load(share), sums + depth * depth
    weight, won = weight + channel * depth, won + channel * depth
    # A batch without statistics of its own has a share of 0, and is not centred.
    aligned, drift = tl.where(part > 0, 0, -given * tl.load(norm.mean + channel)), 0.0
    for done in range(0, depth, BLOCK):
        k = done + tl.arange(0, BLOCK)
        own, total = tl.load(weight + k, k < depth, 0), tl.load(totals + k, k < depth, 0)
        back = tl.where(part > 0, -total * part, tl.load(zero + k, k < depth, 0))
        aligned += tl.sum(own * (tl.load(won + k, k < depth, 0) + given * back))
        drift += tl.sum(own * total)
    curve = -aligned * inverse * part * inverse * scale
    for done in range(0, depth, BLOCK):
        k = done + tl.arange(0, BLOCK)
        own, first = tl.load(weight + k, k < depth, 0), tl.load(zero + k, k < depth, 0)
        offset = tl.load(totals + k, k < depth, 0) * part
        rows = tl.load(won + k, k < depth, 0) + given * tl.where(part > 0, -offset, first)
        tl.store(for_weight + channel * depth + k, scale * rows - curve * drift * offset, k < depth)
        tl.store(scaled + k * width + channel, scale * own, k < depth)
        tl.store(bend + k * width + channel, curve * own, k < depth)
        if channel == 0:
            tl.store(centre + k, first + offset, k < depth)
    tl.store(bend + depth * width + channel, -given * part * scale)
    tl.store(for_bias + channel, given)
    tl.store(for_gain + channel, aligned * inverse)


def _winning_rows(x: Tensor, zero: Tensor | None, winners: Tensor, grad: Tensor) -> Tensor:
    """Each channel's sum over the sets of ``grad · (x[winner] − zero)``, then those of ``grad``."""
    (sets, width), depth = grad.shape, x.size(1)
    blocks = -(-width // _GATHER["CHANNELS"]) * -(-depth // _GATHER["DEPTH"])
    length = max(-(-sets * blocks // (2 * PROGRAMS)), 4)
    parts = x.new_empty(-(-sets // length), width * (depth + 1), dtype=torch.float32)
    arguments = x, zero, winners, grad, parts, depth, width, sets, length
    launch(_gather, len(parts) * blocks, x.device, *arguments, **_GATHER)
    return parts.sum(0)


@triton.jit(do_not_specialize=["sets", "length"])
def _gather(
    x: tl.tensor,
    zero: tl.tensor,
    winners: tl.tensor,
    grad: tl.tensor,
    parts: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    sets: tl.int32,
    length: tl.int32,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rest, channel = place(width, CHANNELS)
    part, block = rest // tl.cdiv(depth, DEPTH), (rest % tl.cdiv(depth, DEPTH)).to(tl.int32)
    k = block * DEPTH + tl.arange(0, DEPTH)
    first = tl.zeros([DEPTH], tl.float32)
    if zero is not None:
        first = tl.load(zero + k, k < depth, 0)
    rows, weights = tl.zeros((CHANNELS, DEPTH), tl.float32), tl.zeros([CHANNELS], tl.float32)
    for done in tl.range(0, tl.minimum(length, sets - part * length), loop_unroll_factor=2):
        which = part * length + done
        real = channel < width
        winner = tl.load(winners + which * width + channel, real, -1).to(tl.int64)
        given = tl.where(winner < 0, 0, tl.load(grad + which * width + channel, real, 0))
        found = tl.load(x + winner[:, None] * depth + k, (winner >= 0)[:, None] & (k < depth), 0)
        rows += given.to(tl.float32)[:, None] * (found - first)
        weights += given
    parts += part * width * (depth + 1)
    tl.store(parts + channel[:, None] * depth + k, rows, (channel < width)[:, None] & (k < depth))
    if block == 0:
        tl.store(parts + width * depth + channel, weights, channel < width)


def _for_rows(
    x: Tensor,
    weight: Tensor,
    pull: tuple[Tensor, Tensor] | None,
    mask: Tensor | None,
    ptr: Tensor,
    size: int,
    winners: Tensor,
    grad: Tensor,
) -> Tensor:
    """The winners' ``grad weightᵀ``. With ``pull = A, c``, kept rows add ``[x − c, 1] A``."""
    # Few winners are cheaper to add one by one than to multiply as a mostly empty matrix.
    few = grad.dtype == torch.float32 and grad.numel() <= len(x)
    out = torch.zeros_like(x) if few and pull is None else torch.empty_like(x)
    if pull is not None or not few:
        matrix, centre = pull or (weight, None)  # The square part of `A` is symmetric.
        sets = None if few else (winners, grad, weight, grad.size(1))
        owner = owners(ptr, len(x)) if sets and not size else ptr
        arguments = centre, mask, sets, owner, out, size, len(x)
        z = linear_map(x, matrix)._replace(width=x.size(1))
        run_tiles(_rows, z, _TILES, -(-len(x) // _TILES.ROWS), precision(x, grad.dtype), *arguments)
    if few:
        terms = grad.masked_fill(winners < 0, 0).unsqueeze(2) * weight.T.contiguous()
        out.index_add_(0, winners.clamp(min=0).flatten(), terms.flatten(0, 1))
    return out


@triton.jit(do_not_specialize=["owner", "size", "total"])
def _rows(
    z: tl.tuple,
    centre: tl.tensor,
    mask: tl.tensor,
    sets: tl.tuple,
    owner: tl.tensor,
    out: tl.tensor,
    size: tl.int32,
    total: tl.int32,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    part, channel = place(z.width, CHANNELS)
    row = part * ROWS + tl.arange(0, ROWS)
    valid, wanted = row < total, channel < z.width
    row = tl.minimum(row, total - 1)
    values = tl.zeros((CHANNELS, ROWS), tl.float32)
    if centre is not None:
        values = tile(z, row, channel, centre, DEPTH, PRECISION)
        values += tl.load(z.weight + z.depth * z.depth + channel, wanted, 0)[:, None]
        values = tl.where(kept(mask, row, valid)[None, :], values, 0)
    if sets is not None:
        winners, grad, weight, outputs = sets
        if size > 0:  # noqa: SIM108
            which = (row.to(tl.int32) // size).to(tl.int64)
        else:
            which = tl.load(owner + row)
        for done in range(0, outputs, DEPTH):
            k = done + tl.arange(0, DEPTH)
            at, inside = which[None, :] * outputs + k[:, None], k < outputs
            won = tl.load(winners + at, inside[:, None], -1) == row.to(tl.int32)[None, :]
            right = tl.where(won, tl.load(grad + at, inside[:, None], 0), 0)
            left = tl.load(weight + channel[:, None] * outputs + k, wanted[:, None] & inside, 0)
            values = multiply(left, right, values, PRECISION)
    tl.store(out + row[None, :] * z.width + channel[:, None], values, wanted[:, None] & valid)
