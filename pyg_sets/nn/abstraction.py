"""PointNet++'s set abstraction (Qi et al., 2017): sample centres, group, and pool each group."""

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.inits import reset
from torch_geometric.typing import OptTensor

from pyg_sets import ops
from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.dense import Dense, SharedMLP, check_channels, join
from pyg_sets.ops import geometry, grouping
from pyg_sets.ops.backend import use_kernels, without_autocast
from pyg_sets.ops.geometry import Neighbours
from pyg_sets.ops.library import at_least_float32
from pyg_sets.ops.pooling import take

# Wider features go through the first linear map per point, and are gathered after it.
_WIDEST_GATHER = 8


class Points(NamedTuple):
    """One level of a hierarchy. ``rows`` locates its points in the level that it came from."""

    x: Tensor | None
    pos: Tensor
    batch: SetLayout
    rows: Tensor


def order_points(x: Tensor | None, pos: Tensor, sets: SetLayout) -> Points:
    """The points in canonical order, so that nothing after depends on how they came."""
    if pos.dim() != 2 or not pos.is_floating_point():
        raise ValueError(
            f"pos must be floating-point [elements, dimensions], got {pos.dtype} {list(pos.shape)}"
        )
    if x is not None and (x.dim() != 2 or x.size(0) != pos.size(0)):
        raise ValueError(f"x must be [{len(pos)}, channels] to match pos, got {list(x.shape)}")
    rows = geometry.canonical_order(pos, sets, x)
    x = None if x is None else take(x, rows)
    return Points(x, take(pos, rows), sets.grouped(), rows)


