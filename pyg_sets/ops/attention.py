"""Softmax attention within sets, without pairs in memory and without padding to the largest set."""

from typing import Any

import torch
from torch import Tensor

from pyg_sets.data import SetLayout, Sets
from pyg_sets.ops import padded_attention
from pyg_sets.ops.backend import needs_grad, refuse_second_derivative, use_kernels
from pyg_sets.ops.cpu import attention as kernels
from pyg_sets.ops.pairs import check_pairs

MAX_PAIRS = 10**12

# Below this many multiplications, one call of torch's kernel costs less than preparing ours.
_FEWEST_PRODUCTS = 1 << 19


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: Sets = None,
    key_batch: Sets = None,
    *,
    size: int | None = None,
    scale: float | None = None,
) -> Tensor:
    r"""Each query's mean of its set's values, weighted by its agreement with their keys.

    .. math:: y_i = \sum_j \operatorname{softmax}_j(s \, q_i \cdot k_j) \, v_j

    A query whose set has no keys gives 0.

    Args:
        query: ``[queries, heads, channels]``, as is the result.
        key: ``[keys, heads, channels]``.
        value: Shaped as ``key``. Passing ``key`` itself saves work.
        batch: The set of each query, in any order, or a layout.
        key_batch: The same for the keys. By default it is ``batch``.
        size: The number of sets.
        scale: :math:`s`, by default one over the root of ``channels``.

    >>> query, value = torch.zeros(3, 1, 1), torch.tensor([1.0, 3.0, 7.0]).view(3, 1, 1)
    >>> attend(query, query, value, torch.tensor([0, 0, 1])).flatten().round()
    tensor([2., 2., 7.])
    """
    shapes = [list(x.shape) for x in (query, key, value)]
    if (
        query.dim() != 3
        or shapes[0][1:] != shapes[1][1:]
        or shapes[1] != shapes[2]
        or 0 in shapes[0][1:]
    ):
        raise ValueError(
            f"expected [queries, heads, channels] and twice [keys, heads, channels], got {shapes}"
        )
    dtype = torch.promote_types(query.dtype, torch.promote_types(key.dtype, value.dtype))
    if not dtype.is_floating_point:
        raise TypeError(f"attention needs floating-point values, got {dtype}")
    sets, key_sets = paired_layouts(query, key, batch, key_batch, size)
    check_pairs(sets, key_sets, MAX_PAIRS)
    scale = query.size(2) ** -0.5 if scale is None else float(scale)
    native = use_kernels(query) and not _small_and_even(query, sets, key_sets)
    wide = torch.promote_types(dtype, torch.float32) if native else dtype
    q, k = _grouped(query, sets, wide), _grouped(key, key_sets, wide)
    v = None if value is key else _grouped(value, key_sets, wide)
    if not native:
        out = padded_attention.attention(q, k, k if v is None else v, sets, key_sets, scale)
        return sets.unsort(out)
    if needs_grad(q, k, v):
        out = _Attention.apply(q, k, v, sets.ptr, key_sets.ptr, scale)
    else:
        out, _ = kernels.attention(q, k, v, sets.ptr, key_sets.ptr, scale)
    return sets.unsort(out).to(dtype)


def _small_and_even(query: Tensor, sets: SetLayout, key_sets: SetLayout) -> bool:
    if sets.equal_size is None or key_sets.equal_size is None:
        return False
    return query.numel() * max(key_sets.max_size, 32) < _FEWEST_PRODUCTS


def _grouped(x: Tensor, sets: SetLayout, dtype: torch.dtype) -> Tensor:
    return sets.sort(x if x.dtype == dtype else x.to(dtype))


def paired_layouts(
    x: Tensor, other: Tensor, batch: Sets, other_batch: Sets, size: int | None = None
) -> tuple[SetLayout, SetLayout]:
    """The layouts of two tensors whose sets go together. Either may end in empty sets."""
    if other_batch is None:
        sets = SetLayout.of(x, batch, size=size)
        if batch is None:
            return sets, SetLayout.of(other)
        if other.size(0) != x.size(0):
            raise ValueError(
                f"batch describes {len(x)} rows, so the {len(other)} rows that they attend to need "
                "a batch of their own"
            )
        return sets, sets
    if size is None:
        size = next((s.num_sets for s in (batch, other_batch) if isinstance(s, SetLayout)), None)
    sets, others = SetLayout.of(x, batch, size=size), SetLayout.of(other, other_batch, size=size)
    if sets.num_sets < others.num_sets:
        sets = SetLayout.of(x, batch, size=others.num_sets)
    elif others.num_sets < sets.num_sets:
        others = SetLayout.of(other, other_batch, size=sets.num_sets)
    return sets, others


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor | None, q_ptr: Tensor, k_ptr: Tensor, scale: float
    ) -> Tensor:
        out, stats = kernels.attention(q, k, v, q_ptr, k_ptr, scale)
        ctx.save_for_backward(q, k, v, q_ptr, k_ptr, out, stats)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("fused attention")
        q, k, v, q_ptr, k_ptr, out, stats = ctx.saved_tensors
        found = kernels.attention_gradients(q, k, v, q_ptr, k_ptr, ctx.scale, out, stats, grad)
        return found[0], found[1], None if v is None else found[2], None, None, None
