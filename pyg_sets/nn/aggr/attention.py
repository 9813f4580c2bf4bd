"""Global attention, plain or gated (Ilse, Tomczak and Welling, 2018)."""

from typing import Any

from torch import Tensor, nn

from pyg_sets import ops
from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.aggr.base import SetAggregation, elements_first
from pyg_sets.nn.dense import Dense, check_channels
from pyg_sets.ops.weighted import gated_scores


class AttentionPool(SetAggregation):
    r"""A weighted mean, in which each head's learned query weighs its share of the channels.

    .. math:: y^h = \sum_j \operatorname{softmax}_j(q_h \cdot k_j) \, x_j^h

    The key :math:`k_j` is :math:`x_j`; with ``hidden_channels`` it is :math:`\tanh(V x_j)`, and
    if ``gated``, :math:`\tanh(V x_j) \odot \sigma(U x_j)`. The result is as wide as ``x``.

    >>> pool = AttentionPool(8, heads=2, gated=True)
    >>> out, weights = pool(torch.randn(5, 8), torch.tensor([0, 0, 0, 1, 1]), return_weights=True)
    >>> out.shape, weights.shape
    (torch.Size([2, 8]), torch.Size([5, 2]))
    """

    def __init__(
        self,
        in_channels: int,
        *,
        heads: int = 1,
        hidden_channels: int | None = None,
        gated: bool = False,
    ) -> None:
        super().__init__()
        check_heads(in_channels, heads)
        width = in_channels if hidden_channels is None else hidden_channels
        self.in_channels = in_channels
        self.heads = heads
        self.gated = gated
        self.hidden = None
        if gated or hidden_channels is not None:  # Its rows are those of V, then those of U.
            self.hidden = Dense(in_channels, 2 * width if gated else width, act=None)
        self.query = nn.Linear(width, heads, bias=False)  # The softmax would cancel a bias.

    def forward(
        self,
        x: Tensor,
        index: Sets = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
        return_weights: bool = False,
    ) -> Any:
        """With ``return_weights``, also the weights: shaped as ``x``, with heads for channels."""
        rows = elements_first(x, dim)
        sets = SetLayout.of(rows, index, ptr, dim_size)
        out, weights = self._attend(rows, sets)
        if rows is not x:
            out, weights = out.movedim(0, dim), weights.movedim(0, dim)
        return (out, weights) if return_weights else out

    def pool(self, x: Tensor, sets: SetLayout) -> Tensor:
        return self._attend(x, sets)[0]

    def _attend(self, x: Tensor, sets: SetLayout) -> tuple[Tensor, Tensor]:
        if x.dim() < 2 or x.size(-1) != self.in_channels:
            raise ValueError(
                f"expected x of shape [elements, ..., {self.in_channels}], got {list(x.shape)}"
            )
        weights = ops.softmax(self._scores(x), sets)
        shares = x.view(*x.shape[:-1], self.heads, self.in_channels // self.heads)
        return ops.weighted_sum(shares, weights, sets).flatten(-2), weights

    def _scores(self, x: Tensor) -> Tensor:
        if self.hidden is None:
            return self.query(x)
        if not self.gated:
            return self.query(self.hidden(x).tanh())
        scores = gated_scores(self.hidden(x.flatten(0, -2)), self.query.weight)
        return scores.view(*x.shape[:-1], self.heads)


def check_heads(channels: int, heads: int) -> None:
    """Raise unless the heads can share the channels equally."""
    check_channels(channels=channels, heads=heads)
    if channels % heads:
        raise ValueError(f"heads must divide the {channels} channels, got {heads}")