class SetAbstraction(MessagePassing):
    r"""Summarises the neighbourhood of each of a set's farthest-point samples.

    .. math:: y_i = \max_{j \in \mathcal{N}(i)} h([x_j, p_j - p_i])

    Args:
        local_nn: :math:`h`. A :class:`SharedMLP` runs fused, and no edge list is built; any other
            module runs as given on the edges.
        ratio: The share of each set that become centres. With neither this nor ``num_samples``,
            every point does.
        num_samples: The number of centres per set, or the whole of a smaller set.
        r: The radius of a neighbourhood. Without it, the ``k`` nearest points.
        k: The most neighbours. A fuller ball gives a fair sample.
        scale_offsets: Divide the offsets by ``r``.

    Sampling starts at random only in training mode. The result is :class:`Points`, whose first
    three fields are the next layer's arguments.

    >>> layer = SetAbstraction(SharedMLP([3, 16, 32]), ratio=0.25, r=0.5)
    >>> x, pos, batch, rows = layer(None, torch.rand(40, 3), torch.arange(40) // 20)
    >>> x.shape, batch.sizes
    (torch.Size([10, 32]), tensor([5, 5]))
    """

    def __init__(
        self,
        local_nn: nn.Module,
        *,
        ratio: float | None = None,
        num_samples: int | None = None,
        r: float | None = None,
        k: int = 32,
        scale_offsets: bool = False,
    ) -> None:
        super().__init__(aggr="max")
        check_channels(k=k, num_samples=1 if num_samples is None else num_samples)
        if ratio is not None and (num_samples is not None or not 0 < ratio <= 1):
            raise ValueError(f"give a ratio in (0, 1] or num_samples, got {ratio}, {num_samples}")
        if (r is None and scale_offsets) or (r is not None and not r > 0):
            raise ValueError(f"r must be a positive radius, got {r}")
        self.local_nn = local_nn
        self.ratio = 1.0 if ratio is None and num_samples is None else ratio
        self.num_samples = num_samples
        self.r = r
        self.k = k
        self.offset_unit = r if r is not None and scale_offsets else 1.0
        self.radius_checked = r is None

    def reset_parameters(self) -> None:
        reset(self.local_nn)

    def forward(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Sets = None,
        *,
        ptr: Tensor | None = None,
        size: int | None = None,
    ) -> Points:
        return _abstract_unordered(self, x, pos, SetLayout.of(pos, batch, ptr, size))

    def abstract(self, points: Points) -> Points:
        """:meth:`forward` for points that :func:`order_points` or an earlier layer put in order."""
        centres = self.sample(points)
        return centres._replace(x=self.summarise(points, centres))

    def sample(self, points: Points) -> Points:
        """The centres, without features."""
        sets = geometry.sample_sizes(points.batch, self.ratio, self.num_samples)
        rows = geometry.farthest_points(points.pos, points.batch, sets, self.training)
        return Points(None, points.pos.index_select(0, rows), sets, rows)

    def neighbours(self, points: Points, centres: Points) -> Neighbours:
        """The neighbourhood of each centre."""
        where = points.pos, centres.pos, points.batch, centres.batch
        k = max(min(self.k, points.batch.max_size), 1)
        if self.r is None:
            return geometry.nearest_neighbours(*where, k)
        return geometry.ball_neighbours(*where, self.r, k)

    def summarise(self, points: Points, centres: Points) -> Tensor:
        """One row per centre."""
        neighbours = self.neighbours(points, centres)
        if not self.radius_checked and not torch.compiler.is_compiling():
            self._check_radius(points, neighbours)
        if not self._fuses(points.pos):
            return self.convolve(points.x, (points.pos, centres.pos), neighbours.edge_index())
        mlp: SharedMLP = self.local_nn  # type: ignore[assignment]
        if len(mlp) == 1 and mlp[0].is_linear:
            return self._pool_points(mlp[0], points, centres, neighbours)
        return self._pool_edges(mlp, points, centres.pos, neighbours)

    def convolve(
        self, x: Tensor | None, pos: Tensor | tuple[Tensor, Tensor], edge_index: Tensor
    ) -> Tensor:
        """The same formula on a given graph, as PyG's ``PointNetConv`` without self-loops.

        ``pos`` is one tensor, or the sources' and the centres'.
        """
        pos = (pos, pos) if isinstance(pos, Tensor) else pos
        return self.propagate(edge_index, x=(x, None), pos=pos, size=(len(pos[0]), len(pos[1])))

    def message(self, x_j: OptTensor, pos_i: Tensor, pos_j: Tensor) -> Tensor:
        return self.local_nn(join(x_j, (pos_j - pos_i) / self.offset_unit))

    def aggregate(self, inputs: Tensor, index: Tensor, dim_size: int) -> Tensor:
        return ops.pool(inputs, index, "max", size=dim_size)

    def _fuses(self, pos: Tensor) -> bool:
        mlp = self.local_nn
        # Off the CPU, unused slots repeat a neighbour. Dropout would tell the copies apart, and a
        # norm that is not ours would count them.
        return type(mlp) is SharedMLP and (
            use_kernels(pos)
            or all(
                layer.dropout == 0
                and type(layer.norm) in (type(None), nn.BatchNorm1d, nn.LayerNorm)
                for layer in mlp.layers
            )
        )

    def _pool_points(
        self, layer: Dense, points: Points, centres: Points, neighbours: Neighbours
    ) -> Tensor:
        """For a linear :math:`h`, the centre's term comes out of the maximum: no edge is left."""
        sets, pos = points.batch, at_least_float32(points.pos)
        # From the set's middle, so that its distance from the origin costs no digits.
        pos = (pos - ops.broadcast(ops.pool(pos.detach(), sets, "mean"), sets)) / self.offset_unit
        weight, bias = layer.linear.weight, layer.linear.bias
        with without_autocast(pos):
            weight = weight.to(pos.dtype)
            rows = ops.linear(join(points.x, pos).to(pos.dtype), weight)
            peaks = grouping.neighbour_max(rows, neighbours)
            own = pos.index_select(0, centres.rows)
            out = peaks.addmm(own, weight[:, -pos.size(1) :].T, alpha=-1)
        return (out if bias is None else out + bias).to(layer.linear.weight.dtype)

    def _pool_edges(
        self, mlp: SharedMLP, points: Points, centres: Tensor, neighbours: Neighbours
    ) -> Tensor:
        tiles: Iterable[tuple[Tensor, ...]] = [(centres, *neighbours)]
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling() or _training(mlp)):
            entries = neighbours.index.size(1) * mlp[0].linear.out_features
            step = grouping.centres_per_tile(centres, entries)
            if step < len(centres):
                tiles = zip(*(rows.split(step) for rows in (centres, *neighbours)), strict=True)
                mlp = mlp.folded() if use_kernels(centres) else mlp
        x, table = points.x, None
        if x is not None and x.size(1) > _WIDEST_GATHER:
            table, x = mlp[0].project(x, centres.size(1)), None
        outs = []
        for pos, index, count in tiles:
            source, offset, sets, mask = grouping.edges(points.pos, pos, Neighbours(index, count))
            offset = offset if self.offset_unit == 1 else offset / self.offset_unit
            lookup = None if table is None else ops.Lookup(table, source)
            rows = offset if x is None else join(take(x, source), offset)
            outs.append(mlp.pool(rows, sets, lookup=lookup, mask=mask))
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    def _check_radius(self, points: Points, neighbours: Neighbours) -> None:
        """Warn once. It waits for the device, so it runs on the first sizeable batch alone."""
        real = type(neighbours.count) is Tensor and not neighbours.count.is_meta
        if real and self.k > 1 and points.batch.num_elements >= 256 * points.batch.num_sets > 0:
            self.radius_checked = True
            alone = float((neighbours.count == 1).float().mean())
            if alone > 0.5:
                warnings.warn(
                    f"{alone:.0%} of the balls of radius {self.r} hold only their centre: scale "
                    "the clouds into the unit ball, or use a larger radius",
                    stacklevel=2,
                )


