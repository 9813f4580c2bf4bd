"""Centring and scaling."""

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_sets.transforms._sets import positions, widest


class Normalize(BaseTransform):
    """Move each cloud's mean to the origin and its farthest point to distance 1.

    Works in float64. One point, or identical points, become zeros. Put it after
    :class:`SampleMesh`: the mean of a mesh's vertices is not the centre of its surface.

    >>> Normalize()(Data(pos=torch.tensor([[4.0, 1], [8, 1]]))).pos.tolist()
    [[-1.0, 0.0], [1.0, 0.0]]
    """

    def forward(self, data: Data) -> Data:
        pos, sets = positions(data)
        owner = sets.batch
        wide = pos.to(widest(pos))
        rows = wide.new_zeros(sets.num_sets, pos.size(1))
        # Offsets from the lowest corner are exact for identical points; those from a mean are not.
        index = owner[:, None].expand_as(wide)
        wide = wide - rows.scatter_reduce(0, index, wide, "amin", include_self=False)[owner]
        wide = wide - (rows.index_add(0, owner, wide) / sets.sizes[:, None])[owner]
        radius = rows[:, 0].scatter_reduce(0, owner, wide.norm(dim=1), "amax")
        data.pos = (wide / torch.where(radius == 0, 1, radius)[owner, None]).to(pos.dtype)
        return data
