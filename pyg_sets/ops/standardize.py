"""Standardisation within each set."""

from typing import Any

import torch
from torch import Tensor

from pyg_sets.data import SetLayout
from pyg_sets.ops.backend import needs_grad, refuse_second_derivative, use_kernels
from pyg_sets.ops.cpu import standardize as kernels
from pyg_sets.ops.dense import Function, _slope
from pyg_sets.ops.library import at_least_float32
from pyg_sets.ops.pooling import broadcast, pool


def standardize(
    x: Tensor,
    sets: SetLayout,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    joint: bool,
    eps: float,
    act: Function = None,
) -> Tensor:
    """``act((x − mean) / sqrt(variance + eps) · weight + bias)`` on ``[elements, channels]``.

    The statistics are those of each set: per channel or, if ``joint``, over all channels.
    """
    rows = at_least_float32(x)
    if weight is None or bias is None:
        weight, bias = rows.new_ones(x.size(1)), rows.new_zeros(x.size(1))
    if use_kernels(x):
        slope, rows = _slope(act), sets.sort(rows)
        affine = torch.stack([weight.to(rows.dtype), bias.to(rows.dtype)])
        arguments = rows, affine, sets.ptr, joint, eps, 1.0 if slope is None else slope
        if needs_grad(rows, affine):
            out = sets.unsort(_Standardize.apply(*arguments))
        else:
            out = sets.unsort(kernels.standardize(*arguments)[0])
        act = act if slope is None else None
    else:
        # Offsets from one of the set's own values are exactly 0 where the set is constant.
        known = rows.detach()[:, :1] if joint else rows.detach()
        offsets = rows - broadcast(pool(known, sets, "max"), sets)
        offsets = offsets - broadcast(_mean(offsets, sets, joint), sets)
        scale = (_mean(offsets.square(), sets, joint) + eps).rsqrt()
        out = offsets * broadcast(scale, sets) * weight + bias
    return out.to(x.dtype) if act is None else act(out.to(x.dtype))


def _mean(x: Tensor, sets: SetLayout, joint: bool) -> Tensor:
    return pool(x.mean(1, keepdim=True) if joint else x, sets, "mean")


class _Standardize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, affine: Tensor, ptr: Tensor, joint: bool, eps: float, slope: float
    ) -> Tensor:
        out, stats = kernels.standardize(x, affine, ptr, joint, eps, slope)
        ctx.save_for_backward(x, affine, ptr, stats)
        ctx.options = joint, slope
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("a fused standardisation")
        x, affine, ptr, stats = ctx.saved_tensors
        joint, slope = ctx.options
        for_x, for_affine = kernels.standardize_gradients(x, affine, ptr, joint, slope, stats, grad)
        return for_x, for_affine, None, None, None, None
