"""A linear map and a maximum over sets in one kernel, so that the wide product is never stored.

A program owns one piece of one set and a block of output channels. It multiplies a block of rows
at a time and keeps the running maximum and its row in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sets.ops.cuda.tiles import INF, NO_ROW, any_size, launch

ROWS, DEPTH, CHANNELS = 32, 32, 128
# A few large sets are cut into pieces of at least PIECE rows, until there are about this many.
PIECES, PIECE = 512, 128


def linear_max(
    x: Tensor, centre: Tensor, weight: Tensor, ptr: Tensor, largest: int
) -> tuple[Tensor, Tensor]:
    """Each set's maximum of ``(x − centre) weightᵀ`` and its first row; 0 and −1 if empty."""
    num_sets, width = len(ptr) - 1, len(weight)
    pieces = max(min(PIECES // max(num_sets, 1), largest // PIECE), 1)
    values = centre.new_empty(num_sets, pieces, width)
    winners = ptr.new_empty(values.shape)
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    launch(
        _linear_max,
        num_sets * pieces * triton.cdiv(width, CHANNELS),
        *(x.contiguous(), centre.contiguous(), weight.T.contiguous(), ptr, values, winners),
        *(x.size(1), width, pieces),
        ROWS=ROWS,
        DEPTH=DEPTH,
        CHANNELS=CHANNELS,
        PRECISION="tf32" if tf32 else "ieee",
        num_stages=2,
    )
    values, piece = values.max(1)
    winners = winners.gather(1, piece.unsqueeze(1)).squeeze(1)
    return values.masked_fill(winners < 0, 0).to(weight.dtype), winners


@any_size
def _linear_max(
    x: tl.tensor,
    centre: tl.tensor,
    weight: tl.tensor,
    ptr: tl.tensor,
    values: tl.tensor,
    winners: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    pieces: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, CHANNELS)
    slot = (tl.program_id(0) // blocks).to(tl.int64)
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)
    first, end = tl.load(ptr + slot // pieces), tl.load(ptr + slot // pieces + 1)
    length = tl.cdiv(end - first, pieces)
    start = first + slot % pieces * length
    end = tl.minimum(end, start + length)

    best = tl.full((CHANNELS,), -INF, tl.float32)
    winner = tl.zeros((CHANNELS,), tl.int64) + tl.where(start < end, start, -1)
    place = tl.arange(0, ROWS)
    while start < end:
        row = tl.minimum(start + place, end - 1)  # Repeats of the last row never win.
        product = tl.zeros((ROWS, CHANNELS), tl.float32)
        done = depth * 0
        while done < depth:
            k = done + tl.arange(0, DEPTH)
            rows = tl.load(x + row[:, None] * depth + k[None, :], k[None, :] < depth, 0)
            rows = rows.to(tl.float32) - tl.load(centre + k, k < depth, 0)[None, :]
            inside = (k[:, None] < depth) & (channel[None, :] < width)
            columns = tl.load(
                weight + k[:, None].to(tl.int64) * width + channel[None, :], inside, 0
            )
            product = tl.dot(rows.to(columns.dtype), columns, product, input_precision=PRECISION)
            done += DEPTH
        # Triton's maximum drops NaNs, so they are looked for on their own.
        broken = product != product
        first_nan = tl.min(tl.where(broken, place[:, None], NO_ROW), 0)
        peak = tl.max(tl.where(broken, -INF, product), 0)
        first_peak = tl.min(tl.where(product == peak[None, :], place[:, None], NO_ROW), 0)
        has_nan = first_nan < NO_ROW
        wins = (best == best) & (has_nan | (peak > best))
        best = tl.where(wins, tl.where(has_nan, float("nan"), peak), best)
        winner = tl.where(wins, start + tl.where(has_nan, first_nan, first_peak), winner)
        start += ROWS
    tl.store(values + slot * width + channel, best, channel < width)
    tl.store(winners + slot * width + channel, winner, channel < width)
