"""A pool from the user's own binary function."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pyg_sets.data import SetLayout
from pyg_sets.nn.aggr.base import SetAggregation


class TreePool(SetAggregation):
    r"""Reduce each set with an associative, commutative function of two elements.

    .. math:: y = f(f(x_1, x_2), f(x_3, x_4))

    ``function`` takes two tensors with one row per pair, and returns one of the same shape. Each
    call halves every set, so there are :math:`\lceil \log_2 n \rceil` calls for a largest set of
    :math:`n`. A set of one element gives that element.

    >>> TreePool(torch.mul)(torch.tensor([[2.0], [3.0], [4.0], [5.0]]), torch.tensor([0, 1, 0, 0]))
    tensor([[40.],
            [ 3.]])
    """

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        if not callable(function):
            raise TypeError(f"function must be callable, got {type(function).__name__}")
        self.function = function

    def pool(self, x: Tensor, sets: SetLayout) -> Tensor:
        x, results = sets.sort(x), []
        rounds, owners = _plan(sets)
        for rows, counts in rounds:
            left, right, odd, done = x.index_select(0, rows).split(counts)
            results.append(done)
            x = torch.cat([self._combine(left, right), odd]) if len(left) else odd
        return x.new_zeros(sets.num_sets, *x.shape[1:]).index_copy(0, owners, torch.cat(results))

    def _combine(self, left: Tensor, right: Tensor) -> Tensor:
        out = self.function(left, right)
        if out.shape != left.shape:
            raise ValueError(
                f"the function must keep its arguments' shape {list(left.shape)}, got "
                f"{list(out.shape)}"
            )
        return out.to(left.dtype)


@torch.compiler.disable
def _plan(sets: SetLayout) -> tuple[list[tuple[Tensor, list[int]]], Tensor]:
    """Each round's rows, and the sets in the order in which they finish.

    A round lists the pairs' left rows, their right rows, the rows that sit it out, and those that
    are a set's result. It leaves the pairs' results, then the rows that sat out.
    """
    live = np.flatnonzero(sets.host_sizes)
    sizes, rows = sets.host_sizes[live], np.arange(sets.num_elements)  # Grouped by set.
    rounds: list[tuple[Tensor, list[int]]] = []
    owners = []
    while not rounds or len(live):
        rank = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        size = np.repeat(sizes, sizes)
        leads = (rank & 1 == 0) & (size > 1)
        paired = (rank + 1 < size)[leads]
        first = np.flatnonzero(leads)
        parts = rows[first[paired]], rows[first[paired] + 1], rows[first[~paired]], rows[size == 1]
        taken = torch.from_numpy(np.concatenate(parts)).to(sets.device)
        rounds.append((taken, [len(part) for part in parts]))
        owners.append(live[sizes == 1])
        rows = np.where(paired, np.cumsum(paired), paired.sum() + np.cumsum(~paired)) - 1
        live, sizes = live[sizes > 1], (sizes[sizes > 1] + 1) // 2
    return rounds, torch.from_numpy(np.concatenate(owners)).to(sets.device)
