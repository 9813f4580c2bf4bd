"""A linear map, a norm and an activation as one operation, with or without a maximum over sets."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyg_sets.data import SetLayout, Sets
from pyg_sets.data.tracing import is_exporting
from pyg_sets.ops import cuda_layers
from pyg_sets.ops.affine import affine, affine_max
from pyg_sets.ops.backend import in_autocast, needs_grad, use_kernels, without_autocast
from pyg_sets.ops.cpu.simd_activations import TANH
from pyg_sets.ops.library import at_least_float32
from pyg_sets.ops.norm import AffineMap, batch_norm, fold, uses_batch_statistics
from pyg_sets.ops.pooling import pool

Function = Callable[[Tensor], Tensor] | None

# Below this many rows per input channel, preparing the weights costs more than fusing saves.
_ROWS_PER_CHANNEL = 2
_FEWEST_ROWS = 128
# The same for the entries of the product: under a maximum, without one, and with batch statistics.
FEWEST_ENTRIES = 1 << 16, 1 << 18, 1 << 19
# Training a layer takes more launches in Triton than in torch, which is quicker below this.
FEWEST_ON_CARD = 1 << 23
# A covariance costs the square of the input's width; storing and normalising the output does not.
_WIDEST_COVARIANCE = 128

_IN_PLACE: dict[type, Callable[[Tensor], Tensor]] = {
    nn.ReLU: torch.relu_,
    nn.Tanh: torch.tanh_,
    nn.Sigmoid: torch.sigmoid_,
}


class Lookup(NamedTuple):
    """A term ``table[rows]`` that is added to a linear map and never stored."""

    table: Tensor
    rows: Tensor


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Function = None,
    act: Function = None,
    lookup: Lookup | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """``act(norm(x weightᵀ + bias + lookup))`` on ``[rows, in_channels]``, in few passes.

    Args:
        x: The rows.
        weight: ``[out_channels, in_channels]``.
        bias: ``[out_channels]``.
        norm: A ``torch.nn.BatchNorm1d`` is folded into the weights; all else runs as given.
        act: A ``ReLU``, ``LeakyReLU`` or ``Tanh`` module is fused; all else runs as given.
        lookup: The part of the map that many rows share: their set's or their source's.
        mask: The rows that count in batch statistics.

    >>> linear(torch.ones(2, 3), torch.ones(1, 3), act=torch.nn.ReLU())
    tensor([[3.],
            [3.]])
    """
    _check(x, weight, bias, lookup, mask)
    if _on_card(x, weight, bias, norm, mask, None if lookup is None else lookup.table, False):
        slope = _slope(act)
        out = cuda_layers.linear(
            x, weight, bias, norm, 1.0 if slope is None else slope, lookup, mask
        )
        norm, act = None, act if slope is None else None
    elif (folds := norm is not None and _folds(x, weight, norm, mask, pooled=False)) or (
        _large(x, weight) and use_kernels(x)
    ):
        slope = TANH if type(act) is nn.Tanh and use_kernels(x) else _slope(act)
        slope = slope if folds or norm is None else None
        z, dtype = _map(x, weight, bias, lookup, norm if folds else None, mask)
        with without_autocast(x):
            out = affine(*z, 1.0 if slope is None else slope).to(dtype)
        norm, act = None if folds else norm, act if slope is None else None
    else:
        out = functional.linear(x, weight, bias)
        out = out if lookup is None else out + lookup.table.index_select(0, lookup.rows)
    if norm is not None:
        out = batch_norm(out, norm) if type(norm) is nn.BatchNorm1d else norm(out)
    if act is None:
        return out
    # Nothing has kept `out` for its backward pass, unless a norm that is not ours did.
    ours = norm is None or type(norm) in (nn.BatchNorm1d, nn.LayerNorm)
    return _IN_PLACE.get(type(act), act)(out) if ours else act(out)


@overload
def linear_max(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    batch: Sets = None,
    *,
    norm: Function = None,
    act: Function = None,
    context: Tensor | None = None,
    mask: Tensor | None = None,
    ptr: Tensor | None = None,
    size: int | None = None,
    return_winners: Literal[False] = False,
) -> Tensor: ...
@overload
def linear_max(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    batch: Sets = None,
    *,
    norm: Function = None,
    act: Function = None,
    context: Tensor | None = None,
    mask: Tensor | None = None,
    ptr: Tensor | None = None,
    size: int | None = None,
    return_winners: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def linear_max(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    batch: Sets = None,
    *,
    norm: Function = None,
    act: Function = None,
    context: Tensor | None = None,
    mask: Tensor | None = None,
    ptr: Tensor | None = None,
    size: int | None = None,
    return_winners: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each set's maximum of ``act(norm(x weightᵀ + bias + context))``, without the wide tensor.

    A batch norm is affine and most activations never fall, so the maximum can come first, and the
    backward pass needs only the winners. Other norms and activations run unfused. ``context`` has
    one row per set. ``mask`` affects only the statistics. The other arguments are those of
    :func:`linear` and :func:`pool`.

    >>> norm, act = torch.nn.BatchNorm1d(64), torch.nn.ReLU()
    >>> x, batch = torch.randn(500, 8), torch.arange(500) // 100
    >>> linear_max(x, torch.randn(64, 8), None, batch, norm=norm, act=act).shape
    torch.Size([5, 64])
    """
    sets = SetLayout.of(x, batch, ptr, size)
    _check(x, weight, bias, None, mask)
    if context is not None and context.shape != (sets.num_sets, len(weight)):
        expected = [sets.num_sets, len(weight)]
        raise ValueError(f"context must have shape {expected}, got {list(context.shape)}")
    fuses = _large(x, weight, True) if norm is None else _folds(x, weight, norm, mask, pooled=True)
    on_card = fuses and _on_card(x, weight, bias, norm, mask, context, True)
    if not (fuses and _never_falls(act)) or (on_card and norm is not None and context is not None):
        lookup = None if context is None else Lookup(context, sets.batch)
        rows = linear(x, weight, bias, norm=norm, act=act, lookup=lookup, mask=mask)
        return pool(rows, sets, return_winners=True) if return_winners else pool(rows, sets)

    grouped, mask = sets.grouped(), None if mask is None else sets.sort(mask)
    if on_card:
        out, winners = cuda_layers.linear_max(sets.sort(x), weight, bias, norm, grouped, mask)
        out = out if context is None else out + context.to(out.dtype)
        winners = winners.long() if return_winners else winners
    else:
        lookup = None if context is None else Lookup(context, grouped.batch)
        z, dtype = _map(sets.sort(x), weight, bias, lookup, norm, mask)
        with without_autocast(x):
            out, winners = affine_max(z.x, z.centre, z.weight, grouped)
        out = (out + z.table).to(dtype)
    out = out if act is None else act(out)
    if sets.min_size == 0:
        out = out.masked_fill(winners < 0, 0)
    if return_winners and sets.order is not None:
        winners = torch.where(winners < 0, winners, sets.order[winners])
    return (out, winners) if return_winners else out


