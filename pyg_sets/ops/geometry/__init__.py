"""Sampling and neighbour searches within sets."""

from pyg_sets.ops.geometry.functions import (
    fps,
    knn,
    knn_graph,
    knn_interpolate,
    radius,
    radius_graph,
)
from pyg_sets.ops.geometry.tables import (
    Neighbours,
    ball_neighbours,
    canonical_order,
    farthest_points,
    interpolate,
    nearest_neighbours,
    sample_sizes,
)

__all__ = [
    "Neighbours",
    "ball_neighbours",
    "canonical_order",
    "farthest_points",
    "fps",
    "interpolate",
    "knn",
    "knn_graph",
    "knn_interpolate",
    "nearest_neighbours",
    "radius",
    "radius_graph",
    "sample_sizes",
]