class MultiScaleSetAbstraction(nn.Module):
    """Several :class:`SetAbstraction` scales around the same centres, side by side.

    Scale ``i`` has ``local_nns[i]``, the radius ``r[i]`` (or ``None``) and ``k[i]`` neighbours.

    >>> nns = [SharedMLP([3, 8]), SharedMLP([3, 16])]
    >>> layer = MultiScaleSetAbstraction(nns, ratio=0.5, r=[0.3, 0.6], k=[8, 16])
    >>> layer(None, torch.rand(20, 3)).x.shape
    torch.Size([10, 24])
    """

    def __init__(
        self,
        local_nns: Sequence[nn.Module],
        *,
        ratio: float | None = None,
        num_samples: int | None = None,
        r: Sequence[float | None],
        k: Sequence[int],
        scale_offsets: bool = False,
    ) -> None:
        super().__init__()
        if not 0 < len(local_nns) == len(r) == len(k):
            raise ValueError(
                f"expected a network, r and k per scale, got {len(local_nns)}, {len(r)}, {len(k)}"
            )
        self.scales = nn.ModuleList(
            SetAbstraction(
                local_nn,
                ratio=ratio,
                num_samples=num_samples,
                r=radius,
                k=count,
                scale_offsets=scale_offsets,
            )
            for local_nn, radius, count in zip(local_nns, r, k, strict=True)
        )

    def reset_parameters(self) -> None:
        reset(self.scales)

    def forward(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Sets = None,
        *,
        ptr: Tensor | None = None,
        size: int | None = None,
    ) -> Points:
        return _abstract_unordered(self, x, pos, SetLayout.of(pos, batch, ptr, size))

    def abstract(self, points: Points) -> Points:
        """As :meth:`SetAbstraction.abstract`."""
        scales: list[SetAbstraction] = list(self.scales)  # type: ignore[arg-type]
        centres, parts = scales[0].sample(points), []
        for scale in scales:  # Torch 2.11 cannot compile a comprehension over these tuples.
            parts.append(scale.summarise(points, centres))
        return centres._replace(x=join(*parts))


def _training(module: nn.Module) -> bool:
    return any(part.training for part in module.modules())


def _abstract_unordered(
    layer: SetAbstraction | MultiScaleSetAbstraction, x: Tensor | None, pos: Tensor, sets: SetLayout
) -> Points:
    points = order_points(x, pos, sets)
    centres = layer.abstract(points)
    assert centres.x is not None
    taint = ops.broadcast(grouping.taint(join(x, pos), sets), centres.batch)
    return centres._replace(x=centres.x + taint.to(centres.x.dtype), rows=points.rows[centres.rows])
