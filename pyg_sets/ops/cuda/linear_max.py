"""A linear map, batch norm and a maximum over sets, without ever storing the wide product.

Sets are cut into pieces. A tile holds a run of rows from each of several pieces, so one kernel
suits balls of 16 points and clouds of a million. A second kernel merges each set's pieces.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sets.ops.cuda.norm import Norm, merged, new_parts, store_parts, terms, tile_moments
from pyg_sets.ops.cuda.product import (
    Map,
    Tiling,
    is_narrow,
    kept,
    place,
    precision,
    run_tiles,
    tile,
)
from pyg_sets.ops.cuda.tiles import launch

RUN, SHORTEST_PIECE = 16, 64
_TILES, _WIDE_TILES = Tiling(64, 64, 32, 4, 1), Tiling(128, 128, 32, 8, 1)
_MERGE = {"SETS": 8, "CHANNELS": 64, "num_warps": 4}
_TOP = tl.constexpr(2**31 - 1)


class Pieces:
    """The greatest of each piece of each set, where a channel's ``gain`` is not negative.

    ``size`` is that of every set, or 0 if they differ. With ``moments``, ``parts`` holds those of
    the rows that ``mask`` keeps.
    """

    def __init__(
        self,
        z: Map,
        gain: Tensor | None,
        ptr: Tensor,
        size: int,
        largest: int,
        dtype: torch.dtype,
        mask: Tensor | None,
        moments: bool,
    ) -> None:
        self.sets, self.dtype = len(ptr) - 1, dtype
        length = max(SHORTEST_PIECE, math.isqrt(largest) // RUN * RUN)
        self.cut = ptr, self.sets, size, length
        count = self.sets * -(-size // length) if size else self.sets + len(z.x) // length
        tiling = _WIDE_TILES if z.width > _TILES.CHANNELS else _TILES
        tiles = -(-count // (tiling.ROWS // RUN))
        self.keys, self.winners = (
            ptr.new_empty(count, z.width, dtype=torch.int32) for _ in range(2)
        )
        self.parts = new_parts(z.weight, tiles) if moments else None
        arguments = gain, mask, self.parts, self.keys, self.winners, count, *self.cut
        mode = precision(z.x, dtype, is_narrow(z))
        run_tiles(_peaks, z, tiling, tiles, mode, *arguments, RUN=RUN)

    def maxima(self, norm: Norm) -> tuple[Tensor, Tensor]:
        """Each set's maximum after ``norm``, and its first row (int32); 0 and −1 if empty."""
        width = self.keys.size(1)
        out, winners = (self.keys.new_empty(self.sets, width, dtype=d) for d in (self.dtype, None))
        programs = -(-self.sets // _MERGE["SETS"]) * -(-width // _MERGE["CHANNELS"])
        arguments = self.keys, self.winners, norm, out, winners, width, *self.cut
        launch(_merge, programs, out.device, *arguments, **_MERGE)
        return out, winners


@triton.jit
def _first_piece(which: tl.tensor, ptr: tl.tensor, size: tl.tensor, length: tl.tensor) -> Any:
    """Sets of mixed sizes may get an empty piece each, so that this needs no table."""
    if size > 0:
        first = which * tl.cdiv(size, length)
    else:
        first = which + tl.load(ptr + which).to(tl.int32) // length
    return first


@triton.jit
def _flipped(bits: tl.tensor) -> Any:
    """From the bits of floats to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & _TOP)


@triton.jit
def _signs(gain: tl.tensor) -> Any:
    return tl.where(gain > 0, 1.0, tl.where(gain < 0, -1.0, 0.0))


@triton.jit(do_not_specialize=["count", "ptr", "sets", "size", "length"])
def _peaks(
    z: tl.tuple,
    gain: tl.tensor,
    mask: tl.tensor,
    parts: tl.tensor,
    keys: tl.tensor,
    winners: tl.tensor,
    count: tl.int32,
    ptr: tl.tensor,
    sets: tl.int32,
    size: tl.int32,
    length: tl.int32,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = ROWS // RUN
    part, channel = place(z.width, CHANNELS)
    lane = tl.arange(0, ROWS)
    piece = part.to(tl.int32) * PIECES + lane // RUN
    if size > 0:
        which = tl.minimum(piece // tl.cdiv(size, length), sets - 1)
    else:
        which, step = piece * 0, sets
        while step > 1:
            step = (step + 1) // 2
            later = tl.minimum(which + step, sets - 1)
            which = tl.where(_first_piece(later, ptr, size, length) <= piece, later, which)
    stop = tl.load(ptr + which + 1)
    start = tl.load(ptr + which) + (piece - _first_piece(which, ptr, size, length)) * length
    stop = tl.minimum(stop, start + length)

    signs = tl.full([CHANNELS], 1, tl.float32)
    if gain is not None:
        signs = _signs(tl.load(gain + channel, channel < z.width, 0))
    best = tl.full((CHANNELS, PIECES), -_TOP - 1, tl.int32)
    winner = tl.full((CHANNELS, PIECES), -1, tl.int32)
    moments = 0.0, signs * 0, signs * 0
    done, longest = 0, tl.max(stop - start)
    while done < longest:
        row = start + done + lane % RUN
        inside = row < stop
        values = tile(z, tl.where(inside, row, 0), channel, None, DEPTH, PRECISION)
        if parts is not None:
            moments = merged(moments, tile_moments(values, kept(mask, row, inside)))
        values = values * signs[:, None] + 0.0  # No −0, which would rank below 0.
        ranks = tl.where(values == values, _flipped(values.to(tl.int32, bitcast=True)), _TOP)
        ranks = tl.where(inside[None, :], ranks, -_TOP - 1).reshape(CHANNELS, PIECES, RUN)
        peak = tl.max(ranks, 2)
        rows = row.to(tl.int32).reshape(1, PIECES, RUN)
        first = tl.min(tl.where(ranks == peak[:, :, None], rows, _TOP), 2)
        best, winner = tl.maximum(best, peak), tl.where(peak > best, first, winner)
        done += RUN
    own = part * PIECES + tl.arange(0, PIECES)
    at, real = own * z.width + channel[:, None], (own < count) & (channel < z.width)[:, None]
    tl.store(keys + at, best, real)
    tl.store(winners + at, winner, real)
    if parts is not None:
        store_parts(parts, part, channel, z.width, moments)


@triton.jit(do_not_specialize=["ptr", "sets", "size", "length"])
def _merge(
    keys: tl.tensor,
    piece_winners: tl.tensor,
    norm: tl.tuple,
    out: tl.tensor,
    winners: tl.tensor,
    width: tl.tensor,
    ptr: tl.tensor,
    sets: tl.int32,
    size: tl.int32,
    length: tl.int32,
    SETS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    part, channel = place(width, CHANNELS)
    which = part.to(tl.int32) * SETS + tl.arange(0, SETS)
    first = _first_piece(tl.minimum(which, sets), ptr, size, length)
    count = _first_piece(tl.minimum(which + 1, sets), ptr, size, length) - first
    best = tl.full((SETS, CHANNELS), -_TOP - 1, tl.int32)
    winner = tl.full((SETS, CHANNELS), -1, tl.int32)
    for done in range(tl.max(count)):
        at = (first + done).to(tl.int64)[:, None] * width + channel
        real = (done < count)[:, None] & (channel < width)
        peak, row = tl.load(keys + at, real, -_TOP - 1), tl.load(piece_winners + at, real, -1)
        best, winner = tl.maximum(best, peak), tl.where(peak > best, row, winner)
    mean, inverse, gain, bias = terms(norm, channel, width)
    values = _flipped(best).to(tl.float32, bitcast=True) * _signs(gain)
    values = tl.where(winner < 0, 0, (values - mean) * inverse * gain + bias)
    at = which.to(tl.int64)[:, None] * width + channel
    real = (which < sets)[:, None] & (channel < width)
    tl.store(out + at, values, real)
    tl.store(winners + at, winner, real)
