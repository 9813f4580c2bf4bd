"""Searches for layers: they take layouts, return tables, and never wait for the device.

All but :func:`canonical_order` use the rows as given, and send ties to the lowest row. Positions
that are not finite give valid rows, and leave the other sets alone.
"""

import math
import numbers
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from pyg_sets.data.layout import SetLayout
from pyg_sets.data.tracing import is_exporting
from pyg_sets.ops.backend import use_kernels
from pyg_sets.ops.geometry.operators import canonical_rows, farthest_rows, neighbour_rows
from pyg_sets.ops.library import at_least_float32

# Kernels number the rows of a set, and the tiles that pad it, in 32 bits.
MAX_SET_SIZE = 2**30


class Neighbours(NamedTuple):
    """The neighbours of each centre.

    Attributes:
        index: ``[centres, k]`` rows. Unused slots repeat the first, or hold 0 if there is none.
        count: ``[centres]``, the number of slots in use.
    """

    index: Tensor  # type: ignore[assignment]
    count: Tensor  # type: ignore[assignment]

    def used(self) -> Tensor:
        """``[centres, k]``: whether each slot holds a neighbour."""
        return torch.arange(self.index.size(1), device=self.index.device) < self.count[:, None]

    def edge_index(self) -> Tensor:
        """``[2, edges]``: source rows, then centres. Waits for the device."""
        centre, slot = self.used().nonzero(as_tuple=True)
        return torch.stack([self.index[centre, slot], centre])


def canonical_order(pos: Tensor, sets: SetLayout, x: Tensor | None = None) -> Tensor:
    """The permutation that groups rows by set, in an order that ignores the order they came in.

    Each set is sorted by :math:`x + \\sqrt2 y + \\sqrt3 z`, then by position, then by the features
    ``x``, and its ranks are shuffled by a permutation that depends only on its size. So the first
    rows that fall in any region are a fair sample of it.

    >>> pos = torch.rand(9, 3)
    >>> sets, flipped = SetLayout.of(pos), pos.flip(0)
    >>> torch.equal(pos[canonical_order(pos, sets)], flipped[canonical_order(flipped, sets)])
    True
    """
    pos = sets.sort(_points("pos", pos, sets))
    if x is None:
        features = pos.new_empty(pos.size(0), 0)
    else:
        SetLayout.of(x, sets)
        features = sets.sort(x.detach().unsqueeze(-1).flatten(1))
        if features.dtype in (torch.float64, torch.int64, torch.int32) and not pos.is_mps:
            pos = pos.double()
        features = features.to(pos.dtype)
    order = canonical_rows(pos, features, sets.ptr, sets.equal_size or 0)
    return order if sets.order is None else sets.order[order]


def sample_sizes(
    sets: SetLayout, ratio: float | None = None, num_samples: int | None = None
) -> SetLayout:
    """The layout of ``ceil(ratio * size)`` samples a set, or of at most ``num_samples``.

    >>> sample_sizes(SetLayout.from_sizes([732, 1, 0]), ratio=100 / 732).host_sizes.tolist()
    [100, 1, 0]
    """
    most = sample_size(sets.max_size, ratio, num_samples)
    if is_exporting():
        sizes = sets.sizes
        return SetLayout.traced(
            sizes.clamp(max=most)
            if ratio is None
            else (_share(ratio) * sizes.double()).ceil().long()
        )
    if sets.equal_size is not None or (ratio is None and most <= sets.min_size):
        return SetLayout.equal(sets.num_sets, most, sets.device)
    known = sets.host_sizes
    counts = np.minimum(known, most) if ratio is None else np.ceil(_share(ratio) * known)
    return SetLayout.from_sizes(counts.astype(np.int64), sets.device)


def sample_size(size: int, ratio: float | None, num_samples: int | None) -> int:
    """:func:`sample_sizes` for one set."""
    if num_samples is not None and ratio is None:
        return min(positive_integer("num_samples", num_samples), size)
    if ratio is None or num_samples is not None:
        raise ValueError(f"give either ratio or num_samples, got {ratio} and {num_samples}")
    if not 0 < ratio <= 1:
        raise ValueError(
            f"ratio must be above 0 and at most 1, got {ratio}; for a count, use num_samples"
        )
    return math.ceil(_share(ratio) * size)


def _share(ratio: float) -> float:
    return float(ratio) * (1 - 1e-13)  # 100 / 732 * 732 rounds to just above 100.


def farthest_points(
    pos: Tensor, sets: SetLayout, sample_sets: SetLayout, random_start: bool = False
) -> Tensor:
    """Distinct rows, each the farthest in its set from those before, grouped by set.

    A set starts at its first row, or at a random one.

    >>> pos = torch.tensor([[0.0], [1.0], [5.0], [3.0]])
    >>> farthest_points(pos, SetLayout.of(pos), SetLayout.equal(1, 3))
    tensor([0, 2, 3])
    """
    pos = _points("pos", pos, sets)
    _check_paired(sets, sample_sets)
    may_exceed = sample_sets.max_size > sets.min_size and not is_exporting()
    if may_exceed and (sample_sets.host_sizes > sets.host_sizes).any():
        raise ValueError(
            f"cannot take {sample_sets.host_sizes} samples from sets of {sets.host_sizes} points"
        )
    if random_start:
        starts = torch.randint(2**62, (sets.num_sets,), device=pos.device)
    else:
        starts = sets.ptr.new_zeros(sets.num_sets)
    return farthest_rows(
        pos, sets.ptr, sample_sets.ptr, starts, sample_sets.num_elements, sets.max_size
    )


