"""Random changes of a cloud's shape and place."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_sets.data import SetLayout
from pyg_sets.transforms._sets import positions
from pyg_sets.transforms.sampling import RandomPoints


class _Random(BaseTransform):
    def __repr__(self) -> str:
        options = ", ".join(f"{key}={value!r}" for key, value in vars(self).items())
        return f"{type(self).__name__}({options})"


class RandomScale(_Random):
    """Stretch each axis of each cloud by a factor between ``low`` and ``high``.

    ``per_axis=False`` draws one factor per cloud. Normals stay perpendicular to the surface.
    """

    def __init__(self, low: float = 0.8, high: float = 1.25, *, per_axis: bool = True) -> None:
        if not 0 < low <= high:
            raise ValueError(f"expected 0 < low <= high, got {low} and {high}")
        self.low, self.high, self.per_axis = low, high, per_axis

    def forward(self, data: Data) -> Data:
        pos, sets = positions(data)
        factors = pos.new_empty(sets.num_sets, pos.size(1) if self.per_axis else 1)
        factors = factors.uniform_(self.low, self.high).index_select(0, sets.batch)
        data.pos = pos * factors
        if self.per_axis and "normal" in data:
            data.normal = normalize(data.normal / factors)
        return data


class RandomShift(_Random):
    """Move each cloud by up to ``distance`` along each axis."""

    def __init__(self, distance: float = 0.1) -> None:
        self.distance = abs(distance)

    def forward(self, data: Data) -> Data:
        pos, sets = positions(data)
        shifts = pos.new_empty(sets.num_sets, pos.size(1)).uniform_(-self.distance, self.distance)
        data.pos = pos + shifts.index_select(0, sets.batch)
        return data


class RandomRotate(_Random):
    """Turn each cloud, with its normals, by up to ``degrees`` either way about ``axis``.

    Two-dimensional clouds turn in their plane. ``axis=None`` draws evenly from all rotations.
    """

    def __init__(self, degrees: float = 180, *, axis: int | None = 2) -> None:
        if axis not in (0, 1, 2, None):
            raise ValueError(f"axis must be 0, 1, 2 or None, got {axis!r}")
        if axis is None and degrees != 180:
            raise ValueError(f"axis=None draws from all rotations: leave out degrees={degrees}")
        self.degrees, self.axis = abs(degrees), axis

    def forward(self, data: Data) -> Data:
        pos, sets = positions(data)
        if pos.size(1) not in (2, 3):
            raise ValueError(f"can rotate 2 or 3 dimensions, got pos {list(pos.shape)}")
        matrices = self._matrices(pos, sets.num_sets)
        for key in ("pos", "normal"):
            if key in data:
                data[key] = _multiply(data[key], matrices, sets)
        return data

    def _matrices(self, pos: Tensor, count: int) -> Tensor:
        dims = pos.size(1)
        if self.axis is None and dims == 3:
            a, b = pos.new_empty(2, count, 3).normal_()
            a = normalize(a)
            b = normalize(torch.linalg.cross(a, b))
            return torch.stack([a, b, torch.linalg.cross(a, b)], dim=1)
        limit = math.radians(self.degrees)
        angle = pos.new_empty(count).uniform_(-limit, limit)
        i, j = (0, 1) if dims == 2 or self.axis is None else (self.axis - 2, self.axis - 1)
        matrices = torch.eye(dims, dtype=pos.dtype, device=pos.device).repeat(count, 1, 1)
        matrices[:, i, i] = matrices[:, j, j] = angle.cos()
        matrices[:, i, j], matrices[:, j, i] = angle.sin(), -angle.sin()
        return matrices


class Jitter(_Random):
    """Add normal noise of deviation ``sigma`` to each coordinate, at most ``clip`` in size."""

    def __init__(self, sigma: float = 0.01, clip: float = 0.05) -> None:
        self.sigma, self.clip = sigma, abs(clip)

    def forward(self, data: Data) -> Data:
        pos, _ = positions(data)
        data.pos = pos + (torch.randn_like(pos) * self.sigma).clamp_(-self.clip, self.clip)
        return data


class Augment(_Random):
    """The default training recipe: a random subset, then rotate, stretch, shift and jitter.

    Sets without ``pos`` only get the subset.

    Args:
        num_points: Keep a random subset of this many elements in each set.
        scale: The range of the factor for each axis. Use ``None`` where size is the target.
        shift: The largest move along each axis.
        rotate: The largest turn about ``axis``, in degrees.
        axis: The upright axis, or ``None`` (with ``rotate=180``) for all rotations.
        jitter: The deviation of the noise on each coordinate.

    >>> from pyg_sets.data import from_list
    >>> clouds = from_list([torch.randn(100, 3), torch.randn(20, 3)], key="pos")
    >>> Augment(num_points=32)(clouds).ptr
    tensor([ 0, 32, 52])
    """

    def __init__(
        self,
        num_points: int | None = None,
        *,
        scale: tuple[float, float] | None = (0.8, 1.25),
        shift: float = 0,
        rotate: float = 0,
        axis: int | None = 2,
        jitter: float = 0,
    ) -> None:
        steps = [
            None if num_points is None else RandomPoints(num_points),
            RandomRotate(rotate, axis=axis) if rotate else None,
            RandomScale(*scale) if scale else None,
            RandomShift(shift) if shift else None,
            Jitter(jitter, 5 * jitter) if jitter else None,
        ]
        self.steps = [step for step in steps if step is not None]

    def forward(self, data: Data) -> Data:
        for step in self.steps:
            if data.pos is not None or isinstance(step, RandomPoints):
                data = step.forward(data)
        return data


def _multiply(rows: Tensor, matrices: Tensor, sets: SetLayout) -> Tensor:
    # Not a matrix product, which autocast and TF32 would round to three digits.
    per_row = matrices.to(rows.dtype).index_select(0, sets.batch)
    result = rows[:, :1] * per_row[:, 0]
    for i in range(1, rows.size(1)):
        result = result.addcmul(rows[:, i : i + 1], per_row[:, i])
    return result
