"""Differentiable affine maps of many rows, their maxima over sets, and the rows' moments."""

from typing import Any

import torch
from torch import Tensor

from pyg_sets.data import SetLayout
from pyg_sets.ops import products
from pyg_sets.ops.backend import (
    needs_grad,
    refuse_second_derivative,
    use_kernels,
    without_autocast,
)
from pyg_sets.ops.cpu import products as kernels


def _backend(x: Tensor) -> Any:
    return kernels if use_kernels(x) else products


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        centre: Tensor,
        weight: Tensor,
        table: Tensor,
        index: Tensor | None,
        slope: float,
    ) -> Tensor:
        out = affine(x, centre, weight, table, index, slope)
        ctx.save_for_backward(x, centre, weight, index, None if slope == 1 else out)
        ctx.slope, ctx.table_rows = slope, table.size(0)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("a fused linear layer")
        x, centre, weight, index, gate = ctx.saved_tensors
        backend, gated = _backend(x), (grad.contiguous(), gate, ctx.slope)
        for_x = for_weight = for_table = None
        with without_autocast(x):
            if ctx.needs_input_grad[2] or (ctx.needs_input_grad[3] and index is None):
                for_weight, for_bias = backend.weight_gradient(x, centre, *gated)
                for_table = for_bias.unsqueeze(0) if index is None else None
            if ctx.needs_input_grad[3] and index is not None:
                for_table = backend.table_gradient(*gated, index, ctx.table_rows)
            if ctx.needs_input_grad[0]:
                for_x = backend.input_gradient(*gated, weight).to(x.dtype)
        return for_x, None, for_weight, for_table, None, None


def affine(
    x: Tensor, centre: Tensor, weight: Tensor, table: Tensor, index: Tensor | None, slope: float
) -> Tensor:
    """``leaky_relu((x − centre) weightᵀ + table[index], slope)``, with ``centre`` a constant.

    The CPU kernels also take ``TANH`` as the slope.
    """
    if needs_grad(x, weight, table):
        return _Affine.apply(x, centre, weight, table, index, slope)
    return _backend(x).affine(x, centre, weight, table, index, slope)


class _AffineMax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, centre: Tensor, weight: Tensor, sets: SetLayout
    ) -> tuple[Tensor, Tensor]:
        values, winners = affine_max(x, centre, weight, sets)
        ctx.save_for_backward(x, centre, weight, winners, sets.ptr)
        ctx.mark_non_differentiable(winners)
        ctx.set_materialize_grads(False)
        return values, winners

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        refuse_second_derivative("a fused linear layer and maximum")
        x, centre, weight, winners, ptr = ctx.saved_tensors
        for_x = for_weight = None
        with without_autocast(x):
            if grad is not None and ctx.needs_input_grad[2]:
                for_weight = _backend(x).winners_weight_gradient(x, centre, grad, winners)
            if grad is not None and ctx.needs_input_grad[0]:
                for_x = _backend(x).winners_input_gradient(grad, winners, weight, ptr, len(x))
                for_x = for_x.to(x.dtype)
        return for_x, None, for_weight, None


def affine_max(x: Tensor, centre: Tensor, weight: Tensor, sets: SetLayout) -> tuple[Tensor, Tensor]:
    """The maxima of ``(x − centre) weightᵀ`` over grouped sets, and their rows.

    The wide product is never stored, and the backward pass touches only the winners.
    """
    if needs_grad(x, weight):
        return _AffineMax.apply(x, centre, weight, sets)
    if use_kernels(x):
        return kernels.affine_max(x, centre, weight, sets.ptr)
    return products.affine_max(x, centre, weight, sets)


def add_rows(x: Tensor, index: Tensor, rows: int) -> Tensor:
    """A table of ``rows`` rows, each the sum of the rows of ``x`` that ``index`` sends there."""
    backend = products if needs_grad(x) else _backend(x)
    return backend.table_gradient(x, None, 1.0, index, rows)


def _moments(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return kernels.moments(x) if use_kernels(x) and mask is None else products.moments(x, mask)


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        mean, covariance = _moments(x, mask)
        ctx.save_for_backward(x, mask, mean)
        return x.view_as(x), mean, covariance

    @staticmethod
    def backward(ctx: Any, total: Tensor, for_mean: Tensor, for_covariance: Tensor) -> Any:
        refuse_second_derivative("a fused batch norm")
        x, mask, mean = ctx.saved_tensors
        dtype = torch.promote_types(x.dtype, torch.float32)
        count = len(x) if mask is None else mask.sum().clamp(min=1)
        weight = ((for_covariance + for_covariance.T) / count).to(dtype)
        centre, bias = mean.to(dtype), (for_mean / count).to(dtype)
        if use_kernels(x) and mask is None and not torch.compiler.is_compiling():
            total = total.contiguous()
            kernels.add_affine(x, centre, weight, bias, total)
            return total, None
        with without_autocast(x):
            term = _backend(x).affine(x, centre, weight, bias.unsqueeze(0), None, 1.0)
        term = term if mask is None else torch.where(mask.unsqueeze(1), term, 0)
        return (total + term).to(x.dtype), None


def moments(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """``x`` again, and the mean and covariance of the rows that ``mask`` keeps.

    Pass the returned ``x`` only to :func:`affine` or :func:`affine_max`. The gradient that they
    make for it is then ours alone, and that of the moments is added to it in place.
    """
    return _Moments.apply(x, mask) if needs_grad(x) else (x, *_moments(x, mask))
