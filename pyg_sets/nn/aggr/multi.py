"""Several pools at once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.nn.aggr import Aggregation, MultiAggregation

from pyg_sets.data import SetLayout
from pyg_sets.nn.aggr.base import SetAggregation, zero_empty
from pyg_sets.nn.aggr.reduction import Pool
from pyg_sets.nn.dense import Dense


class MultiPool(SetAggregation, MultiAggregation):
    """The results of several pools side by side, from one reading of the index.

    ``SAGEConv`` sizes itself for the wider row, given pools that keep the width. Elsewhere,
    project the row back.

    Args:
        pools: Names of reductions, our pools, or PyG's.
        in_channels: The width of each pool's result. Needed with ``out_channels``.
        out_channels: If given, a linear map takes the joined row to this width.

    >>> MultiPool(["mean", "max", "std"])(torch.randn(5, 4), torch.tensor([0, 0, 0, 1, 1])).shape
    torch.Size([2, 12])
    """

    def __init__(
        self,
        pools: Sequence[str | Aggregation],
        in_channels: int | None = None,
        out_channels: int | None = None,
    ) -> None:
        if isinstance(pools, str) or not pools:
            raise ValueError(f"pools must be a list such as ['mean', 'max'], got {pools!r}")
        super().__init__([Pool(pool) if isinstance(pool, str) else pool for pool in pools])
        self.out_channels = out_channels
        self.out = None
        if out_channels is not None:
            if in_channels is None:
                raise ValueError("out_channels needs in_channels, the width of each pool's result")
            self.out = Dense(len(pools) * in_channels, out_channels, act=None)

    def get_out_channels(self, in_channels: int) -> int:
        return self.out_channels or len(self.aggrs) * in_channels

    def pool(self, x: Tensor, sets: SetLayout) -> Tensor:
        if x.dim() < 2:
            raise ValueError(f"expected x of shape [elements, ..., channels], got {list(x.shape)}")
        out = torch.cat([_apply(pool, x, sets) for pool in self.aggrs], dim=-1)
        return out if self.out is None else zero_empty(self.out(out), sets)


def _apply(pool: Aggregation, x: Tensor, sets: SetLayout) -> Tensor:
    if isinstance(pool, SetAggregation):
        return pool(x, sets, dim=0)
    # Some of PyG's need a sorted index.
    return pool(sets.sort(x), sets.grouped().batch, dim_size=sets.num_sets, dim=0)