def _check(
    x: Tensor, weight: Tensor, bias: Tensor | None, lookup: Lookup | None, mask: Tensor | None
) -> None:
    shape, wanted = x.shape, weight.shape
    if len(shape) != 2 or len(wanted) != 2 or shape[1] != wanted[1]:
        raise ValueError(
            f"expected x of shape [elements, {weight.size(-1)}] for a weight of shape "
            f"{list(weight.shape)}, got {list(x.shape)}"
        )
    if x.dtype != weight.dtype and not (x.is_floating_point() and in_autocast(x)):
        raise TypeError(f"x is {x.dtype} but the weights are {weight.dtype}: convert one of them")
    if bias is not None and bias.shape != (wanted[0],):
        raise ValueError(f"bias must have shape [{len(weight)}], got {list(bias.shape)}")
    if mask is not None and (mask.shape != x.shape[:1] or mask.dtype != torch.bool):
        raise ValueError(f"mask must be {len(x)} booleans, got {mask.dtype} {list(mask.shape)}")
    if lookup is not None and (
        lookup.table.shape[1:] != (wanted[0],) or lookup.rows.shape != (shape[0],)
    ):
        raise ValueError(
            f"lookup needs a table of width {len(weight)} and {len(x)} rows to take, got shapes "
            f"{list(lookup.table.shape)} and {list(lookup.rows.shape)}"
        )