def ball_neighbours(
    pos: Tensor, centres: Tensor, sets: SetLayout, centre_sets: SetLayout, r: float, k: int
) -> Neighbours:
    """The first ``k`` rows of ``pos`` that are closer than ``r`` to each centre, in its set.

    >>> pos, centres = torch.tensor([[0.0], [1.0], [5.0]]), torch.tensor([[0.5], [4.5]])
    >>> ball_neighbours(pos, centres, SetLayout.of(pos), SetLayout.of(centres), r=1.0, k=2)
    Neighbours(index=tensor([[0, 1],
            [2, 2]]), count=tensor([2, 1]))
    """
    return _search(pos, centres, sets, centre_sets, k, checked_radius(r))


def nearest_neighbours(
    pos: Tensor, centres: Tensor, sets: SetLayout, centre_sets: SetLayout, k: int
) -> Neighbours:
    """The ``k`` rows of ``pos`` nearest to each centre, in its set, nearest first.

    >>> pos, centres = torch.tensor([[0.0], [1.0], [5.0]]), torch.tensor([[4.0]])
    >>> nearest_neighbours(pos, centres, SetLayout.of(pos), SetLayout.of(centres), k=2).index
    tensor([[2, 1]])
    """
    return _search(pos, centres, sets, centre_sets, k, None)


def interpolate(
    x: Tensor, pos: Tensor, targets: Tensor, sets: SetLayout, target_sets: SetLayout, k: int = 3
) -> Tensor:
    r"""The mean of ``x`` over each target's ``k`` nearest points, weighted by inverse square.

    .. math:: y_i = \sum_j w_{ij} x_j / \sum_j w_{ij}, \quad w_{ij} = \|p_j - t_i\|^{-2}

    A target whose set has no points gets 0. Gradients reach ``x`` and both kinds of position,
    with the neighbours held fixed.

    >>> x, pos = torch.tensor([[0.0], [10.0]]), torch.tensor([[0.0], [3.0]])
    >>> interpolate(x, pos, torch.tensor([[1.0]]), SetLayout.of(pos), SetLayout.equal(1, 1))
    tensor([[2.]])
    """
    if x.dim() != 2 or x.size(0) != pos.size(0):
        raise ValueError(f"x must have shape [{pos.size(0)}, channels], got {list(x.shape)}")
    k = min(positive_integer("k", k), max(sets.max_size, 1))
    near = nearest_neighbours(pos, targets, sets, target_sets, k)
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    x, pos, targets = at_least_float32(x), at_least_float32(pos), at_least_float32(targets)
    index = near.index
    if sets.min_size == 0:  # Targets without points read a row of zeros, not another set's.
        index = index.masked_fill(near.count[:, None] == 0, x.size(0))
        x, pos = (pad(rows, (0, 0, 0, 1)) for rows in (x, pos))
    offsets = pos.index_select(0, index.flatten()).view(*index.shape, pos.size(1))
    squared = (offsets - targets[:, None]).square().sum(2).clamp(min=1e-16)
    # Relative to the nearest, weights and their gradients stay in range.
    weights = squared[:, :1].detach() / squared
    if sets.min_size < k:
        weights = weights * Neighbours(index, near.count.clamp(min=1)).used()
    weights = (weights / weights.sum(1, keepdim=True)).to(x.dtype)
    if use_kernels(x) and x.numel() and index.numel():  # Never stores the `k` rows of each target.
        return embedding_bag(index, x, mode="sum", per_sample_weights=weights).to(dtype)
    rows = x.index_select(0, index.flatten()).view(*index.shape, x.size(1))
    return (rows * weights[:, :, None]).sum(1).to(dtype)


def positive_integer(name: str, value: int) -> int:
    if not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value) if isinstance(value, np.integer) else value


def checked_radius(r: float) -> float:
    if not isinstance(r, (float, numbers.Real, Tensor)):
        raise TypeError(f"r must be a number, got {r!r}")
    if not r >= 0:
        raise ValueError(f"r must be 0 or more, got {r}")
    return float(r)


def _points(name: str, pos: Tensor, sets: SetLayout) -> Tensor:
    SetLayout.of(pos, sets)
    if pos.dim() != 2 or pos.size(1) == 0:
        raise ValueError(f"{name} must have shape [points, coordinates], got {list(pos.shape)}")
    if sets.max_size > MAX_SET_SIZE:
        raise ValueError(f"a set may have up to {MAX_SET_SIZE:,} points, got {sets.max_size:,}")
    return at_least_float32(pos.detach())


def _check_paired(sets: SetLayout, others: SetLayout) -> None:
    if sets.num_sets != others.num_sets:
        raise ValueError(f"expected as many sets on both sides, got {sets} and {others}")
    if sets.device != others.device:
        raise ValueError(f"expected both sides on one device, got {sets.device}, {others.device}")
    if sets.order is not None or others.order is not None:
        raise ValueError("rows must be grouped by set: use canonical_order and layout.grouped()")


def _search(
    pos: Tensor, centres: Tensor, sets: SetLayout, centre_sets: SetLayout, k: int, r: float | None
) -> Neighbours:
    pos, centres = _points("pos", pos, sets), _points("centres", centres, centre_sets)
    _check_paired(sets, centre_sets)
    if pos.size(1) != centres.size(1):
        raise ValueError(
            f"points have {pos.size(1)} coordinates but centres have {centres.size(1)}"
        )
    if pos.dtype != centres.dtype:
        pos, centres = pos.double(), centres.double()
    k = positive_integer("k", k)
    return Neighbours(*neighbour_rows(pos, centres, sets.ptr, centre_sets.ptr, k, r, sets.max_size))
