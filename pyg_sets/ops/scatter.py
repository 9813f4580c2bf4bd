"""Sums and maxima over sets by scatter: the form for CUDA and every other device.

It uses torch-scatter where that is installed. Nothing here waits for the device.
"""

import torch
from torch import Tensor
from torch_geometric.typing import WITH_TORCH_SCATTER

from pyg_sets.data import SetLayout


def _rows(x: Tensor, sets: SetLayout) -> Tensor | None:
    """``x`` as ``[sets, size, channels]``, if a plain reshape gives that."""
    if sets.order is None and sets.equal_size:
        return x.reshape(sets.num_sets, sets.equal_size, x.size(1))
    return None


def _reduce(x: Tensor, sets: SetLayout, reduce: str) -> Tensor:
    if WITH_TORCH_SCATTER and not torch.compiler.is_compiling():
        from torch_scatter import segment_csr

        return segment_csr(sets.sort(x), sets.ptr, reduce=reduce)
    out, index = x.new_zeros(sets.num_sets, x.size(1)), sets.batch.unsqueeze(1).expand_as(x)
    if reduce == "sum":
        return out.scatter_add(0, index, x)
    return out.scatter_reduce(0, index, x, f"a{reduce}", include_self=False)


def set_sum(x: Tensor, sets: SetLayout) -> Tensor:
    """The sum of each set."""
    rows = _rows(x, sets)
    return _reduce(x, sets, "sum") if rows is None else rows.sum(1, dtype=x.dtype)


def set_extreme(x: Tensor, sets: SetLayout, reduce: str) -> tuple[Tensor, Tensor]:
    """Each set's ``"max"`` or ``"min"`` and the first row that holds it; 0 and −1 if empty."""
    count = x.size(0)
    if count == 0:
        values = x.new_zeros(sets.num_sets, x.size(1))
        return values, torch.full_like(values, -1, dtype=torch.int64)
    rows = _rows(x, sets)
    if rows is not None:
        values, slots = rows.max(1) if reduce == "max" else rows.min(1)
        return values, slots + sets.ptr[:-1].unsqueeze(1)
    # Scatters differ on ties and NaN, so rank the rows: a NaN, then the extreme, then the rest.
    dtype = torch.int32 if 3 * count < 2**31 else torch.int64
    row = torch.arange(count, dtype=dtype, device=x.device).unsqueeze(1)
    extreme = _reduce(x, sets, reduce).index_select(0, sets.batch)
    rank = torch.where(x != x, row, torch.where(x == extreme, row + count, row + 2 * count))
    winners = _reduce(rank, sets, "min").long() % count
    empty = (sets.sizes == 0).unsqueeze(1)
    return x.gather(0, winners).masked_fill(empty, 0), winners.masked_fill(empty, -1)


def extreme_values(x: Tensor, sets: SetLayout, reduce: str) -> Tensor:
    """The values of :func:`set_extreme` with no branch on a size, and NaNs shown in any runtime."""
    rows = _rows(x, sets)
    if rows is not None:
        return rows.amax(1) if reduce == "max" else rows.amin(1)
    broken = _reduce(x.isnan().to(x.dtype), sets, "sum") > 0
    values = _reduce(x, sets, reduce).masked_fill((sets.sizes == 0).unsqueeze(1), 0)
    return values.masked_fill(broken, torch.nan)


def to_winners(values: Tensor, winners: Tensor, rows: int) -> Tensor:
    """Zeros, but for each set's ``values`` at its ``winners``."""
    out = values.new_zeros(rows, values.size(1))
    if rows == 0:
        return out
    return out.scatter_add(0, winners.clamp(min=0), values.masked_fill(winners < 0, 0))
