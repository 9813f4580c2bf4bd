"""Tiles of a linear map of many rows.

A tile is ``[channels, rows]``: a sum or a maximum over its rows then stays within a warp.
Kernels are compiled for whether widths divide by 16, and never for the number of rows.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sets.ops.cuda.tiles import launch

# Rows of at most this many channels are multiplied one channel at a time.
_NARROW = 8


class Tiling(NamedTuple):
    """The shape of a tile, the depth of one step of its product, and how it is scheduled."""

    CHANNELS: int
    ROWS: int
    DEPTH: int
    num_warps: int
    num_stages: int


class Map(NamedTuple):
    """``x weightᵀ + table[rows]``, as kernels take it. ``stride`` is that of the weight's rows."""

    x: Tensor
    weight: Tensor
    stride: int
    depth: int
    width: int
    table: Tensor | None
    rows: Tensor | None


def linear_map(
    x: Tensor, weight: Tensor, table: Tensor | None = None, rows: Tensor | None = None
) -> Map:
    weight = weight if weight.stride(1) == 1 else weight.contiguous()
    shared = (None if part is None else part.contiguous() for part in (table, rows))
    return Map(x.contiguous(), weight, weight.stride(0), x.size(1), weight.size(0), *shared)


@cache
def _has_quick_tf32(device: torch.device) -> bool:
    """Whether three TF32 products beat one in float32, as they do on data-centre cards."""
    capability = device.type == "cuda" and torch.cuda.get_device_capability(device)
    return capability in ((8, 0), (9, 0), (10, 0))


def precision(x: Tensor, dtype: torch.dtype, narrow: bool = False) -> str:
    """How to multiply for a result in ``dtype``. Three TF32 products keep float32's digits."""
    if narrow:
        return "narrow"
    if dtype != torch.float32:
        return "float16" if dtype == torch.float16 else "bfloat16"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "tf32x3" if _has_quick_tf32(x.device) else "ieee"


def is_narrow(z: Map) -> bool:
    return z.depth <= _NARROW


def run_tiles(
    kernel: Any, z: Map, tiling: Tiling, parts: int, mode: str, *args: Any, **constants: Any
) -> None:
    """One program for each of ``parts`` and each block of channels."""
    programs = parts * -(-z.width // tiling.CHANNELS)
    launch(kernel, programs, z.x.device, z, *args, PRECISION=mode, **tiling._asdict(), **constants)


@triton.jit
def place(width: tl.tensor, CHANNELS: tl.constexpr) -> Any:
    """This program's part and its channels. Neighbours share their rows, through the cache."""
    blocks = tl.cdiv(width, CHANNELS)
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)
    return (tl.program_id(0) // blocks).to(tl.int64), channel


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> Any:
    """``total + a b``, summed in float32."""
    if PRECISION == "float16":
        total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    elif PRECISION == "bfloat16":
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def tile(
    z: tl.tuple,
    row: tl.tensor,
    channel: tl.tensor,
    centre: tl.tensor,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Any:
    """The map at the given rows (int64, all valid), after taking any ``centre`` from them."""
    total = tl.zeros((channel.shape[0], row.shape[0]), tl.float32)
    wanted = channel < z.width
    rows, weights = z.x + row * z.depth, z.weight + channel.to(tl.int64) * z.stride
    if PRECISION == "narrow":
        for k in range(z.depth):
            column = tl.load(rows + k).to(tl.float32)
            if centre is not None:
                column -= tl.load(centre + k)
            total += tl.load(weights + k, wanted, 0)[:, None] * column[None, :]
    else:
        for done in range(0, z.depth, DEPTH):
            ks = done + tl.arange(0, DEPTH)
            inside = ks < z.depth
            right = tl.load(rows[None, :] + ks[:, None], inside[:, None], 0)
            if centre is not None:
                right -= tl.load(centre + ks, inside, 0)[:, None]
            left = tl.load(weights[:, None] + ks[None, :], wanted[:, None] & inside[None, :], 0)
            total = multiply(left, right, total, PRECISION)
    if z.table is not None:
        shared = z.table + tl.load(z.rows + row).to(tl.int64) * z.width
        total += tl.load(shared[None, :] + channel[:, None], wanted[:, None], 0).to(tl.float32)
    return total


@triton.jit
def kept(mask: tl.tensor, row: tl.tensor, valid: tl.tensor) -> Any:
    """Which of the ``valid`` rows count in statistics."""
    if mask is not None:
        valid &= tl.load(mask + row, valid, 0) != 0
    return valid
