"""Batch norm's statistics, gathered from tiles and applied to them.

Each program leaves a count, a mean and a sum of squares about that mean, so no digits cancel.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pyg_sets.ops.cuda.tiles import launch

_BLOCK = 1024


class Norm(NamedTuple):
    """``(z − mean) / √(variance + eps) · gain + bias``. Without a gain, only the bias is added."""

    mean: Tensor | None
    variance: Tensor | None
    gain: Tensor | None
    bias: Tensor | None
    eps: float


@triton.jit
def terms(norm: tl.tuple, channel: tl.tensor, width: tl.tensor) -> Any:
    """Each channel's mean, inverse deviation, gain and bias."""
    mean, bias = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.float32)
    inverse, gain = mean + 1, mean + 1
    if norm.gain is not None:
        mean = tl.load(norm.mean + channel, channel < width, 0)
        inverse = tl.rsqrt(tl.load(norm.variance + channel, channel < width, 1) + norm.eps)
        gain = tl.load(norm.gain + channel, channel < width, 0)
    if norm.bias is not None:
        bias = tl.load(norm.bias + channel, channel < width, 0)
    return mean, inverse.to(tl.float32), gain, bias


@triton.jit
def tile_moments(values: tl.tensor, counted: tl.tensor) -> Any:
    """The count, the mean and the sum of squares of the ``counted`` rows of a tile."""
    count = tl.sum(counted.to(tl.float32))
    mean = tl.sum(tl.where(counted[None, :], values, 0), 1) / tl.maximum(count, 1)
    offsets = tl.where(counted[None, :], values - mean[:, None], 0)
    return count, mean, tl.sum(offsets * offsets, 1)


@triton.jit
def merged(first: tl.tuple, second: tl.tuple) -> Any:
    """The moments of two groups of rows together (Chan, Golub and LeVeque, 1979)."""
    count, gap = first[0] + second[0], second[1] - first[1]
    share = second[0] / tl.maximum(count, 1)
    return count, first[1] + gap * share, first[2] + second[2] + gap * share * first[0] * gap


def new_parts(weight: Tensor, parts: int) -> Tensor:
    """Room for what :func:`store_parts` writes of each part's moments."""
    return weight.new_empty(3, weight.size(0), parts)


@triton.jit
def store_parts(
    parts: tl.tensor, part: tl.tensor, channel: tl.tensor, width: tl.tensor, values: tl.tuple
) -> None:
    """Write each of ``values`` to ``[value, channel, part]``, in a grid that ``place`` divides."""
    count = (tl.num_programs(0) // tl.cdiv(width, channel.shape[0])).to(tl.int64)
    for i in tl.static_range(len(values)):
        tl.store(parts + (i * width + channel) * count + part, values[i], channel < width)


def finish(parts: Tensor, running: list[Tensor], momentum: float) -> Tensor:
    """Each channel's mean, variance, and the weight of a row in them; ``running`` is updated.

    ``running`` is a norm's mean, variance and count. Fewer than two rows use it as it is.
    """
    _, width, count = parts.shape
    statistics = parts.new_empty(3, width)
    arguments = parts, statistics, *running, momentum, count
    launch(_finish, width, parts.device, *arguments, BLOCK=_BLOCK, num_warps=8)
    return statistics


@triton.jit(do_not_specialize=["count"])
def _finish(
    parts: tl.tensor,
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    batches: tl.tensor,
    momentum: tl.float32,
    count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    channel, width = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    zeros = tl.zeros([BLOCK], tl.float32)
    lanes = zeros, zeros, zeros
    for done in range(0, count, BLOCK):
        part = done + tl.arange(0, BLOCK)
        at = parts + channel * count + part
        found = (
            tl.load(at, part < count, 0),
            tl.load(at + width * count, part < count, 0),
            tl.load(at + 2 * width * count, part < count, 0),
        )
        lanes = merged(lanes, found)
    rows = tl.sum(lanes[0])
    mean = tl.sum(lanes[0] / tl.maximum(rows, 1) * lanes[1])
    squares = tl.sum(lanes[2] + lanes[0] * (lanes[1] - mean) * (lanes[1] - mean))
    old_mean, old_variance = tl.load(running_mean + channel), tl.load(running_variance + channel)
    earlier, own = tl.load(batches), rows > 1
    tl.debug_barrier()  # Every warp has read what one of them is about to write.
    tl.store(statistics + channel, tl.where(own, mean, old_mean))
    tl.store(statistics + width + channel, tl.where(own, squares / rows, old_variance))
    tl.store(statistics + 2 * width + channel, tl.where(own, 1 / rows, 0))
    tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), own)
    unbiased = squares / (rows - 1)
    tl.store(running_variance + channel, old_variance + momentum * (unbiased - old_variance), own)
    tl.store(batches, earlier + 1, own & (channel == 0))
