"""The point-cloud network of Deep Sets (Zaheer et al., 2017)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from torch import Tensor, nn

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.models.base import Encoding, InputSite, SetModel
from pyg_sets.models.registry import register_model
from pyg_sets.nn import SubtractContext


@register_model("deep_sets")
class DeepSets(SetModel):
    """Layers on each element's offset from its set's pooled value, a pool, and an MLP."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        element_channels: Sequence[int] = (256, 256, 256),
        head_channels: Sequence[int] = (256,),
        reduce: str = "max",
        act: str = "tanh",
        dropout: float = 0.5,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels)
        if not element_channels:
            raise ValueError("element_channels needs at least one width")
        self.reduce = reduce
        self.layers = nn.ModuleList(
            SubtractContext(*shape, reduce=reduce, act=act)
            for shape in pairwise([in_channels, *element_channels])
        )
        self.dropout = nn.Dropout(dropout)
        width = element_channels[-1]
        self.build_head(width, width, head_channels, act=act, dropout=dropout)

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        *hidden, last = cast(list[SubtractContext], list(self.layers))
        for layer in hidden:
            x = layer(x, sets)
        if self.level == "set":
            return Encoding(self.dropout(last.pool(x, sets, self.reduce)))
        x = last(x, sets)
        return Encoding(self.dropout(ops.pool(x, sets, self.reduce)), x)

    def input_sites(self) -> list[InputSite]:
        return [InputSite(cast(SubtractContext, self.layers[0]).linear)]
