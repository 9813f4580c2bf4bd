"""PointNet++ (Qi et al., 2017), with single-scale and multi-scale grouping."""

from collections.abc import Sequence

from torch import nn

from pyg_sets.models.base import InputSite
from pyg_sets.models.hierarchy import HierarchicalModel
from pyg_sets.models.registry import register_model
from pyg_sets.nn import MultiScaleSetAbstraction, SharedMLP


@register_model(
    "pointnet2_msg",
    r=[[0.1, 0.2, 0.4], [0.2, 0.4, 0.8]],
    k=[[16, 32, 128], [32, 64, 128]],
    local_channels=[
        [[32, 32, 64], [64, 64, 128], [64, 96, 128]],
        [[64, 64, 128], [128, 128, 256], [128, 128, 256]],
    ],
)
@register_model("pointnet2_ssg")
class PointNet2(HierarchicalModel):
    """PointNet++. ``r``, ``k`` and ``local_channels`` have an entry per level and scale.

    Level ``i`` keeps ``ratio[i]`` of the points before it. The radii suit clouds in the unit ball.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        ratio: Sequence[float] = (0.5, 0.25),
        r: Sequence[Sequence[float | None]] = ((0.2,), (0.4,)),
        k: Sequence[Sequence[int]] = ((32,), (64,)),
        local_channels: Sequence[Sequence[Sequence[int]]] = (((64, 64, 128),), ((128, 128, 256),)),
        global_channels: Sequence[int] = (256, 512, 1024),
        decoder_channels: Sequence[Sequence[int]] = ((256, 256), (256, 128), (128, 128)),
        head_channels: Sequence[int] | None = None,
        dropout: float = 0.5,
        pos_channels: int = 3,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels, pos_channels)
        if not 0 < len(ratio) == len(r) == len(k) == len(local_channels):
            raise ValueError(
                "ratio, r, k and local_channels need an entry per level, got "
                f"{len(ratio)}, {len(r)}, {len(k)} and {len(local_channels)}"
            )
        self.levels = nn.ModuleList()
        widths = [in_channels - pos_channels]
        for share, radii, counts, scales in zip(ratio, r, k, local_channels, strict=True):
            mlps = [
                SharedMLP([widths[-1] + pos_channels, *scale], norm="batch") for scale in scales
            ]
            self.levels.append(MultiScaleSetAbstraction(mlps, ratio=share, r=radii, k=counts))
            widths.append(sum(mlp.out_channels for mlp in mlps))
        self.build_top(widths[1:], global_channels, decoder_channels, head_channels, dropout)

    def input_sites(self) -> list[InputSite]:
        mlps = [module for module in self.levels[0].modules() if isinstance(module, SharedMLP)]
        sites = [InputSite(mlp[0].linear, first=self.pos_channels) for mlp in mlps]
        return sites + super().input_sites()
