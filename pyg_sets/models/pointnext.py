"""PointNeXt-S (Qian et al., 2022)."""

from collections.abc import Sequence

from torch import Tensor, nn

from pyg_sets.models.base import InputSite
from pyg_sets.models.hierarchy import HierarchicalModel
from pyg_sets.models.registry import register_model
from pyg_sets.nn import Dense, Points, SetAbstraction, SharedMLP


class _Stage(nn.Module):
    """Set abstraction that doubles the width, with a linear skip from each centre."""

    def __init__(self, channels: int, pos_channels: int, ratio: float, r: float, k: int) -> None:
        super().__init__()
        mlp = SharedMLP([channels + pos_channels, channels, 2 * channels], norm="batch")
        mlp[-1].act = None  # It comes after the skip.
        self.abstraction = SetAbstraction(mlp, ratio=ratio, r=r, k=k, scale_offsets=True)
        self.skip = Dense(channels, 2 * channels, act=None)

    def abstract(self, points: Points) -> Points:
        centres = self.abstraction.abstract(points)
        assert points.x is not None
        skip = self.skip(points.x.index_select(0, centres.rows))
        return centres._replace(x=(centres.x + skip).relu())


@register_model("pointnext_s")
class PointNeXt(HierarchicalModel):
    """A linear stem of ``width`` channels, then residual stages that each double the width.

    Stage ``i`` keeps ``ratio`` of the points and groups within ``r * r_growth**i``.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        width: int = 32,
        stages: int = 4,
        ratio: float = 0.5,
        r: float = 0.15,
        r_growth: float = 1.5,
        k: int = 32,
        head_channels: Sequence[int] | None = None,
        dropout: float = 0.5,
        pos_channels: int = 3,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels, pos_channels)
        if stages < 1:
            raise ValueError(f"stages must be at least 1, got {stages}")
        self.embedding = Dense(in_channels, width, act=None)
        self.levels = nn.ModuleList(
            _Stage(width << i, pos_channels, ratio, r * r_growth**i, k) for i in range(stages)
        )
        widths = [width << i for i in range(1, stages + 1)]
        decoder = [[channels, channels] for channels in (*reversed(widths), widths[0])]
        self.build_top(widths, [widths[-1], widths[-1]], decoder, head_channels, dropout)

    def stem(self, x: Tensor) -> Tensor:
        return self.embedding(x)

    def input_sites(self) -> list[InputSite]:
        return [InputSite(self.embedding.linear), *super().input_sites()]
