"""The canonical order of each set: torch sorts the keys, and a kernel settles ties and shuffles."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sets.ops.cpu.order import KEY_LIMIT, MIXER, axis_weights
from pyg_sets.ops.cuda.tiles import any_size, launch_search, owners

_BLOCK = 128
_MIXER = tl.constexpr(MIXER)


def canonical_order(pos: Tensor, features: Tensor, ptr: Tensor, size: int) -> Tensor:
    """``size`` is that of every set, or 0 if they differ."""
    keys = pos.new_zeros(len(pos), dtype=torch.float64)
    for column, weight in zip(pos.double().T, axis_weights(pos.size(1)).tolist(), strict=True):
        keys += column * weight
    keys, rows = _clip(keys).view(len(ptr) - 1 if size else 1, size or len(pos)).sort(stable=True)
    keys, rows = keys.flatten(), (rows + ptr[:-1, None] if size else rows).flatten()
    owner = owners(ptr, len(pos))
    if not size:
        grouped = owner[rows].argsort(stable=True)
        keys, rows = keys[grouped], rows[grouped]
    columns = _clip(torch.cat([pos, features], 1))
    order = torch.empty_like(rows)
    arguments = keys, rows, owner, ptr, columns, order, len(pos), columns.size(1)
    launch_search(_place, triton.cdiv(len(pos), _BLOCK), *arguments, BLOCK=_BLOCK, num_warps=4)
    return order


def _clip(values: Tensor) -> Tensor:
    limit = KEY_LIMIT if values.dtype == torch.float64 else torch.inf
    return values.nan_to_num(limit, limit, -limit).clamp_(-limit, limit)


@triton.jit
def _compare(
    columns: tl.tensor, width: tl.tensor, mine: tl.tensor, theirs: tl.tensor, open_: tl.tensor
) -> Any:
    """-1, 0 or 1 as the row ``mine`` sorts before, with or after ``theirs``."""
    sign = tl.zeros(mine.shape, tl.int32)
    column = width * 0
    while (column < width) & (tl.max(open_.to(tl.int32)) > 0):
        left = tl.load(columns + mine * width + column, open_, 0.0)
        right = tl.load(columns + theirs * width + column, open_, 0.0)
        sign += (left > right).to(tl.int32) - (left < right).to(tl.int32)
        open_ &= left == right
        column += 1
    return sign


# A lane owns one place in the sorted keys. It walks outwards over the equal keys on both sides,
# and moves one rank for each row that belongs on its other side.
@any_size
def _place(
    keys: tl.tensor,
    rows: tl.tensor,
    owner: tl.tensor,
    ptr: tl.tensor,
    columns: tl.tensor,
    order: tl.tensor,
    total: tl.int64,
    width: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = place < total
    which = tl.load(owner + place, valid, 0)
    start, stop = tl.load(ptr + which, valid, 0), tl.load(ptr + which + 1, valid, 1)
    key, row = tl.load(keys + place, valid, 0.0), tl.load(rows + place, valid, 0)
    rank = tl.where(valid, place - start, 0)
    for step in tl.static_range(-1, 2, 2):
        other, tied = place, valid
        while tl.max(tied.to(tl.int32)) > 0:
            other += step
            tied &= (other >= start) & (other < stop)
            tied &= tl.load(keys + other, tied, 0.0) == key
            sign = _compare(columns, width, row, tl.load(rows + other, tied, 0), tied)
            rank += tl.where(sign == step, step, 0)

    size, bits = stop - start, tl.zeros([BLOCK], tl.int64)
    for bit in tl.static_range(31):
        bits += (size > (1 << bit)).to(tl.int64)
    mask, shift, moving = (tl.full([BLOCK], 1, tl.int64) << bits) - 1, (bits + 1) >> 1, valid
    while tl.max(moving.to(tl.int32)) > 0:
        mixed = rank
        for _ in tl.static_range(3):
            mixed = (mixed * _MIXER) & mask
            mixed ^= mixed >> shift
        rank = tl.where(moving, mixed, rank)
        moving = rank >= size
    tl.store(order + start + rank, row, valid)
