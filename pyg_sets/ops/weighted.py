"""The sum of each set's rows under given weights."""

from typing import Any

import torch
from torch import Tensor

from pyg_sets.data import SetLayout, Sets
from pyg_sets.ops.backend import needs_grad, refuse_second_derivative, use_kernels
from pyg_sets.ops.cpu import weighted as kernels
from pyg_sets.ops.library import at_least_float32
from pyg_sets.ops.pooling import pool


def weighted_sum(
    x: Tensor,
    weights: Tensor,
    batch: Sets = None,
    *,
    ptr: Tensor | None = None,
    size: int | None = None,
) -> Tensor:
    """``pool(x * weights[..., None], batch, "sum")``, on the CPU without storing the product.

    >>> weighted_sum(torch.ones(3, 2), torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 1, 1]))
    tensor([[1., 1.],
            [6., 6.]])
    """
    sets = SetLayout.of(x, batch, ptr, size)
    if x.dim() < 2 or weights.shape != x.shape[:-1]:
        raise ValueError(
            f"expected [elements, ..., channels] and weights of [elements, ...], got "
            f"{list(x.shape)} and {list(weights.shape)}"
        )
    dtype = torch.promote_types(x.dtype, weights.dtype)
    if not use_kernels(x):
        return pool(x * weights.unsqueeze(-1), sets, "sum")
    shape = x.size(0), weights.shape[1:].numel()
    rows = at_least_float32(x.to(dtype)).reshape(*shape, x.size(-1))
    weights = weights.to(rows.dtype).reshape(shape)
    if needs_grad(rows, weights):
        out = _WeightedSum.apply(rows, weights, sets)
    else:
        out = kernels.weighted_sum(rows, weights, sets.ptr, sets.order)
    return out.reshape(sets.num_sets, *x.shape[1:]).to(dtype)


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, sets: SetLayout) -> Tensor:
        ctx.save_for_backward(x, weights, sets.batch)
        return kernels.weighted_sum(x, weights, sets.ptr, sets.order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("a fused weighted sum")
        x, weights, batch = ctx.saved_tensors
        return *kernels.weighted_sum_gradients(x, weights, grad, batch), None
