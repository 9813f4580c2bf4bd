"""PointNet++'s feature propagation: from a coarse level back to a finer one."""

from torch import Tensor, nn
from torch_geometric.nn.inits import reset

from pyg_sets import ops
from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.abstraction import Points, order_points
from pyg_sets.nn.dense import check_channels, join
from pyg_sets.ops import geometry, grouping


class FeaturePropagation(nn.Module):
    r"""Interpolates features to finer points, joins those points' own, and applies a network.

    .. math:: y_i = h\Big(\Big[\frac{\sum_j w_{ij} x_j}{\sum_j w_{ij}},\ s_i\Big]\Big),
        \qquad w_{ij} = {\lVert p_i - p_j \rVert}^{-2} \text{ for the } k \text{ nearest } j

    >>> layer = FeaturePropagation(torch.nn.Linear(8 + 2, 4))
    >>> coarse = torch.randn(5, 8), torch.rand(5, 3), None
    >>> layer(*coarse, torch.randn(20, 2), torch.rand(20, 3), None).shape
    torch.Size([20, 4])
    """

    def __init__(self, local_nn: nn.Module, *, k: int = 3) -> None:
        super().__init__()
        check_channels(k=k)
        self.local_nn = local_nn
        self.k = k

    def reset_parameters(self) -> None:
        reset(self.local_nn)

    def forward(
        self,
        x: Tensor,
        pos: Tensor,
        batch: Sets,
        x_skip: Tensor | None,
        pos_skip: Tensor,
        batch_skip: Sets,
    ) -> Tensor:
        """One row per row of ``pos_skip``, from the coarse level ``x, pos, batch``."""
        sets, targets = SetLayout.of(pos, batch), SetLayout.of(pos_skip, batch_skip)
        size = max(sets.num_sets, targets.num_sets)
        if sets.num_sets != targets.num_sets:  # Either may end in empty sets.
            sets = SetLayout.of(pos, batch, size=size)
            targets = SetLayout.of(pos_skip, batch_skip, size=size)
        fine = order_points(x_skip, pos_skip, targets)
        out = self.spread(order_points(x, pos, sets), fine)
        taint = grouping.taint(join(x, pos), sets) + grouping.taint(pos_skip, targets)
        return restore_order(out, fine) + ops.broadcast(taint, targets).to(out.dtype)

    def spread(self, coarse: Points, fine: Points) -> Tensor:
        """:meth:`forward` for two levels that are already in order."""
        assert coarse.x is not None
        x = geometry.interpolate(coarse.x, coarse.pos, fine.pos, coarse.batch, fine.batch, self.k)
        return self.local_nn(join(x, fine.x))


def restore_order(x: Tensor, points: Points) -> Tensor:
    """Undo :func:`order_points` for a tensor with one row per point."""
    return x.new_empty(x.shape).index_copy(0, points.rows, x)
