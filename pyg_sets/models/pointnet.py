"""PointNet (Qi et al., 2017), without and with its alignment networks."""

from collections.abc import Sequence

from torch import Tensor

from pyg_sets.data import SetLayout
from pyg_sets.models.base import Encoding, InputSite, SetModel
from pyg_sets.models.registry import register_model
from pyg_sets.nn import SharedMLP, TNet, orthogonality_penalty
from pyg_sets.nn.dense import join


class _PointNet(SetModel):
    """Local features, then wide ones under a max. Elements are labelled from the local ones."""

    def build(
        self,
        local_channels: Sequence[int],
        global_channels: Sequence[int],
        head_channels: Sequence[int],
        dropout: float,
    ) -> None:
        self.local_mlp = SharedMLP([self.in_channels, *local_channels], norm="batch")
        self.global_mlp = SharedMLP([local_channels[-1], *global_channels], norm="batch")
        widths = global_channels[-1], local_channels[-1]
        self.build_head(*widths, head_channels, norm="batch", dropout=dropout)

    def input_sites(self) -> list[InputSite]:
        return [InputSite(self.local_mlp[0].linear)]


@register_model("pointnet_vanilla")
class PointNetVanilla(_PointNet):
    """PointNet without T-Nets: an MLP with batch norm on each element, a max, and an MLP."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        local_channels: Sequence[int] = (64, 64),
        global_channels: Sequence[int] = (64, 128, 1024),
        head_channels: Sequence[int] = (512, 256),
        dropout: float = 0.3,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels)
        self.build(local_channels, global_channels, head_channels, dropout)

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        x = self.local_mlp(x)
        return Encoding(self.global_mlp.pool(x, sets), x)


@register_model("pointnet")
class PointNet(_PointNet):
    """PointNet with T-Nets on the positions and on the local features.

    The penalty is ``orthogonality`` times that of the second T-Net's matrices.
    """

    geometric = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        local_channels: Sequence[int] = (64, 64),
        global_channels: Sequence[int] = (64, 128, 1024),
        head_channels: Sequence[int] = (512, 256),
        dropout: float = 0.3,
        orthogonality: float = 0.001,
        pos_channels: int = 3,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels, pos_channels)
        self.build(local_channels, global_channels, head_channels, dropout)
        self.orthogonality = orthogonality
        self.input_tnet, self.feature_tnet = (
            TNet(width, element_channels=global_channels, head_channels=head_channels)
            for width in (pos_channels, local_channels[-1])
        )

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        pos, rest = self.split(x)
        x = self.local_mlp(join(self.input_tnet(pos, sets), rest))
        x, matrices = self.feature_tnet(x, sets, return_matrices=True)
        penalty = self.orthogonality * orthogonality_penalty(matrices)
        return Encoding(self.global_mlp.pool(x, sets), x, penalty)
