"""Attention with one query to a set: its scores, and the sum of the rows under their weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyg_sets.data import SetLayout, Sets
from pyg_sets.ops.backend import refuse_second_derivative, use_kernels
from pyg_sets.ops.cpu import gated
from pyg_sets.ops.cpu import weighted as kernels
from pyg_sets.ops.library import at_least_float32
from pyg_sets.ops.pooling import broadcast, pool

# Below this size torch's own operations cost less than the call of a kernel.
_FEWEST_ENTRIES = 1 << 14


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
    if not use_kernels(x):
        return pool(x * weights.unsqueeze(-1), sets, "sum")
    if sets.num_sets == 1 and x.numel() < _FEWEST_ENTRIES:
        return (x * weights.unsqueeze(-1)).sum(0, keepdim=True)
    shape = x.size(0), weights.shape[1:].numel()
    out = _fused(_WeightedSum, x.reshape(*shape, x.size(-1)), weights.reshape(shape), sets)
    return out.reshape(sets.num_sets, *x.shape[1:])


def set_scores(keys: Tensor, queries: Tensor, sets: SetLayout) -> Tensor:
    """``(keys * queries[batch]).sum(2)``, for ``[elements, heads, d]`` and ``[sets, heads, d]``."""
    if not use_kernels(keys):
        return (keys * broadcast(queries, sets)).sum(2)
    return _fused(_SetScores, keys, queries, sets)


def gated_scores(z: Tensor, query: Tensor) -> Tensor:
    """``(tanh(a) * sigmoid(b)) queryᵀ``, where the rows of ``z`` are ``[a, b]``."""
    if not use_kernels(z) or z.numel() < _FEWEST_ENTRIES:
        a, b = z.chunk(2, dim=1)
        return functional.linear(a.tanh() * b.sigmoid(), query)
    return _fused(_GatedScores, z, query)


def _fused(function: Any, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    dtype = torch.promote_types(a.dtype, b.dtype)
    return function.apply(at_least_float32(a.to(dtype)), at_least_float32(b.to(dtype)), *rest).to(
        dtype
    )


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, sets: SetLayout) -> Tensor:
        ctx.save_for_backward(x, weights)
        ctx.sets = sets
        return kernels.weighted_sum(x, weights, sets.ptr, sets.order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("a fused weighted sum")
        (x, weights), batch = ctx.saved_tensors, ctx.sets.batch
        for_x = kernels.weighted_rows(weights, grad, batch) if ctx.needs_input_grad[0] else None
        return for_x, kernels.set_dots(x, grad, batch), None


class _SetScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keys: Tensor, queries: Tensor, sets: SetLayout) -> Tensor:
        ctx.save_for_backward(keys, queries)
        ctx.sets = sets
        return kernels.set_dots(keys, queries, sets.batch)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("fused attention")
        (keys, queries), sets = ctx.saved_tensors, ctx.sets
        for_keys = kernels.weighted_rows(grad, queries, sets.batch)
        return for_keys, kernels.weighted_sum(keys, grad, sets.ptr, sets.order), None


class _GatedScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, query: Tensor) -> Tensor:
        ctx.save_for_backward(z, query)
        return gated.gated_scores(z, query)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("fused gated attention")
        z, query = ctx.saved_tensors
        return gated.gated_scores_gradients(z, query, grad)
