"""The operators of :mod:`pyg_sets.ops.cpu.product_kernels`: buffers, threads and checks.

``pyg_sets.ops.products`` has the same functions in torch, with their formulas.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sets.ops.cpu import buffers
from pyg_sets.ops.cpu import product_kernels as kernels
from pyg_sets.ops.cpu.product_kernels import BLOCK, GRAM_BLOCK, TILE
from pyg_sets.ops.cpu.segment import fake_maxima, find_maxima
from pyg_sets.ops.cpu.simd import VECTOR_BYTES
from pyg_sets.ops.library import operator

_NO_INDEX = np.empty(0, np.int64)


def _round_up(count: int, x: Tensor) -> int:
    step = max(VECTOR_BYTES // x.element_size(), TILE)
    return -(-count // step) * step


def _panels(weight: Tensor) -> Tensor:
    """``[out, in]`` as ``[panels, in, vector]``, so that a tile reads its columns in one run."""
    step = VECTOR_BYTES // weight.element_size()
    if spare := -weight.size(0) % step:
        weight = torch.cat([weight, weight.new_zeros(spare, weight.size(1))])
    return weight.reshape(len(weight) // step, step, weight.size(1)).transpose(1, 2).contiguous()


def _blocks(parts: int, rows: int, columns: int, x: Tensor) -> Tensor:
    # A spare cache line keeps the rows of a block out of each other's cache sets.
    return x.new_zeros(parts, rows, _round_up(columns, x) + 64 // x.element_size())


def _check_rows(index: Tensor | None, rows: int) -> None:
    if index is not None and len(index):
        low, high = (int(bound) for bound in index.aminmax())
        if low < 0 or high >= rows:
            raise ValueError(f"the table has {rows} rows, but rows {low} to {high} were asked for")


def _run_multiply(
    x: Tensor,
    centre: Tensor,
    gated: tuple[Tensor, Tensor, float],
    weight: Tensor,
    table: Tensor,
    index: Tensor | None,
    slope: float,
    total: Tensor | None = None,
) -> Tensor:
    out = buffers.empty((len(x), len(weight)), x.dtype) if total is None else total
    work = len(x) * weight.numel() / 8 + out.numel()
    parts = buffers.shares(work)
    kernels.multiply(
        *(x.contiguous(), centre.contiguous(), *gated, _panels(weight), table.contiguous()),
        *(_NO_INDEX if index is None else index.contiguous(), slope, total is not None),
        *(buffers.even_cuts(len(x), parts), _blocks(parts, BLOCK, weight.size(1), x), out),
        work=work,
    )
    return out


def _gating(grad: Tensor, gate: Tensor | None, slope: float) -> tuple[Tensor, Tensor, float]:
    grad = grad.contiguous()
    return (grad, grad, 1.0) if gate is None else (grad, gate.contiguous(), slope)


def _no_gating(x: Tensor) -> tuple[Tensor, Tensor, float]:
    return _gating(x.new_empty(0, 0), None, 1.0)


def _run_gram(
    x: Tensor, centre: Tensor, gated: tuple[Tensor, Tensor, float], width: int
) -> tuple[Tensor, Tensor]:
    height = x.size(1)
    work = len(x) * (height / 8 + 1) * width
    parts = buffers.shares(work)
    totals = x.new_zeros(parts, -(-height // TILE) * TILE, _round_up(width, x), dtype=torch.double)
    sums = totals.new_zeros(parts, totals.size(2))
    blocks = _blocks(parts, GRAM_BLOCK, _round_up(height, x) + gated[0].size(1), x)
    cuts = buffers.even_cuts(len(x), parts)
    kernels.gram(x.contiguous(), centre.contiguous(), *gated, cuts, blocks, totals, sums, work=work)
    return totals.sum(0)[:height, :width], sums.sum(0)[:width]


@operator(lambda x, centre, weight, *_: x.new_empty(x.size(0), weight.size(0)))
def affine(
    x: Tensor, centre: Tensor, weight: Tensor, table: Tensor, index: Tensor | None, slope: float
) -> Tensor:
    _check_rows(index, len(table))
    return _run_multiply(x, centre, _no_gating(x), weight, table, index, slope)


@operator(lambda x, centre, weight, ptr: fake_maxima(x, ptr, weight.size(0)))
def affine_max(x: Tensor, centre: Tensor, weight: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
    work = len(x) * (weight.numel() / 8 + len(weight))

    def run(bounds: np.ndarray, cuts: np.ndarray, out: Tensor, winners: Tensor) -> None:
        blocks = _blocks(len(cuts) - 1, BLOCK, x.size(1), x)
        operands = x.contiguous(), centre.contiguous(), _panels(weight)
        kernels.multiply_max(*operands, bounds, cuts, blocks, out, winners, work=work)

    return find_maxima(run, ptr.numpy(), len(weight), x.dtype, work)


def _fake_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.size(1), dtype=torch.double), x.new_empty(x.size(1), x.size(1)).double()


@operator(_fake_moments)
def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    # A rough centre from a sample saves a pass over the rows; the sums correct for it.
    centre = x[:: max(len(x) // 251, 1)].mean(0)
    upper, sums = _run_gram(x, centre, _no_gating(x), x.size(1))
    shift = sums / len(x)
    return centre + shift, (upper.triu() + upper.triu(1).T) / len(x) - shift.outer(shift)


def _fake_weight_gradient(x: Tensor, centre: Tensor, grad: Tensor, *_: Any) -> Any:
    return x.new_empty(grad.size(1), x.size(1)), x.new_empty(grad.size(1))


@operator(_fake_weight_gradient)
def weight_gradient(
    x: Tensor, centre: Tensor, grad: Tensor, gate: Tensor | None, slope: float
) -> tuple[Tensor, Tensor]:
    product, sums = _run_gram(x, centre, _gating(grad, gate, slope), grad.size(1))
    return x.new_empty(product.T.shape).copy_(product.T), sums.to(x.dtype, copy=True)


@operator(lambda grad, gate, slope, weight: grad.new_empty(grad.size(0), weight.size(1)))
def input_gradient(grad: Tensor, gate: Tensor | None, slope: float, weight: Tensor) -> Tensor:
    nothing, zeros = grad.new_empty(len(grad), 0), grad.new_zeros(1, weight.size(1))
    return _run_multiply(nothing, zeros[0], _gating(grad, gate, slope), weight.T, zeros, None, 1.0)


@operator(lambda *_: None, mutates=("total",))
def add_affine(x: Tensor, centre: Tensor, weight: Tensor, bias: Tensor, total: Tensor) -> None:
    _run_multiply(x, centre, _no_gating(x), weight, bias[None], None, 1.0, total)


@operator(lambda x, centre, grad, winners: x.new_empty(grad.size(1), x.size(1)))
def winners_weight_gradient(x: Tensor, centre: Tensor, grad: Tensor, winners: Tensor) -> Tensor:
    work = grad.numel() * x.size(1)
    cuts = buffers.even_cuts(len(grad), buffers.shares(work))
    totals = x.new_zeros(len(cuts) - 1, grad.size(1), _round_up(x.size(1), x))
    operands = x.contiguous(), centre.contiguous(), grad.contiguous()
    kernels.from_winners(*operands, winners, cuts, totals, work=work)
    return totals[:, :, : x.size(1)].sum(0)


@operator(lambda grad, winners, weight, ptr, rows: grad.new_empty(rows, weight.size(1)))
def winners_input_gradient(
    grad: Tensor, winners: Tensor, weight: Tensor, ptr: Tensor, rows: int
) -> Tensor:
    out, bounds = buffers.empty((rows, weight.size(1)), grad.dtype), ptr.numpy()
    work = (grad.numel() + rows) * weight.size(1)
    cuts = buffers.segment_cuts(bounds, buffers.shares(work))
    kernels.to_winners(
        grad.contiguous(), winners, weight.contiguous(), bounds, cuts, out, work=work
    )
    return out


@operator(lambda grad, gate, slope, index, rows: grad.new_empty(rows, grad.size(1)))
def table_gradient(
    grad: Tensor, gate: Tensor | None, slope: float, index: Tensor, rows: int
) -> Tensor:
    _check_rows(index, rows)
    out = buffers.empty((rows, grad.size(1)), grad.dtype).zero_()
    cuts = buffers.even_cuts(rows, buffers.shares(grad.numel()))
    kernels.add_rows(*_gating(grad, gate, slope), index.contiguous(), cuts, out, work=grad.numel())
    return out
