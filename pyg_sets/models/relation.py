"""The relation network (Santoro et al., 2017)."""

from collections.abc import Sequence

from torch import Tensor

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.models.base import Encoding, InputSite, SetModel
from pyg_sets.models.registry import register_model
from pyg_sets.nn.dense import SharedMLP
from pyg_sets.nn.relation import Relation


@register_model("relation")
class RelationNetwork(SetModel):
    """An MLP on every ordered pair and the condition, a pool, and an MLP.

    ``element_channels`` adds an MLP on each element before the pairs. An element's own features,
    which the head reads with ``level="element"``, are pooled over its partners.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        element_channels: Sequence[int] = (),
        pair_channels: Sequence[int] = (128, 128),
        head_channels: Sequence[int] = (128,),
        reduce: str = "mean",
        self_pairs: bool = True,
        norm: str | None = None,
        act: str = "relu",
        dropout: float = 0.0,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels)
        if not pair_channels:
            raise ValueError("pair_channels needs at least one width")
        widths = [in_channels, *element_channels]
        self.mlp = SharedMLP(widths, norm=norm, act=act) if element_channels else None
        pair_nn = SharedMLP(
            [2 * widths[-1] + condition_channels, *pair_channels], norm=norm, act=act
        )
        self.relation = Relation(pair_nn, reduce=reduce, self_pairs=self_pairs)
        width = pair_channels[-1]
        self.build_head(width, width, head_channels, norm=norm, act=act, dropout=dropout)

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        x = self.relation(x if self.mlp is None else self.mlp(x), sets, condition=condition)
        return Encoding(ops.pool(x, sets, self.relation.reduce), x)

    def input_sites(self) -> list[InputSite]:
        if self.mlp is not None:
            return [InputSite(self.mlp[0].linear)]
        linear = self.relation.pair_nn[0].linear  # type: ignore[index]
        return [InputSite(linear), InputSite(linear, self.in_channels)]
