"""The pool of Deep Sets (Zaheer et al., 2017)."""

from collections.abc import Callable

from torch import Tensor
from torch_geometric.nn import MLP

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.nn.aggr.base import SetAggregation, pool_matrices, zero_empty
from pyg_sets.nn.dense import Dense, SharedMLP
from pyg_sets.ops.pooling import check_reduction

Network = Callable[[Tensor], Tensor] | None


class DeepSetsPool(SetAggregation):
    r"""A network on each element, a reduction, and a network on the result.

    .. math:: y = \rho(\operatorname{pool}_j \phi(x_j))

    ``local_nn`` is :math:`\phi` and ``global_nn`` is :math:`\rho`. The last layer of a
    :class:`SharedMLP` fuses with the reduction. The norms in PyG's ``MLP`` are told of the sets.

    >>> pool = DeepSetsPool(SharedMLP([3, 16]), SharedMLP([16, 8]))
    >>> pool(torch.randn(5, 3), torch.tensor([0, 0, 0, 1, 1])).shape
    torch.Size([2, 8])
    """

    def __init__(
        self, local_nn: Network = None, global_nn: Network = None, *, reduce: str = "sum"
    ) -> None:
        super().__init__()
        check_reduction(reduce)
        self.local_nn = local_nn
        self.global_nn = global_nn
        self.reduction = reduce

    def pool(self, x: Tensor, sets: SetLayout) -> Tensor:
        return pool_matrices(self._pool, x, sets)

    def _pool(self, x: Tensor, sets: SetLayout) -> Tensor:
        if isinstance(self.local_nn, Dense | SharedMLP):
            pooled = self.local_nn.pool(x, sets, self.reduction)
        else:
            pooled = ops.pool(_run(self.local_nn, x, sets), sets, self.reduction)
        singles = SetLayout.equal(sets.num_sets, 1, sets.device)
        return zero_empty(_run(self.global_nn, pooled, singles), sets)


def _run(network: Network, x: Tensor, sets: SetLayout) -> Tensor:
    if isinstance(network, MLP):
        return network(x, batch=sets.batch, batch_size=sets.num_sets)
    return x if network is None else network(x)
