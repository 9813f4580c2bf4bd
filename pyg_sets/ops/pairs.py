"""A function of every ordered pair of a set, reduced per element, in memory linear in its size."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pyg_sets.data import SetLayout
from pyg_sets.data.tracing import is_exporting
from pyg_sets.ops.backend import needs_grad, refuse_second_derivative, use_kernels
from pyg_sets.ops.cpu import pair_operators as kernels
from pyg_sets.ops.dense import Function, _slope
from pyg_sets.ops.library import at_least_float32
from pyg_sets.ops.norm import AffineMap, fold
from pyg_sets.ops.pooling import pool

PairFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps the pairs' two sides, each ``[..., channels]``, to ``[pairs, out_channels]``."""

# The entries in one tile of pairs. On the CPU a tile stays in the cache; on other devices it is
# large enough to hide the launches.
CPU_TILE = 1 << 20
DEVICE_TILE = 1 << 25
# On the CPU, up to this many tiles are kept for the backward pass, not computed again.
_KEPT_TILES = 8
# Up to this size the signs of the last layer are kept, which saves computing it again.
SIGN_BYTES = 1 << 26


class Layer(NamedTuple):
    """``act(norm(x weightᵀ + bias))``."""

    weight: Tensor
    bias: Tensor | None
    norm: Function
    act: Function


def check_pairs(sets: SetLayout, partners: SetLayout, limit: int) -> None:
    """Refuse at once what would run for hours. Sets and their partners go together."""
    if is_exporting() or sets.max_size * partners.max_size <= limit:
        return
    if (pairs := int((sets.host_sizes * partners.host_sizes).max())) > limit:
        raise ValueError(
            f"a set has {pairs:,} pairs, past the limit of {limit:,}: sample fewer elements, "
            "give edge_index, or use induced attention"
        )


def partner_counts(sets: SetLayout, self_pairs: bool) -> Tensor:
    """How many partners an element of each set has."""
    return sets.sizes if self_pairs else (sets.sizes - 1).clamp(min=0)


