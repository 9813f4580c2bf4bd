"""The products behind :mod:`pyg_sets.ops.affine`, in torch, for CUDA and every other device.

``pyg_sets.ops.cpu.products`` has the same functions as kernels. Products run in the dtype of
``weight`` or ``grad``, after any centring. Nothing here waits for the device.
"""

import torch
from torch import Tensor
from torch.nn import functional

from pyg_sets.data import SetLayout
from pyg_sets.ops import scatter

# The most entries in a temporary that is made tile by tile.
TILE_ENTRIES = 1 << 25


def _rows_per_tile(width: int) -> int:
    return max(TILE_ENTRIES // max(width, 1), 1)


def _centred(x: Tensor, centre: Tensor, dtype: torch.dtype) -> Tensor:
    return (x - centre).to(dtype)


def _gated(grad: Tensor, gate: Tensor | None, slope: float) -> Tensor:
    """The gradient before a leaky ReLU whose output was ``gate``."""
    return grad if gate is None else torch.where(gate > 0, grad, grad * slope)


def affine(
    x: Tensor, centre: Tensor, weight: Tensor, table: Tensor, index: Tensor | None, slope: float
) -> Tensor:
    """``leaky_relu((x − centre) weightᵀ + table[index])``; without an index, one table row."""
    offsets = table if index is None else table.index_select(0, index)
    out = torch.addmm(offsets.to(weight.dtype), _centred(x, centre, weight.dtype), weight.T)
    # Compiled, torch 2.11 drops the gradient of a custom function's result that changed in place.
    in_place = not torch.compiler.is_compiling()
    return out if slope == 1 else functional.leaky_relu(out, slope, in_place)


def affine_max(x: Tensor, centre: Tensor, weight: Tensor, sets: SetLayout) -> tuple[Tensor, Tensor]:
    """Each set's maximum of ``(x − centre) weightᵀ`` and its row, a few channels at a time."""
    rows = _centred(x, centre, weight.dtype)
    tiles = weight.split(max(_rows_per_tile(len(x)) // 32, 1) * 32)
    values, winners = zip(
        *[scatter.set_extreme(rows @ w.T, sets, "max") for w in tiles], strict=True
    )
    return torch.cat(values, dim=1), torch.cat(winners, dim=1)


def moments(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and covariance of the rows that ``mask`` keeps.

    They are in float64 where the device has it: a variance that is read off the covariance can
    lose many digits, and looking for the channels that did would wait for the device.
    """
    dtype = torch.float32 if x.device.type == "mps" else torch.float64
    keep = x.new_ones(len(x), 1, dtype=torch.bool) if mask is None else mask.unsqueeze(1)
    count = keep.sum().clamp(min=1)
    mean = torch.where(keep, x, 0).sum(0, dtype=dtype) / count
    total = x.new_zeros(x.size(1), x.size(1), dtype=dtype)
    step = _rows_per_tile(4 * x.size(1))
    for rows, kept in zip(x.split(step), keep.split(step), strict=True):
        offsets = torch.where(kept, rows - mean, 0)
        total = total.addmm(offsets.T, offsets)
    return mean, total / count


def weight_gradient(
    x: Tensor, centre: Tensor, grad: Tensor, gate: Tensor | None, slope: float
) -> tuple[Tensor, Tensor]:
    """The gradients of :func:`affine` for its weight and for a table of one row."""
    grad = _gated(grad, gate, slope)
    return grad.T @ _centred(x, centre, grad.dtype), grad.sum(0, dtype=centre.dtype)


def input_gradient(grad: Tensor, gate: Tensor | None, slope: float, weight: Tensor) -> Tensor:
    """The gradient of :func:`affine` for ``x``."""
    return _gated(grad, gate, slope) @ weight


def table_gradient(
    grad: Tensor, gate: Tensor | None, slope: float, index: Tensor, rows: int
) -> Tensor:
    """The gradient of :func:`affine` for an indexed table."""
    grad = _gated(grad, gate, slope).to(torch.promote_types(grad.dtype, torch.float32))
    return grad.new_zeros(rows, grad.size(1)).index_add_(0, index, grad)


def _few_winners(sets: int, rows: int, width: int) -> bool:
    """Whether a row per winner takes less memory than a dense gradient of the wide output."""
    return sets * width <= rows


def winners_weight_gradient(x: Tensor, centre: Tensor, grad: Tensor, winners: Tensor) -> Tensor:
    """The gradient of :func:`affine_max` for its weight."""
    if not _few_winners(len(grad), len(x), x.size(1)):
        return weight_gradient(x, centre, scatter.to_winners(grad, winners, len(x)), None, 1)[0]
    rows = _centred(x[winners.clamp(min=0)], centre, grad.dtype)
    return torch.einsum("so,soi->oi", grad.masked_fill(winners < 0, 0), rows)


def winners_input_gradient(
    grad: Tensor, winners: Tensor, weight: Tensor, ptr: Tensor, rows: int
) -> Tensor:
    """The gradient of :func:`affine_max` for ``x``."""
    if not _few_winners(len(grad), rows, weight.size(1)):
        return scatter.to_winners(grad, winners, rows) @ weight
    terms = grad.masked_fill(winners < 0, 0).unsqueeze(2) * weight
    return table_gradient(terms.flatten(0, 1), None, 1, winners.clamp(min=0).flatten(), rows)
