"""Functions on packed tensors. They check their arguments and choose the backend."""

from pyg_sets.ops.attention import attend
from pyg_sets.ops.dense import Lookup, linear, linear_max
from pyg_sets.ops.geometry import fps, knn, knn_graph, knn_interpolate, radius, radius_graph
from pyg_sets.ops.per_set import set_matmul
from pyg_sets.ops.pooling import broadcast, pool, softmax
from pyg_sets.ops.weighted import weighted_sum

__all__ = [
    "Lookup",
    "attend",
    "broadcast",
    "fps",
    "knn",
    "knn_graph",
    "knn_interpolate",
    "linear",
    "linear_max",
    "pool",
    "radius",
    "radius_graph",
    "set_matmul",
    "softmax",
    "weighted_sum",
]
