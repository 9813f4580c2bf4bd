"""The plain reductions."""

from torch import Tensor

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.nn.aggr.base import SetAggregation
from pyg_sets.ops.pooling import check_reduction


class Pool(SetAggregation):
    """Each set's ``"sum"``, ``"mean"``, ``"max"``, ``"min"``, ``"std"`` or ``"logsumexp"``.

    >>> Pool("max")(torch.tensor([[1.0], [5.0], [2.0]]), torch.tensor([1, 0, 1]), dim_size=3)
    tensor([[5.],
            [2.],
            [0.]])
    """

    def __init__(self, reduce: str = "max") -> None:
        super().__init__()
        check_reduction(reduce)
        self.reduction = reduce  # `Aggregation` has a method named `reduce`.

    def pool(self, x: Tensor, sets: SetLayout) -> Tensor:
        return ops.pool(x, sets, self.reduction)

    def extra_repr(self) -> str:
        return repr(self.reduction)
