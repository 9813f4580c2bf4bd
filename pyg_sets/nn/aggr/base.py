"""What the pools share: PyG's way of calling an aggregation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn.aggr import Aggregation
from torch_geometric.nn.inits import reset

from pyg_sets.data import SetLayout, Sets


class SetAggregation(Aggregation):
    """An ``Aggregation`` whose sets are checked, may be empty, and may come in any order.

    A subclass defines :meth:`pool`.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # PyG's own `__call__` cannot take a layout, and waits for the device to count the sets.
        return nn.Module.__call__(self, *args, **kwargs)

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def forward(
        self,
        x: Tensor,
        index: Sets = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Any:
        """Reduce dimension ``dim`` of ``x`` from elements to sets. An empty set gives 0.

        Args:
            x: The elements, with channels last. Each position along further dimensions, such as
                the heads of ``[edges, heads, channels]``, is pooled by itself.
            index: The set of each element, in any order, or a layout.
            ptr: The bounds of consecutive sets, in place of ``index``.
            dim_size: The number of sets.
            dim: The dimension that lists the elements.
        """
        rows = elements_first(x, dim)
        return self.pool(rows, SetLayout.of(rows, index, ptr, dim_size)).movedim(0, dim)

    def pool(self, x: Tensor, sets: SetLayout) -> Tensor:
        """From ``[elements, ..., channels]`` to ``[sets, ..., out_channels]``."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return nn.Module.__repr__(self)


def elements_first(x: Tensor, dim: int) -> Tensor:
    """``x`` with dimension ``dim`` in front."""
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim} but x has shape {list(x.shape)}: give its elements' dim")
    return x if dim % x.dim() == 0 else x.movedim(dim, 0)


def zero_empty(out: Tensor, sets: SetLayout) -> Tensor:
    """``out``, which has one row per set, with 0 for the empty sets."""
    if sets.min_size > 0:
        return out
    return out.masked_fill((sets.sizes == 0).view(-1, *[1] * (out.dim() - 1)), 0)


def pool_matrices(
    pool: Callable[[Tensor, SetLayout], Tensor], x: Tensor, sets: SetLayout
) -> Tensor:
    """Run a pool of ``[elements, channels]`` at each position of ``[elements, ..., channels]``."""
    if x.dim() < 2:
        raise ValueError(f"expected x of shape [elements, ..., channels], got {list(x.shape)}")
    if x.dim() == 2:
        return pool(x, sets)
    between = x.shape[1:-1]
    out = pool(sets.sort(x).movedim(0, -2).flatten(0, -2), _repeated(sets, between.numel()))
    return out.unflatten(0, (*between, sets.num_sets)).movedim(-2, 0).contiguous()


@torch.compiler.disable
def _repeated(sets: SetLayout, times: int) -> SetLayout:
    return SetLayout.from_sizes(np.tile(sets.host_sizes, times), sets.device)
