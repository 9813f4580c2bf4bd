"""Rows from several tensors, grouped by set."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_sets.data import SetLayout
from pyg_sets.ops.backend import use_kernels
from pyg_sets.ops.cpu import segment
from pyg_sets.ops.pooling import take


def merge_rows(parts: Sequence[Tensor], sets: SetLayout) -> Tensor:
    """``sets.sort(torch.cat(parts))`` for matrices, moving each row once in each direction."""
    alike = all(part.dtype == parts[0].dtype and part.element_size() >= 4 for part in parts)
    if sets.order is None or not (alike and use_kernels(parts[0])) or torch.compiler.is_compiling():
        return sets.sort(torch.cat(list(parts)))
    places = sets.unsort(torch.arange(sets.num_elements)).split([len(part) for part in parts])
    return _Merge.apply(places, *parts)


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, places: Sequence[Tensor], *parts: Tensor) -> Tensor:
        ctx.places = places
        return segment.put_rows(list(parts), list(places))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *(take(grad, places) for places in ctx.places)
