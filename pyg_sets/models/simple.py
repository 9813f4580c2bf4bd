"""The plainest set network."""

from collections.abc import Sequence

from torch import Tensor

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.models.base import Encoding, InputSite, SetModel
from pyg_sets.models.registry import register_model
from pyg_sets.nn import SharedMLP
from pyg_sets.ops.pooling import check_reduction


@register_model("simple")
class Simple(SetModel):
    """An MLP on each element, a pool, and an MLP."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        element_channels: Sequence[int] = (64, 128, 256),
        head_channels: Sequence[int] = (128,),
        reduce: str = "max",
        norm: str | None = None,
        act: str = "relu",
        dropout: float = 0.0,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels)
        check_reduction(reduce)
        self.reduce = reduce
        self.mlp = SharedMLP([in_channels, *element_channels], norm=norm, act=act)
        width = self.mlp.out_channels
        self.build_head(width, width, head_channels, norm=norm, act=act, dropout=dropout)

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        if self.level == "set":
            return Encoding(self.mlp.pool(x, sets, self.reduce))
        x = self.mlp(x)
        return Encoding(ops.pool(x, sets, self.reduce), x)

    def input_sites(self) -> list[InputSite]:
        return [InputSite(self.mlp[0].linear)]
