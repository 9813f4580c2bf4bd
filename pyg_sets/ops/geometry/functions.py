"""Sampling and neighbour searches with PyG's arguments and layouts.

Each ``batch`` may be unsorted, or a :class:`SetLayout`. ``num_workers`` is accepted and unused:
``torch.set_num_threads`` governs all threads.
"""

from typing import Any

import torch
from torch import Tensor

from pyg_sets.data.layout import SetLayout, Sets
from pyg_sets.ops.geometry.operators import edge_rows, kernels
from pyg_sets.ops.geometry.tables import (
    ball_neighbours,
    canonical_order,
    checked_radius,
    farthest_points,
    interpolate,
    nearest_neighbours,
    positive_integer,
    sample_size,
    sample_sizes,
)
from pyg_sets.ops.library import at_least_float32
from pyg_sets.ops.pooling import take

# Balls are first searched with at most this many slots, and full ones again with more, so that
# a generous cap costs no memory.
_FIRST_SLOTS = 160


def fps(
    x: Tensor,
    batch: Sets = None,
    ratio: float = 0.5,
    random_start: bool = True,
    batch_size: int | None = None,
    *,
    num_samples: int | None = None,
) -> Tensor:
    """Farthest-point sampling: distinct rows of ``x``, grouped by set, in order of choice.

    Takes ``ceil(ratio * size)`` points of each set or, if given, ``num_samples`` (all of a
    smaller set). Without ``random_start``, a set starts at its first point in canonical order.

    >>> fps(torch.tensor([[4.0], [0.0], [9.0], [1.0]]), num_samples=3, random_start=False)
    tensor([1, 2, 0])
    """
    share = ratio if num_samples is None else None
    if batch is batch_size is None and (array := _small(x)) is not None:
        count = sample_size(len(array), share, num_samples)
        if (
            rows := kernels("cpu", "small").farthest_points(array, count, random_start)
        ) is not None:
            return rows
    x = _coordinates("x", x)
    sets = SetLayout.of(x, batch, size=batch_size)
    samples = sample_sizes(sets, share, num_samples)
    pos, order = _in_canonical_order(x, sets)
    return order[farthest_points(pos, sets.grouped(), samples, random_start)]


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Sets = None,
    batch_y: Sets = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """For each row of ``y``, the rows of ``x`` closer than ``r``, as ``[y rows, x rows]``.

    A ball with more than ``max_num_neighbors`` points keeps the first in canonical order, which
    are a fair sample of it.

    >>> radius(torch.tensor([[0.0], [1.0], [5.0]]), torch.tensor([[4.5], [0.2]]), r=1.0)
    tensor([[0, 1, 1],
            [2, 0, 1]])
    """
    k = positive_integer("max_num_neighbors", max_num_neighbors)
    return _search(x, y, batch_x, batch_y, batch_size, k, checked_radius(r))


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Sets = None,
    batch_y: Sets = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """For each row of ``y``, the ``k`` nearest rows of ``x`` in order, as ``[y rows, x rows]``.

    >>> knn(torch.tensor([[0.0], [1.0], [5.0]]), torch.tensor([[4.0]]), k=2)
    tensor([[0, 0],
            [2, 1]])
    """
    return _search(x, y, batch_x, batch_y, batch_size, positive_integer("k", k), cosine=cosine)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Sets = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges to each point from at most ``max_num_neighbors`` points closer than ``r``.

    >>> radius_graph(torch.tensor([[0.0], [1.0], [5.0]]), r=2.0)
    tensor([[1, 0],
            [0, 1]])
    """
    k, r = positive_integer("max_num_neighbors", max_num_neighbors), checked_radius(r)
    return _search(x, x, batch, batch, batch_size, k, r, False, not loop, _sources_first(flow))


def knn_graph(
    x: Tensor,
    k: int,
    batch: Sets = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Edges to each point from its ``k`` nearest.

    >>> knn_graph(torch.tensor([[0.0], [1.0], [5.0]]), k=1)
    tensor([[1, 0, 1],
            [0, 1, 2]])
    """
    k, flip = positive_integer("k", k), _sources_first(flow)
    return _search(x, x, batch, batch, batch_size, k, None, cosine, not loop, flip)


def knn_interpolate(
    x: Tensor,
    pos_x: Tensor,
    pos_y: Tensor,
    batch_x: Sets = None,
    batch_y: Sets = None,
    k: int = 3,
    num_workers: int = 1,
) -> Tensor:
    """The features ``x`` at ``pos_y``: a mean over the ``k`` nearest, by inverse squared distance.

    A point whose set is empty in ``pos_x`` gets 0. As in PyG, only ``x`` has a gradient.

    >>> x, pos = torch.tensor([[0.0], [10.0]]), torch.tensor([[0.0], [3.0]])
    >>> knn_interpolate(x, pos, torch.tensor([[1.0]]))
    tensor([[2.]])
    """
    pos_x, pos_y = _coordinates("pos_x", pos_x), _coordinates("pos_y", pos_y)
    sets, targets = _layouts(pos_x, pos_y, batch_x, batch_y, None)
    order = canonical_order(pos_x, sets, x)
    sources = x.index_select(0, order), pos_x.index_select(0, order)
    result = interpolate(*sources, targets.sort(pos_y), sets.grouped(), targets.grouped(), k)
    return targets.unsort(result)


