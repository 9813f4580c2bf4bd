"""Functions on packed tensors. They check their arguments and choose the backend."""

from pyg_sets.ops.dense import Lookup, linear, linear_max
from pyg_sets.ops.pooling import broadcast, pool, softmax
from pyg_sets.ops.per_set import set_matmul

__all__ = [
    "Lookup",
    "broadcast",
    "linear",
    "linear_max",
    "pool",
    "set_matmul",
    "softmax",
]
