"""What hierarchical models share: the way down through the levels, and the way back up."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_sets.data import SetLayout
from pyg_sets.models.base import Encoding, InputSite, SetModel
from pyg_sets.nn import FeaturePropagation, Points, SetAbstraction, SharedMLP
from pyg_sets.nn.abstraction import order_points
from pyg_sets.nn.dense import join
from pyg_sets.nn.propagation import restore_order
from pyg_sets.ops import Lookup, grouping


class Partition(NamedTuple):
    """The neighbourhoods of one scale of one level, in rows of the model's input.

    Attributes:
        level: From 0, the finest.
        r: The radius, or ``None`` for nearest neighbours.
        centres: The row of each centre.
        neighbours: ``[centres, k]`` rows, of which each centre uses the first ``counts``.
        counts: The number of neighbours of each centre.
    """

    level: int
    r: float | None
    centres: Tensor
    neighbours: Tensor
    counts: Tensor


class HierarchicalModel(SetModel):
    """Levels of set abstraction, then an MLP and a max over the last level's points.

    With ``level="element"``, feature propagation decodes back to every point. A subclass fills
    ``levels`` with modules that have :meth:`SetAbstraction.abstract`, and calls :meth:`build_top`.
    """

    geometric = True
    levels: nn.ModuleList

    def build_top(
        self,
        level_channels: Sequence[int],
        global_channels: Sequence[int],
        decoder_channels: Sequence[Sequence[int]],
        head_channels: Sequence[int] | None,
        dropout: float,
        detail_channels: Sequence[int] = (),
    ) -> None:
        """Make all that follows levels of the given widths.

        ``decoder_channels`` has the widths of an MLP for each level, coarsest first, and of one
        for the input points. ``detail_channels`` are those of an MLP on the finest level, whose
        maximum joins that of the last.
        """
        top = [level_channels[-1] + self.pos_channels, *global_channels]
        self.global_mlp = SharedMLP(top, norm="batch")
        pooled = global_channels[-1]
        self.detail_mlp = None
        if detail_channels:
            fine = [level_channels[0] + self.pos_channels, *detail_channels]
            self.detail_mlp = SharedMLP(fine, norm="batch")
            pooled += detail_channels[-1]
        width = pooled
        if self.level == "element":
            skips = [*reversed(level_channels), self.in_channels]
            if len(decoder_channels) != len(skips):
                raise ValueError(
                    f"decoder_channels needs {len(skips)} lists of widths for "
                    f"{len(level_channels)} levels, got {len(decoder_channels)}"
                )
            mlps = []
            for skip, widths in zip(skips, decoder_channels, strict=True):
                mlps.append(SharedMLP([width + skip, *widths], norm="batch"))
                width = widths[-1]
            self.top_decoder = mlps[0]
            self.decoder = nn.ModuleList(FeaturePropagation(mlp) for mlp in mlps[1:])
        if head_channels is None:
            head_channels = (512, 256) if self.level == "set" else (128,)
        self.build_head(pooled, width, head_channels, norm="batch", dropout=dropout)

    def stem(self, x: Tensor) -> Tensor | None:
        """The features that the first level reads, from the whole input."""
        return self.split(x)[1]

    def descend(self, x: Tensor, sets: SetLayout) -> list[Points]:
        """The input in canonical order, and then every level."""
        points = order_points(x, self.split(x)[0], sets)
        assert points.x is not None
        found, points = [points], points._replace(x=self.stem(points.x))
        for level in self.levels:
            points = level.abstract(points)  # type: ignore[operator]
            found.append(points)
        return found

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        *finer, top = levels = self.descend(x, sets)
        assert top.x is not None
        pooled = self.fused("global_mlp").pool(join(top.x, top.pos), top.batch)
        if self.detail_mlp is not None:
            fine = levels[1]
            pooled = join(pooled, self.fused("detail_mlp").pool(join(fine.x, fine.pos), fine.batch))
        pooled = pooled + grouping.taint(x, sets).to(pooled.dtype)
        if self.level == "set":
            return Encoding(pooled)
        table = self.top_decoder[0].project(pooled, top.x.size(1))
        x = self.top_decoder(top.x, lookup=Lookup(table, top.batch.batch))
        for layer, fine in zip(self.decoder, reversed(finer), strict=True):
            x, top = layer.spread(top._replace(x=x), fine), fine  # type: ignore[operator]
        return Encoding(pooled, restore_order(x, top))

    def input_sites(self) -> list[InputSite]:
        if self.level == "set":
            return []
        linear = self.decoder[-1].local_nn[0].linear  # type: ignore[index, union-attr]
        return [InputSite(linear, linear.in_features - self.in_channels)]

    def partitions(self, data: Data) -> list[Partition]:
        """The centres and neighbourhoods of every level and scale. Call it in eval mode."""
        x, sets, _ = self.read(data)
        found, points = [], order_points(x, self.split(x)[0], sets)
        rows = points.rows
        for depth, level in enumerate(self.levels):
            scales = [module for module in level.modules() if isinstance(module, SetAbstraction)]
            centres = scales[0].sample(points)
            for scale in scales:
                index, counts = scale.neighbours(points, centres)
                found.append(Partition(depth, scale.r, rows[centres.rows], rows[index], counts))
            points, rows = centres, rows[centres.rows]
        return found
