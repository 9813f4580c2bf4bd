"""Points from meshes, and fewer points from clouds."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_sets.data import SetLayout
from pyg_sets.transforms._sets import per_element, positions, widest, with_elements


def _blend(values: Tensor, corners: Tensor, weights: Tensor) -> Tensor:
    """Vertex values inside triangles: interpolated, or the nearest corner's for integers."""
    if not values.is_floating_point():
        return values[corners.gather(1, weights.argmax(1, keepdim=True))[:, 0]]
    weights = weights.view(-1, 3, *[1] * (values.dim() - 1))
    a, b, c = values[corners].unbind(1)
    # As offsets, so that what is constant over a face stays exactly so.
    return (a + weights[:, 1] * (b - a) + weights[:, 2] * (c - a)).to(values.dtype)


class SampleMesh(BaseTransform):
    """Replace each mesh (``pos``, ``face``) by ``num_points`` points spread over its area.

    Vertex normals and features are interpolated, and integer labels come from the nearest corner.
    ``normals=True`` gives meshes that have no vertex normals those of their faces.

    >>> mesh = Data(pos=torch.eye(3), face=torch.tensor([[0], [1], [2]]))
    >>> SampleMesh(16, normals=True)(mesh)
    Data(pos=[16, 3], normal=[16, 3])
    """

    def __init__(self, num_points: int = 1024, *, normals: bool = False) -> None:
        self.num_points = _count(num_points)
        self.normals = normals

    def forward(self, data: Data) -> Data:
        pos, sets = positions(data)
        face = getattr(data, "face", None)
        if face is None or face.dim() != 2 or len(face) != 3 or pos.size(1) != 3:
            found = "no face" if face is None else f"face {list(face.shape)}"
            raise ValueError(
                f"expected pos [vertices, 3] and face [3, faces], got pos {list(pos.shape)} and "
                f"{found}; RandomPoints samples clouds"
            )
        owner, order = sets.batch[face[0]].sort(stable=True)
        triangles = face.T[order]
        wide = pos.to(widest(pos))
        a, b, c = wide[triangles].unbind(1)
        normals = torch.linalg.cross(b - a, c - a)
        area = normals.norm(dim=1)
        total = area.new_zeros(sets.num_sets).index_add(0, owner, area)
        if pos.is_cpu and not (total > 0).all():
            raise ValueError(f"every mesh needs some area, got areas {(total / 2).tolist()}")

        # With each mesh's area scaled to 1, mesh i owns the stretch from i to i + 1.
        result = SetLayout.equal(sets.num_sets, self.num_points, pos.device)
        uniform = torch.rand(result.num_elements, 3, dtype=wide.dtype, device=pos.device)
        shares = (area / total[owner]).cumsum(0)
        chosen = torch.searchsorted(shares, result.batch + uniform[:, 0], right=True).clamp(
            torch.searchsorted(owner, result.batch),
            torch.searchsorted(owner, result.batch, right=True) - 1,
        )
        low, high = uniform[:, 1:].aminmax(dim=1)
        corners, weights = triangles[chosen], torch.stack([low, high - low, 1 - high], dim=1)
        points = {k: _blend(v, corners, weights) for k, v in per_element(data, sets).items()}
        if "normal" in points or self.normals:
            points["normal"] = normalize(points.get("normal", normals[chosen]), eps=1e-30).to(pos)
        return with_elements(data, result, points)

    def __repr__(self) -> str:
        return f"SampleMesh({self.num_points}, normals={self.normals})"


class RandomPoints(BaseTransform):
    """Keep ``num_points`` distinct elements of each set, or the whole of a smaller set.

    Every attribute with one row per element follows. Faces and edges are removed.

    >>> RandomPoints(2)(Data(x=torch.zeros(5, 4), y=torch.arange(5)))
    Data(x=[2, 4], y=[2])
    """

    def __init__(self, num_points: int) -> None:
        self.num_points = _count(num_points)

    def forward(self, data: Data) -> Data:
        rows = data.x if data.pos is None else data.pos
        if rows is None:
            raise ValueError(f"data needs pos or x, but has only {sorted(data.keys())}")
        sets, device = SetLayout.from_data(data, rows), rows.device
        if sets.max_size <= self.num_points:
            return data
        result = SetLayout.from_sizes(np.minimum(sets.host_sizes, self.num_points), device)
        if sets.equal_size and sets.order is None:
            draws = torch.rand(sets.num_sets, sets.max_size, device=device)
            slots = draws.topk(self.num_points, sorted=False).indices
            chosen = (slots + sets.ptr[:-1, None]).flatten()
        else:
            draws = torch.randint(2**31, (len(rows),), device=device)
            shuffled = (sets.batch * 2**31 + draws).argsort()
            skipped = (sets.ptr - result.ptr)[result.batch]
            chosen = shuffled[torch.arange(result.num_elements, device=device) + skipped]
        kept = {k: v.index_select(0, chosen) for k, v in per_element(data, sets).items()}
        return with_elements(data, result, kept)

    def __repr__(self) -> str:
        return f"RandomPoints({self.num_points})"


def _count(num_points: int) -> int:
    if num_points < 1:
        raise ValueError(f"num_points must be at least 1, got {num_points}")
    return num_points
