"""Sums of outer products of many rows, from which their mean and covariance follow."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sets.ops.cuda.product import kept, multiply, place, precision
from pyg_sets.ops.cuda.tiles import launch

# About this many programs fill a card.
PROGRAMS = 1024
_BY_WIDTH = (
    {"LEFT": 32, "RIGHT": 32, "ROWS": 64, "num_warps": 2, "num_stages": 3},
    {"LEFT": 64, "RIGHT": 64, "ROWS": 32, "num_warps": 4, "num_stages": 2},
    {"LEFT": 128, "RIGHT": 64, "ROWS": 32, "num_warps": 4, "num_stages": 2},
)


def origin(x: Tensor, mask: Tensor | None) -> Tensor:
    """A point amid the kept rows, so that sums about it keep their digits: a sample's mean."""
    total, width = x.shape
    point = x.new_empty(width, dtype=torch.float32)
    launch(_origin, -(-width // 16), x.device, x, mask, point, width, total, CHANNELS=16, ROWS=512)
    return point


@triton.jit(do_not_specialize=["total"])
def _origin(
    x: tl.tensor,
    mask: tl.tensor,
    point: tl.tensor,
    width: tl.tensor,
    total: tl.int64,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    channel, lane = place(width, CHANNELS)[1], tl.arange(0, ROWS).to(tl.int64)
    row = lane * 2654435761 % total  # A prime step keeps time with no mask.
    counted = kept(mask, row, lane < total)
    rows = tl.load(x + row[:, None] * width + channel, counted[:, None] & (channel < width), 0)
    count = tl.maximum(tl.sum(counted.to(tl.float32)), 1)
    tl.store(point + channel, tl.sum(rows.to(tl.float32), 0) / count, channel < width)


def spread(x: Tensor, origin: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """``[d, 1]ᵀ d`` for ``d = x − origin``, over the rows that ``mask`` keeps, in float32."""
    total, width = x.shape
    options = _BY_WIDTH[(width > 32) + (width > 64)]
    blocks = -(-width // options["LEFT"]) * -(-width // options["RIGHT"])
    length = 128 * -(-total * blocks // (128 * PROGRAMS))
    parts = x.new_empty(-(-total // length), width + 1, width, dtype=torch.float32)
    arguments = x, origin, mask, parts, width, total, length, precision(x, dtype)
    launch(_spread, len(parts) * blocks, x.device, *arguments, **options)
    return parts.sum(0)


@triton.jit(do_not_specialize=["total", "length"])
def _spread(
    x: tl.tensor,
    origin: tl.tensor,
    mask: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    total: tl.int64,
    length: tl.int32,
    PRECISION: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rest, j = place(width, RIGHT)
    part, block = rest // tl.cdiv(width, LEFT), (rest % tl.cdiv(width, LEFT)).to(tl.int32)
    i = block * LEFT + tl.arange(0, LEFT)
    products, sums = tl.zeros((LEFT, RIGHT), tl.float32), tl.zeros((ROWS, RIGHT), tl.float32)
    zero_left, zero_right = tl.load(origin + i, i < width, 0), tl.load(origin + j, j < width, 0)
    for done in range(0, length, ROWS):
        row = part * length + done + tl.arange(0, ROWS)
        valid = row < total
        left = tl.load(x + row[None, :] * width + i[:, None], valid & (i < width)[:, None], 0)
        right = tl.load(x + row[:, None] * width + j[None, :], valid[:, None] & (j < width), 0)
        right = tl.where(kept(mask, row, valid)[:, None], right - zero_right[None, :], 0)
        sums += right
        products = multiply(left - zero_left[:, None], right, products, PRECISION)
    parts += part * (width + 1) * width + j
    tl.store(parts + i[:, None] * width, products, (i < width)[:, None] & (j < width))
    tl.store(parts + width * width, tl.sum(sums, 0), j < tl.where(block == 0, width, 0))
