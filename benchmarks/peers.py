"""Our architectures as a skilled user would write them without this library.

Each peer is built from one of our models and takes its weights. Dense peers take
``[clouds, points, 3]``.
"""

import copy

import torch
from torch import Tensor, nn
from torch_geometric.nn import PointNetConv

from benchmarks.harness import installed
from pyg_sets import models
from pyg_sets.data import SetLayout
from pyg_sets.nn import SetAbstraction, SharedMLP, TNet
from pyg_sets.ops import geometry


def plain(mlp: SharedMLP) -> nn.Sequential:
    """The same layers as stock modules on ``[rows, channels]``."""
    modules = []
    for layer in copy.deepcopy(mlp).layers:
        act = nn.ReLU(inplace=True) if isinstance(layer.act, nn.ReLU) else layer.act
        drop = nn.Dropout(layer.dropout) if layer.dropout else None
        modules += [part for part in (layer.linear, layer.norm, act, drop) if part is not None]
    return nn.Sequential(*modules)


class Pointwise(nn.Module):
    """An MLP on the last axis, or as one-wide convolutions on the middle one of three."""

    def __init__(self, mlp: SharedMLP, conv: bool = False) -> None:
        super().__init__()
        self.layers, self.conv = plain(mlp), conv
        for position, layer in enumerate(self.layers):
            if conv and isinstance(layer, nn.Linear):
                twin = nn.Conv1d(layer.in_features, layer.out_features, 1)
                twin.weight, twin.bias = nn.Parameter(layer.weight.data[:, :, None]), layer.bias
                self.layers[position] = twin

    def forward(self, x: Tensor) -> Tensor:
        if self.conv:
            return self.layers(x)
        return self.layers(x.flatten(0, -2)).unflatten(0, x.shape[:-1])

    def max(self, x: Tensor) -> Tensor:
        return largest(self(x), -1 if self.conv else -2)


def largest(x: Tensor, dim: int) -> Tensor:
    """``amax`` is the quicker forward; ``max`` has the quicker backward."""
    return x.max(dim).values if x.requires_grad else x.amax(dim)


class DenseSimple(nn.Module):
    def __init__(self, model: models.Simple) -> None:
        super().__init__()
        self.mlp, self.head = Pointwise(model.mlp), plain(model.head)

    def forward(self, pos: Tensor) -> Tensor:
        return self.head(self.mlp.max(pos))


class DenseDeepSets(nn.Module):
    def __init__(self, model: models.DeepSets) -> None:
        super().__init__()
        self.linears = nn.ModuleList(copy.deepcopy(layer.linear) for layer in model.layers)
        self.head = nn.Sequential(model.dropout, *plain(model.head))

    def forward(self, x: Tensor) -> Tensor:
        for linear in self.linears:
            x = linear(x - largest(x, 1).unsqueeze(1)).tanh()
        return self.head(largest(x, 1))


class DenseTNet(nn.Module):
    def __init__(self, tnet: TNet, conv: bool) -> None:
        super().__init__()
        self.mlp, self.head = Pointwise(tnet.mlp, conv), plain(tnet.head)
        self.register_buffer("identity", torch.eye(tnet.channels))

    def forward(self, x: Tensor) -> Tensor:
        matrices = self.head(self.mlp.max(x)).unflatten(1, self.identity.shape) + self.identity
        return matrices.mT @ x if self.mlp.conv else x @ matrices


class DensePointNet(nn.Module):
    def __init__(self, model: models.PointNet | models.PointNetVanilla, conv: bool = False) -> None:
        super().__init__()
        self.local = nn.Sequential(Pointwise(model.local_mlp, conv))
        if isinstance(model, models.PointNet):
            self.local.insert(0, DenseTNet(model.input_tnet, conv))
            self.local.append(DenseTNet(model.feature_tnet, conv))
        self.wide, self.head = Pointwise(model.global_mlp, conv), plain(model.head)

    def forward(self, pos: Tensor) -> Tensor:
        return self.head(self.wide.max(self.local(pos.mT if self.wide.conv else pos)))


