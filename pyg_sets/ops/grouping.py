"""Neighbour tables as sets of edges, and other steps that hierarchies of points share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_sets.data import SetLayout
from pyg_sets.ops.backend import refuse_second_derivative, use_kernels
from pyg_sets.ops.cpu import segment
from pyg_sets.ops.geometry import Neighbours
from pyg_sets.ops.library import at_least_float32
from pyg_sets.ops.pooling import broadcast, pool, take

# Without gradients, edges go through a network this many entries at a time. On the CPU the
# intermediates then stay in the cache.
_CPU_TILE = 1 << 21
_DEVICE_TILE = 1 << 26


class Edges(NamedTuple):
    """The neighbours of each centre, as one set of rows per centre.

    On the CPU unused slots are dropped. Elsewhere counting them would wait for the device, so they
    stay, as repeats that change no maximum, and ``mask`` marks the rest.
    """

    source: Tensor
    offset: Tensor
    sets: SetLayout
    mask: Tensor | None


def edges(pos: Tensor, centres: Tensor, neighbours: Neighbours) -> Edges:
    """Each neighbour's row in ``pos`` and its offset from its centre."""
    index, count = neighbours
    used = neighbours.used()
    if use_kernels(pos):
        source, sets = _used_slots(index, count, used)
        return Edges(source, take(pos, source) - broadcast(centres, sets), sets, None)
    offset = (pos[index] - centres.unsqueeze(1)).flatten(0, 1)
    # An empty ball's slots point into another set, which must not reach it.
    offset = offset.masked_fill(~used[:, :1].expand_as(used).reshape(-1, 1), 0)
    sets = SetLayout.equal(index.size(0), index.size(1), index.device)
    return Edges(index.flatten(), offset, sets, used.flatten())


@torch.compiler.disable
def _used_slots(index: Tensor, count: Tensor, used: Tensor) -> tuple[Tensor, SetLayout]:
    return torch.from_numpy(index.numpy()[used.numpy()]), SetLayout.from_sizes(count.numpy())


def neighbour_max(x: Tensor, neighbours: Neighbours) -> Tensor:
    """The maximum of ``x`` over the neighbours of each centre, which must have some."""
    index = neighbours.index
    if use_kernels(x):
        return _NeighbourMax.apply(at_least_float32(x), index).to(x.dtype)
    return x.gather(0, index.gather(1, x.detach()[index].argmax(1)))


class _NeighbourMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ptr = torch.arange(len(index) + 1) * index.size(1)
        values, winners = segment.segment_max(x, ptr, index.flatten(), 1.0)
        ctx.save_for_backward(winners)
        ctx.rows = len(x)
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("a maximum over neighbours")
        return segment.add_to_winners(grad, ctx.saved_tensors[0], ctx.rows), None


def centres_per_tile(pos: Tensor, entries_per_centre: int) -> int:
    """How many centres to take at once when nothing is kept for a backward pass."""
    return max((_CPU_TILE if use_kernels(pos) else _DEVICE_TILE) // max(entries_per_centre, 1), 1)


def taint(x: Tensor, sets: SetLayout) -> Tensor:
    """A column with NaN for each set that holds a NaN or an infinity, and 0 for the others.

    Sampling and grouping pass over some points; adding this keeps a bad one from going unseen.
    """
    return pool(x.detach() * 0, sets, "sum").sum(1, keepdim=True, dtype=x.dtype)
