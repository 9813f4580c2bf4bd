"""Pooling by multi-head attention from seed vectors (Lee et al., 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from pyg_sets.data import SetLayout
from pyg_sets.nn.aggr.base import SetAggregation, pool_matrices, zero_empty
from pyg_sets.nn.attention.block import AttentionBlock
from pyg_sets.nn.dense import Dense, check_channels


class SeedPool(SetAggregation):
    r"""Learned seed vectors :math:`S` attend to the set, and their results flatten into one row.

    .. math:: y = \operatorname{flatten}(\operatorname{block}(S, X))

    The row has ``seeds * in_channels`` entries, unless a linear map takes it to ``out_channels``.
    :class:`AttentionBlock` describes the other options.

    >>> pool = SeedPool(8, seeds=3, heads=2)
    >>> pool(torch.randn(5, 8), torch.tensor([0, 0, 0, 1, 1])).shape
    torch.Size([2, 24])
    """

    def __init__(
        self, in_channels: int, out_channels: int | None = None, *, seeds: int = 1, **options: Any
    ) -> None:
        super().__init__()
        check_channels(in_channels=in_channels, seeds=seeds)
        row = seeds * in_channels
        self.in_channels = in_channels
        self.out_channels = row if out_channels is None else out_channels
        self.seeds = nn.Parameter(torch.empty(seeds, in_channels))
        self.block = AttentionBlock(in_channels, in_channels, in_channels, **options)
        self.out = None if out_channels is None else Dense(row, out_channels, act=None)
        nn.init.xavier_uniform_(self.seeds)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.xavier_uniform_(self.seeds)

    def pool(self, x: Tensor, sets: SetLayout) -> Tensor:
        return pool_matrices(self._pool, x, sets)

    def _pool(self, x: Tensor, sets: SetLayout) -> Tensor:
        row = self.block.from_seeds(self.seeds, x, sets).flatten(1)
        return zero_empty(row if self.out is None else self.out(row), sets)