def reduce_pairs(
    function: PairFunction,
    own: Tensor,
    other: Tensor,
    sets: SetLayout,
    reduce: str,
    self_pairs: bool,
    width: int | None,
) -> Tensor:
    """For each ``i``, reduce ``function(own[i], other[j])`` over the ``j`` of its set.

    Pairs go through in tiles, sized for a function whose widest layer is ``width``, and unless
    they are few the backward pass computes each again, with the same random numbers. With
    ``width=None`` all go at once, as batch statistics need.
    """
    own, other, grouped = sets.sort(own), sets.sort(other), sets.grouped()

    def tile(own: Tensor, other: Tensor, run: SetLayout, first: int) -> Tensor:
        left, right, partners = _pairs(own, other, run, first, self_pairs)
        return pool(function(left, right), partners, reduce)

    limit = max((CPU_TILE if use_kernels(own) else DEVICE_TILE) // (width or 1), 1)
    if width is None or is_exporting() or len(own) * sets.max_size <= limit:
        return sets.unsort(tile(own, other, grouped, 0))
    runs, outs = _runs(grouped, limit), []
    kept = _pair_count(sets, True) <= limit * (_KEPT_TILES if use_kernels(own) else 1)
    rows = [run.num_elements for run in runs]
    for run, own_rows, other_rows in zip(runs, own.split(rows), other.split(rows), strict=True):
        step = max(limit // max(run.max_size, 1) if run.num_sets == 1 else run.num_elements, 1)
        for index, part in enumerate(own_rows.split(step)):
            arguments = part, other_rows, run, index * step
            if torch.is_grad_enabled() and not kept:
                outs.append(checkpoint(tile, *arguments, use_reentrant=False))
            else:
                outs.append(tile(*arguments))
    return sets.unsort(torch.cat(outs))


def _runs(sets: SetLayout, limit: int) -> list[SetLayout]:
    """Cut the batch into runs of sets: each has at most ``limit`` pairs, or is a single set."""
    if sets.equal_size is None:
        return _ragged_runs(sets, limit)
    step = max(limit // sets.equal_size**2, 1)
    counts = [min(step, sets.num_sets - start) for start in range(0, sets.num_sets, step)]
    return [SetLayout.equal(count, sets.equal_size, sets.device) for count in counts]


@torch.compiler.disable
def _ragged_runs(sets: SetLayout, limit: int) -> list[SetLayout]:
    sizes = sets.host_sizes[sets.host_sizes > 0]
    before = np.concatenate([[0], np.cumsum(sizes**2)])
    runs, start = [], 0
    while start < len(sizes):
        end = max(int(before.searchsorted(before[start] + limit, "right")) - 1, start + 1)
        runs.append(SetLayout.from_sizes(sizes[start:end], sets.device))
        start = end
    return runs


def _pairs(
    own: Tensor, other: Tensor, sets: SetLayout, first: int, self_pairs: bool
) -> tuple[Tensor, Tensor, SetLayout]:
    """Both sides of each pair, and the pairs as one set per row of ``own``.

    ``own`` is every row of ``sets`` or, in a single set, those from ``first`` on.
    """
    device, size = own.device, sets.equal_size
    if size:
        left = own.unflatten(0, (sets.num_sets, -1)).unsqueeze(2)
        right = other.unflatten(0, (sets.num_sets, size))
        if self_pairs:
            right = right.unsqueeze(1)
        else:
            i = torch.arange(first, first + left.size(1), device=device).unsqueeze(1)
            j = torch.arange(size - 1, device=device)
            right = right.index_select(1, (j + (j >= i)).flatten()).unflatten(1, (len(i), len(j)))
        shape = *left.shape[:2], right.size(2), -1
        partners = SetLayout.equal(own.size(0), right.size(2), device)
        return left.expand(shape), right.expand(shape), partners
    if is_exporting():
        partners = SetLayout.traced(partner_counts(sets, self_pairs)[sets.batch])
    else:
        partners = _partners(sets, self_pairs)
    i = partners.batch
    j = torch.arange(i.size(0), device=device) + (sets.ptr[sets.batch] - partners.ptr[:-1])[i]
    j = j if self_pairs else j + (j >= i)
    return own.index_select(0, i), other.index_select(0, j), partners


@torch.compiler.disable
def _partners(sets: SetLayout, self_pairs: bool) -> SetLayout:
    sizes = sets.host_sizes
    return SetLayout.from_sizes(np.repeat(sizes - (not self_pairs), sizes), sets.device)


def fuses(x: Tensor, layers: Sequence[Layer], reduce: str) -> bool:
    """Whether :func:`reduce_pair_mlp` takes these layers."""
    return (
        use_kernels(x)
        and reduce in ("sum", "mean", "max")
        and all(_slope(layer.act) is not None and _is_affine(layer.norm) for layer in layers)
    )


def _is_affine(norm: Function) -> bool:
    fixed = type(norm) is nn.BatchNorm1d and not norm.training and norm.running_mean is not None
    return fixed or norm is None


def reduce_pair_mlp(
    own: Tensor,
    other: Tensor,
    layers: Sequence[Layer],
    sets: SetLayout,
    reduce: str,
    self_pairs: bool,
) -> Tensor:
    """:func:`reduce_pairs` for an MLP whose first linear map gives ``own[i] + other[j]``.

    No pair reaches memory, and the backward pass of a maximum visits only the winners.
    """
    graph = _Graph(sets.ptr, None, self_pairs)
    count = _pair_count(sets, self_pairs)
    out = sets.unsort(_fused(sets.sort(own), sets.sort(other), layers, graph, count, reduce))
    if reduce == "sum" or (reduce == "max" and self_pairs):
        return out
    if reduce == "mean" and sets.equal_size:
        return out / max(sets.equal_size - (not self_pairs), 1)
    return _finish(out, partner_counts(sets, self_pairs)[sets.batch], reduce)


def reduce_edge_mlp(
    own: Tensor,
    other: Tensor,
    layers: Sequence[Layer],
    sources: Tensor,
    edges: SetLayout,
    reduce: str,
) -> Tensor:
    """:func:`reduce_pair_mlp` over edges, as one set per target. ``sources`` is trusted."""
    graph = _Graph(edges.ptr, edges.sort(sources).long(), True)
    out = _fused(own, other, layers, graph, edges.num_elements, reduce)
    return out if reduce == "sum" else _finish(out, edges.sizes, reduce)


def _finish(out: Tensor, counts: Tensor, reduce: str) -> Tensor:
    counts = counts.unsqueeze(1)
    return out.masked_fill(counts == 0, 0) if reduce == "max" else out / counts.clamp(min=1)


class _Graph(NamedTuple):
    ptr: Tensor
    sources: Tensor | None
    self_pairs: bool


def _fused(
    own: Tensor, other: Tensor, layers: Sequence[Layer], graph: _Graph, count: int, reduce: str
) -> Tensor:
    """The sum or the maximum over the ``count`` pairs of ``graph``."""
    own, other = at_least_float32(own), at_least_float32(other)
    if layers[0].norm is not None:
        scale, shift = _folded(Layer(own.new_ones(own.size(1), 1), None, layers[0].norm, None))
        own, other = own * scale.T + shift, other * scale.T
    folded = [_folded(layer) for layer in layers[1:]]
    weights, biases = ([pair[k].to(own.dtype) for pair in folded] for k in (0, 1))
    options = [_slope(layer.act) or 0.0 for layer in layers], *graph, reduce == "max"
    if not needs_grad(own, other, *weights, *biases):
        return kernels.pair_mlp(own, other, weights, biases, *options, 0)[0]
    keeps = reduce != "max" and 4 * count * kernels.sign_words(own, weights) <= SIGN_BYTES
    return _PairMLP.apply(
        *options, count if keeps and weights else 0, own, other, *weights, *biases
    )


def _pair_count(sets: SetLayout, self_pairs: bool) -> int:
    if sets.equal_size is not None:
        return sets.num_elements * (sets.equal_size - (not self_pairs))
    return _squared_sizes(sets) - (0 if self_pairs else sets.num_elements)


@torch.compiler.disable
def _squared_sizes(sets: SetLayout) -> int:
    return int(np.square(sets.host_sizes).sum())


def _folded(layer: Layer) -> tuple[Tensor, Tensor]:
    """The weight and bias of the linear map and its norm together."""
    weight = at_least_float32(layer.weight)
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
    if not isinstance(layer.norm, nn.BatchNorm1d):
        return weight, bias
    no_rows = weight[:0]
    z = fold(AffineMap(no_rows, no_rows, weight, bias.unsqueeze(0), None), layer.norm, None)
    return z.weight, z.table[0]


def _halves(parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    middle = len(parameters) // 2
    return list(parameters[:middle]), list(parameters[middle:])


class _PairMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        slopes: list[float],
        ptr: Tensor,
        sources: Tensor | None,
        self_pairs: bool,
        maximum: bool,
        kept: int,
        own: Tensor,
        other: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        out, winners, signs = kernels.pair_mlp(
            own, other, *_halves(parameters), slopes, ptr, sources, self_pairs, maximum, kept
        )
        maxima = out if maximum else None
        ctx.save_for_backward(ptr, sources, maxima, winners, signs, own, other, *parameters)
        ctx.slopes, ctx.self_pairs = slopes, self_pairs
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("a fused MLP on pairs")
        ptr, sources, maxima, winners, signs, own, other, *parameters = ctx.saved_tensors
        if maxima is not None:
            grad = torch.where(maxima > 0, grad, grad * ctx.slopes[-1])
            winners = winners.masked_fill(grad == 0, -1)
        network = *_halves(parameters), ctx.slopes
        gradients = kernels.pair_mlp_gradients(
            own, other, *network, ptr, sources, ctx.self_pairs, grad, winners, signs
        )
        return None, None, None, None, None, None, *gradients