def _large(x: Tensor, weight: Tensor, pooled: bool = False, statistics: bool = False) -> bool:
    """Whether fusing repays its fixed cost."""
    if is_exporting():  # The plain form suits every size and every runtime.
        return False
    rows, channels = x.shape
    if rows < _FEWEST_ROWS or rows < _ROWS_PER_CHANNEL * channels:
        return False
    return rows * weight.size(0) >= FEWEST_ENTRIES[2 if statistics else 0 if pooled else 1]


def _on_card(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Any,
    mask: Tensor | None,
    table: Tensor | None,
    pooled: bool,
) -> bool:
    """Whether the Triton kernels take this layer, and have any gradients that it needs."""
    if not cuda_layers.takes(x, weight, bias, norm, mask, table):
        return False
    if norm is not None and norm.training:
        repays = pooled or x.size(0) * weight.size(0) >= FEWEST_ON_CARD
        return mask is not None or (repays and _large(x, weight, statistics=True))
    learnt = (bias,) if norm is None else (norm.weight, norm.bias)
    differentiable = norm is None and pooled
    return _large(x, weight, pooled) and (
        differentiable or not needs_grad(x, weight, table, *learnt)
    )


def _folds(x: Tensor, weight: Tensor, norm: Function, mask: Tensor | None, pooled: bool) -> bool:
    """Whether to fold ``norm`` into the weights."""
    if type(norm) is not nn.BatchNorm1d or is_exporting() or x.size(0) == 0:
        return False
    if not uses_batch_statistics(norm, x.size(0)):
        return _large(x, weight, pooled)
    narrow = use_kernels(x) and x.size(1) <= _WIDEST_COVARIANCE
    return mask is not None or (_large(x, weight, statistics=True) and (pooled or narrow))


def _slope(act: Function) -> float | None:
    """The slope below 0 of an activation that the products can apply themselves."""
    if act is None or type(act) is nn.Identity:
        return 1.0
    if type(act) is nn.LeakyReLU and act.negative_slope >= 0:
        return float(act.negative_slope)
    return 0.0 if type(act) is nn.ReLU else None


def _never_falls(act: Function) -> bool:
    if type(act) is nn.ELU:
        return act.alpha >= 0
    return _slope(act) is not None or type(act) in (nn.Tanh, nn.Sigmoid, nn.SELU, nn.Softplus)


def _map(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lookup: Lookup | None,
    norm: Function,
    mask: Tensor | None,
) -> tuple[AffineMap, torch.dtype]:
    """The whole affine map in the dtypes that its backend multiplies in, and the result's dtype."""
    device, dtype = x.device.type, weight.dtype
    if use_kernels(x):  # The kernels have no half precision, so autocast leaves them in float32.
        x = at_least_float32(x).to(at_least_float32(weight).dtype)
    elif in_autocast(x) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    with without_autocast(x):
        weight = at_least_float32(weight)
        if lookup is None:
            table = weight.new_zeros(1, len(weight)) if bias is None else bias.unsqueeze(0)
        else:
            table = lookup.table if bias is None else lookup.table + bias
        index = None if lookup is None else lookup.rows
        z = AffineMap(x, weight.new_zeros(x.size(1)), weight, table.to(weight.dtype), index)
        if type(norm) is nn.BatchNorm1d:
            z = fold(z, norm, mask)
    weight = z.weight if use_kernels(x) else z.weight.to(dtype)
    return AffineMap(z.x, z.centre, weight, z.table, z.index), dtype