@torch.library.custom_op("benchmarks::sample", mutates_args=())
def _sample(pos: Tensor, count: int) -> Tensor:
    """``[clouds, count]`` places in each cloud. As an operator, it leaves a peer one graph."""
    if pos.is_cuda and (library := installed("torch_fps")):
        valid = pos.new_ones(pos.shape[:2], dtype=torch.bool)
        quick = {"random_start": False, "validate": False, "assume_finite": True}
        return library.farthest_point_sampling(pos, valid, count, **quick)
    if pos.is_cpu and (library := installed("torch_quickfps")):
        return library.sample_idx(pos, count, start_idx=0)
    return OurSearches.sample(pos, count)


_sample.register_fake(lambda pos, count: pos.new_empty(pos.size(0), count, dtype=torch.long))


class Searches:
    """The peers' own searches: the fastest sampler on PyPI, and a ball query by distance matrix.

    Where a peer's search is not installed, it gets ours.
    """

    sample = staticmethod(_sample)

    @staticmethod
    def balls(pos: Tensor, centres: Tensor, r: float, k: int) -> Tensor:
        """``[clouds, centres, k]`` places: each ball's first points, padded with its first."""
        seen = (torch.cdist(centres, pos) < r).cumsum(2, dtype=torch.int16)
        rank = torch.arange(1, k + 1, dtype=torch.int16, device=pos.device)
        places = torch.searchsorted(seen, rank.expand(*seen.shape[:2], k).contiguous())
        return torch.where(places < pos.size(1), places, places[:, :, :1])

    @staticmethod
    def edges(pos: Tensor, centres: Tensor, r: float, k: int) -> Tensor:
        radius = (installed("torch_cluster") or geometry).radius
        batches = (SetLayout.equal(*p.shape[:2], p.device).batch for p in (pos, centres))
        return radius(pos.flatten(0, 1), centres.flatten(0, 1), r, *batches, k).flip(0)


class OurSearches:
    """For checking a peer's output: which points fill a ball differs between searches."""

    @staticmethod
    def sample(pos: Tensor, count: int) -> Tensor:
        sets, samples = (SetLayout.equal(len(pos), n, pos.device) for n in (pos.size(1), count))
        rows = geometry.farthest_points(pos.flatten(0, 1), sets, samples)
        return rows.view(len(pos), count) % pos.size(1)

    @staticmethod
    def _table(pos: Tensor, centres: Tensor, r: float, k: int) -> geometry.Neighbours:
        sets = (SetLayout.equal(*p.shape[:2], p.device) for p in (pos, centres))
        return geometry.ball_neighbours(pos.flatten(0, 1), centres.flatten(0, 1), *sets, r, k)

    @classmethod
    def balls(cls, pos: Tensor, centres: Tensor, r: float, k: int) -> Tensor:
        return cls._table(pos, centres, r, k).index.view(len(pos), -1, k) % pos.size(1)

    @classmethod
    def edges(cls, pos: Tensor, centres: Tensor, r: float, k: int) -> Tensor:
        return cls._table(pos, centres, r, k).edge_index()


def take(x: Tensor, places: Tensor) -> Tensor:
    first = torch.arange(len(x), device=x.device) * x.size(1)
    rows = (places.flatten(1) + first.unsqueeze(1)).flatten()
    return x.flatten(0, 1).index_select(0, rows).unflatten(0, places.shape)


class DenseScale(nn.Module):
    def __init__(self, scale: SetAbstraction) -> None:
        super().__init__()
        self.mlp, self.r, self.k = Pointwise(scale.local_nn), scale.r, scale.k
        self.unit = scale.offset_unit

    def forward(self, x: Tensor | None, pos: Tensor, centres: Tensor, searches: type) -> Tensor:
        places = searches.balls(pos, centres, self.r, self.k)
        offsets = (take(pos, places) - centres.unsqueeze(2)) / self.unit
        return self.mlp.max(offsets if x is None else torch.cat([take(x, places), offsets], 3))


