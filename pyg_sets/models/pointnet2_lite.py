"""A PointNet++ that spends its arithmetic on points, and little on edges."""

from collections.abc import Sequence

from torch import Tensor, nn

from pyg_sets.models.base import InputSite
from pyg_sets.models.hierarchy import HierarchicalModel
from pyg_sets.models.registry import register_model
from pyg_sets.nn import Points, SetAbstraction, SharedMLP
from pyg_sets.ops.norm import batch_norm


class _Stage(nn.Module):
    """Set abstraction, then a residual MLP on the centres."""

    def __init__(self, edge_channels: Sequence[int], centres: int, r: float, k: int) -> None:
        super().__init__()
        width, plain = edge_channels[-1], len(edge_channels) == 2
        # A bare linear map runs once per point, not per edge, so its norm comes after the max.
        mlp = SharedMLP(edge_channels, norm="batch", plain_last=plain)
        self.abstraction = SetAbstraction(mlp, num_samples=centres, r=r, k=k, scale_offsets=True)
        self.norm = nn.BatchNorm1d(width) if plain else None
        self.residual = SharedMLP([width, width, width], norm="batch")
        self.residual[-1].act = None  # It comes after the skip.

    def abstract(self, points: Points) -> Points:
        centres = self.abstraction.abstract(points)
        assert centres.x is not None
        x = centres.x if self.norm is None else batch_norm(centres.x, self.norm).relu_()
        return centres._replace(x=(x + self.residual(x)).relu_())


@register_model("pointnet2_lite")
class PointNet2Lite(HierarchicalModel):
    """Levels of balls, each followed by a residual MLP; then maxima of the last and the first.

    Level ``i`` has ``num_samples[i]`` centres whatever the size of the cloud, and the widths
    ``local_channels[i]`` on its edges. The radii suit clouds in the unit ball.
    ``detail_channels`` is the MLP under the first level's maximum: by default [256] for whole sets,
    and none for elements, whose decoder reads that level anyway.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        num_samples: Sequence[int] = (128, 64, 16),
        r: Sequence[float] = (0.2, 0.36, 0.7),
        k: int = 16,
        local_channels: Sequence[Sequence[int]] = ((32, 64), (96,), (192,)),
        global_channels: Sequence[int] = (512,),
        detail_channels: Sequence[int] | None = None,
        decoder_channels: Sequence[Sequence[int]] = ((256,), (128,), (128,), (64,)),
        head_channels: Sequence[int] | None = None,
        dropout: float = 0.3,
        pos_channels: int = 3,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels, pos_channels)
        if not (0 < len(num_samples) == len(r) == len(local_channels) and all(local_channels)):
            raise ValueError(
                "num_samples, r and local_channels need an entry per level, got "
                f"{list(num_samples)}, {list(r)} and {list(local_channels)}"
            )
        widths = [in_channels, *(channels[-1] for channels in local_channels)]
        self.levels = nn.ModuleList(
            _Stage([widths[i] + pos_channels, *local_channels[i]], num_samples[i], r[i], k)
            for i in range(len(num_samples))
        )
        if head_channels is None and level == "set":
            head_channels = (256,)
        if detail_channels is None:
            detail_channels = (256,) if level == "set" else ()
        self.build_top(
            widths[1:], global_channels, decoder_channels, head_channels, dropout, detail_channels
        )

    def stem(self, x: Tensor) -> Tensor:
        return x  # An edge reads where it is, as well as its offset.

    def input_sites(self) -> list[InputSite]:
        first = next(module for module in self.levels.modules() if isinstance(module, SharedMLP))
        return [InputSite(first[0].linear), *super().input_sites()]
