"""Sampling and neighbour searches within sets."""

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
    "interpolate",
    "nearest_neighbours",
    "sample_sizes",
]