class PyGScale(nn.Module):
    def __init__(self, scale: SetAbstraction) -> None:
        super().__init__()
        self.conv, self.r, self.k = PointNetConv(add_self_loops=False), scale.r, scale.k
        self.conv.local_nn = plain(scale.local_nn)  # Its constructor would reset the weights.
        self.unit = scale.offset_unit

    def forward(self, x: Tensor | None, pos: Tensor, centres: Tensor, searches: type) -> Tensor:
        edge_index = searches.edges(pos, centres, self.r, self.k)
        pair = pos.flatten(0, 1) / self.unit, centres.flatten(0, 1) / self.unit
        out = self.conv((None if x is None else x.flatten(0, 1), None), pair, edge_index)
        return out.unflatten(0, centres.shape[:2])


class DenseLiteStage(nn.Module):
    """It too applies a bare linear map per point, before the gather."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.scale, self.count = DenseScale(stage.abstraction), stage.abstraction.num_samples
        self.norm, self.residual = copy.deepcopy(stage.norm), Pointwise(stage.residual)

    def forward(self, x: Tensor, pos: Tensor, searches: type) -> tuple[Tensor, Tensor]:
        centres, scale = take(pos, searches.sample(pos, self.count)), self.scale
        if self.norm is None:
            x = scale(x, pos, centres, searches)
        else:
            rows = scale.mlp(torch.cat([x, pos / scale.r], 2))
            x = largest(take(rows, searches.balls(pos, centres, scale.r, scale.k)), 2)
            x = x - centres / scale.r @ scale.mlp.layers[0].weight[:, -3:].T
            x = self.norm(x.flatten(0, 1)).relu_().view(x.shape)
        return (x + self.residual(x)).relu_(), centres


class DenseLite(nn.Module):
    def __init__(self, model: models.PointNet2Lite) -> None:
        super().__init__()
        self.levels = nn.ModuleList(map(DenseLiteStage, model.levels))
        self.top, self.head = Pointwise(model.global_mlp), plain(model.head)
        self.detail = Pointwise(model.detail_mlp)
        self.searches: type = Searches

    def forward(self, pos: Tensor) -> Tensor:
        levels = [(pos, pos)]
        for level in self.levels:
            levels.append(level(*levels[-1], self.searches))
        maxima = self.top.max(torch.cat(levels[-1], 2)), self.detail.max(torch.cat(levels[1], 2))
        return self.head(torch.cat(maxima, 1))


class Hierarchy(nn.Module):
    """PointNet++ or PointNeXt, from dense tensors or from PyG's ``PointNetConv``."""

    def __init__(self, model: models.HierarchicalModel, scale: type = DenseScale) -> None:
        super().__init__()
        found = [
            [m for m in level.modules() if isinstance(m, SetAbstraction)] for level in model.levels
        ]
        self.levels = nn.ModuleList(nn.ModuleList(map(scale, scales)) for scales in found)
        self.ratios = [scales[0].ratio for scales in found]
        self.stem = self.skips = None
        if isinstance(model, models.PointNeXt):
            self.stem = copy.deepcopy(model.embedding.linear)
            self.skips = nn.ModuleList(copy.deepcopy(level.skip.linear) for level in model.levels)
        self.top, self.head = Pointwise(model.global_mlp), plain(model.head)
        self.searches: type = Searches

    def forward(self, pos: Tensor) -> Tensor:
        x = None if self.stem is None else self.stem(pos)
        for depth, scales in enumerate(self.levels):
            places = self.searches.sample(pos, int(pos.size(1) * self.ratios[depth]))
            centres = take(pos, places)
            out = torch.cat([scale(x, pos, centres, self.searches) for scale in scales], 2)
            x = out if self.skips is None else (out + self.skips[depth](take(x, places))).relu()
            pos = centres
        return self.head(self.top.max(torch.cat([x, pos], 2)))