def _coordinates(name: str, x: Tensor, cosine: bool = False) -> Tensor:
    """``x`` as ``[points, coordinates]``, once it is known that distances will be finite."""
    if not isinstance(x, Tensor) or x.is_complex():
        raise TypeError(f"{name} must be a real tensor, got {getattr(x, 'dtype', type(x))}")
    if x.dim() == 0:
        raise ValueError(f"{name} must have shape [points, coordinates], got a scalar")
    x = x.detach() if x.dim() == 2 else x.detach().unsqueeze(-1).flatten(1)
    x = at_least_float32(x) if x.is_floating_point() or x.is_mps else x.double()
    if x.numel():
        limit = (torch.finfo(x.dtype).max / x.size(1)) ** 0.5 / 2
        low, high = torch.aminmax(x)
        if not -limit < low.item() <= high.item() < limit:
            row = int((x.abs() < limit).all(1).int().argmin())
            raise ValueError(
                f"{name} must be finite and within ±{limit:.1e}, but row {row} is "
                f"{x[row, :8].tolist()}; drop or rescale such points"
            )
    if not cosine:
        return x
    # Between unit vectors, distance ranks as the angle does. Zero is at right angles to all.
    length = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return torch.cat([x / length.masked_fill(length == 0, 1), length == 0], 1)


def _in_canonical_order(x: Tensor, sets: SetLayout) -> tuple[Tensor, Tensor]:
    order = canonical_order(x, sets)
    return take(x, order), order


def _layouts(
    x: Tensor, y: Tensor, batch_x: Sets, batch_y: Sets, size: int | None
) -> tuple[SetLayout, SetLayout]:
    """Two layouts with as many sets: one side may lack the last ones."""
    sets, others = SetLayout.of(x, batch_x, size=size), SetLayout.of(y, batch_y, size=size)
    size = max(sets.num_sets, others.num_sets)
    if size > 1 and (batch_x is None or batch_y is None):
        raise ValueError(f"there are {size} sets, so give both batch_x and batch_y")
    if sets.num_sets < size:
        sets = SetLayout.of(x, batch_x, size=size)
    if others.num_sets < size:
        others = SetLayout.of(y, batch_y, size=size)
    return sets, others


def _sources_first(flow: str) -> bool:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', got {flow!r}")
    return flow == "source_to_target"


def _small(x: Tensor) -> Any:
    return None if torch.compiler.is_compiling() else kernels("cpu", "small").points(x)


def _search(
    x: Tensor,
    y: Tensor,
    batch_x: Sets,
    batch_y: Sets,
    size: int | None,
    k: int,
    r: float | None = None,
    cosine: bool = False,
    skip_self: bool = False,
    flip: bool = False,
) -> Tensor:
    """``[y rows, x rows]`` in order of ``y``, or with the two swapped."""
    if batch_x is batch_y is size is None and not cosine and (array := _small(x)) is not None:
        centres = array if y is x else _small(y)
        found = kernels("cpu", "small").edges(array, centres, k, r, skip_self, flip)
        if found is not None:
            return found
    pos = _coordinates("x", x, cosine)
    if y is x and batch_y is batch_x:
        sets = SetLayout.of(pos, batch_x, size=size)
        return _edges(pos, pos, sets, sets, k, r, skip_self, flip)
    y = _coordinates("y", y, cosine)
    return _edges(pos, y, *_layouts(pos, y, batch_x, batch_y, size), k, r, skip_self, flip)


@torch.compiler.disable
def _edges(
    x: Tensor,
    y: Tensor,
    sets: SetLayout,
    centre_sets: SetLayout,
    k: int,
    r: float | None,
    skip_self: bool,
    flip: bool,
) -> Tensor:
    pos, order = _in_canonical_order(x, sets)
    centres, names = centre_sets.sort(y), centre_sets.order
    in_order = names is None
    names = torch.arange(len(y), device=y.device) if names is None else names
    sets, centre_sets = sets.grouped(), centre_sets.grouped()
    k = min(k + skip_self, max(sets.max_size, 1))

    pieces, slots = [], k if r is None else min(k, _FIRST_SLOTS)
    while True:
        if r is None:
            index, count = nearest_neighbours(pos, centres, sets, centre_sets, slots)
        else:
            index, count = ball_neighbours(pos, centres, sets, centre_sets, r, slots)
        again = (count == slots).nonzero()[:, 0] if slots < k else None
        if again is not None:
            count = count.index_fill(0, again, 0)
        # A table that lacks its own centre is full, so one neighbour goes in either case.
        count = (count - 1).clamp_(min=0) if skip_self else count
        pieces.append(edge_rows(index, count, order, names, skip_self, flip))
        if again is None or len(again) == 0:
            break
        centres, names, slots = centres[again], names[again], min(4 * slots, k)
        centre_sets = SetLayout.of(centres, centre_sets.batch[again], size=sets.num_sets)

    if in_order and len(pieces) == 1:
        return pieces[0]
    edges = torch.cat(pieces, 1)
    return edges[:, edges[int(flip)].argsort(stable=True)]
