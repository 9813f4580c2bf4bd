"""One file's contents, and the fixed set of points that stands for it."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from pyg_sets.datasets import limits

LABEL = "label"
"""The name that every reader gives to a column of per-element labels."""


@dataclass
class Cloud:
    """Points or vertices as a file holds them: float64, neither sampled nor normalised.

    Attributes:
        pos: ``[elements, dimensions]``, with no dimensions for a bag.
        face: Triangles ``[faces, 3]``, or ``None`` for a cloud.
        normal: ``[elements, 3]``, if the file has normals.
        columns: Every other value per element, by name. NaN is an empty cell.
        notes: What was left out on reading.
    """

    pos: np.ndarray
    face: np.ndarray | None = None
    normal: np.ndarray | None = None
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.pos)

    def checked(self) -> "Cloud":
        """This cloud, if it has elements, usable numbers, and faces that name its vertices."""
        if len(self) == 0:
            raise ValueError("has no points")
        limits.check(len(self), limits.MAX_ELEMENTS, "points")
        for name, values in {"coordinate": self.pos, "normal": self.normal, **self.columns}.items():
            if values is None or values.size == 0 or values.dtype.kind != "f":
                continue
            if len(values) != len(self):
                raise ValueError(f"has {len(self):,} points but {len(values):,} of {name!r}")
            if not np.abs(values).max() <= limits.MAX_MAGNITUDE:
                bad = ~(np.abs(values) <= limits.MAX_MAGNITUDE)
                raise ValueError(
                    f"point {np.argwhere(bad)[0, 0] + 1:,} has the {name} {values[bad][0]}: "
                    f"expected finite numbers up to {limits.MAX_MAGNITUDE:g}, and no empty cell"
                )
        if self.face is None or len(self.face) == 0:
            return replace(self, face=None)
        low, high = self.face.min(), self.face.max()
        if low < 0 or high >= len(self):
            raise ValueError(
                f"a face uses vertex {low if low < 0 else high}, out of the range 0 to "
                f"{len(self) - 1}"
            )
        return self

    def sampled(self, num_points: int, normals: bool) -> "Cloud":
        """Points spread evenly over this mesh. They depend on nothing but the mesh.

        ``SampleMesh`` draws anew on any device; this needs the same bits from every process.
        """
        assert self.face is not None
        if self.pos.shape[1] != 3 or any(v.dtype.kind != "f" for v in self.columns.values()):
            raise ValueError("has faces, so its vertices must have x, y, z and only numbers")
        a, b, c = (self.pos.take(corner, axis=0).T for corner in self.face.T)
        (ux, uy, uz), (vx, vy, vz) = b - a, c - a
        directions = np.stack([uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx])
        area = np.sqrt(np.square(directions).sum(0)).cumsum()
        if area[-1] == 0:
            raise ValueError("its faces have no area, so there is no surface to sample")
        places, weights = _draws(num_points)
        chosen = np.searchsorted(area, places * area[-1], side="right").clip(max=len(area) - 1)
        corners = self.face[chosen].T

        def follow(values: np.ndarray) -> np.ndarray:
            a, b, c = (values.take(corner, axis=0).T for corner in corners)
            return (a + weights[0] * (b - a) + weights[1] * (c - a)).T

        normal = directions.T[chosen] if normals else None
        if self.normal is not None:
            normal = follow(self.normal)
        if normal is not None:
            normal = normal / np.linalg.norm(normal, axis=1, keepdims=True).clip(min=1e-300)
        columns = {name: follow(values) for name, values in self.columns.items()}
        if LABEL in columns:
            nearest = np.vstack([1 - weights.sum(0), weights]).argmax(0)
            columns[LABEL] = self.columns[LABEL][corners[nearest, np.arange(num_points)]]
        return Cloud(follow(self.pos), None, normal, columns, self.notes)

    def thinned(self, num_points: int) -> "Cloud":
        """This cloud with only ``num_points`` of its points."""
        rows = fixed_subset(self.pos, num_points)
        normal = None if self.normal is None else self.normal[rows]
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Cloud(self.pos[rows], None, normal, columns, self.notes)


def fixed_subset(pos: np.ndarray, count: int) -> np.ndarray:
    """The rows of a fair subset. Given coordinates, it does not depend on their order."""
    ranks = np.random.RandomState(0).permutation(len(pos))[:count]
    return np.lexsort(pos.T)[ranks] if pos.size else ranks


@lru_cache(maxsize=4)
def _draws(count: int) -> tuple[np.ndarray, np.ndarray]:
    """One place in each equal share of the area, shuffled, and where in its triangle each lies."""
    random = np.random.RandomState(0)  # Its stream is the same in every NumPy version.
    places = (random.permutation(count) + random.uniform(size=count)) / count
    return places, np.diff(np.sort(random.uniform(size=(2, count)), axis=0), axis=0, append=1)


def fan(sizes: np.ndarray, starts: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Triangles ``[n, 3]`` of polygons whose ``sizes`` corners begin at ``indices[starts]``."""
    counts = (sizes - 2).clip(min=0)
    first = np.repeat(starts, counts)
    second = first + 1 + np.arange(len(first)) - np.repeat(counts.cumsum() - counts, counts)
    return indices[np.column_stack([first, second, second + 1])]
