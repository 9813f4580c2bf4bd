"""Attention through a few learned inducing points (Lee et al., 2019)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj

from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.attention.block import AttentionBlock, check_width
from pyg_sets.nn.dense import check_channels


class InducedAttention(MessagePassing):
    r"""Inducing points :math:`I` attend to the set, and the set attends to what they found.

    .. math:: Y = \operatorname{block}(X, \operatorname{block}(I, X))

    Time and memory are linear in a set's size. Given ``edge_index``, each element attends to what
    the inducing points found along its incoming edges. :class:`AttentionBlock` describes the
    options of the two blocks.

    >>> layer = InducedAttention(3, 8, inducing_points=4, heads=2)
    >>> layer(torch.randn(5, 3), torch.tensor([0, 0, 0, 1, 1])).shape
    torch.Size([5, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        *,
        inducing_points: int = 16,
        **options: Any,
    ) -> None:
        super().__init__(aggr=None, node_dim=0)
        width = in_channels if out_channels is None else out_channels
        check_channels(in_channels=in_channels, out_channels=width, inducing_points=inducing_points)
        self.in_channels, self.out_channels = in_channels, width
        self.points = nn.Parameter(torch.empty(inducing_points, width))
        self.gather = AttentionBlock(width, width, in_channels, **options)
        self.spread = AttentionBlock(in_channels, width, width, **options)
        nn.init.xavier_uniform_(self.points)

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.points)
        self.gather.reset_parameters()
        self.spread.reset_parameters()

    def forward(
        self,
        x: Tensor,
        batch: Sets = None,
        *,
        edge_index: Adj | None = None,
        ptr: Tensor | None = None,
        size: int | None = None,
    ) -> Tensor:
        check_width("x", x, self.in_channels)
        if edge_index is not None:
            # propagate_type: (x: Tensor)
            found = self.propagate(edge_index, x=x)
            return self._spread(x, found, SetLayout.equal(len(x), 1, x.device))
        sets = SetLayout.of(x, batch, ptr, size)
        x, grouped = sets.sort(x), sets.grouped()
        found = self.gather.from_seeds(self.points, x, grouped)
        return sets.unsort(self._spread(x, found, grouped))

    def aggregate(self, inputs: Tensor, index: Tensor, dim_size: int) -> Tensor:
        neighbours = SetLayout.of(inputs, index, size=dim_size)
        return self.gather.from_seeds(self.points, inputs, neighbours)

    def _spread(self, x: Tensor, found: Tensor, sets: SetLayout) -> Tensor:
        points = SetLayout.equal(sets.num_sets, len(self.points), x.device)
        return self.spread.on_sets(x, found.flatten(0, 1), sets, points)
