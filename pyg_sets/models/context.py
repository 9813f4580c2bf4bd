"""Stages, each conditioned on a context pooled from the stage before."""

from collections.abc import Sequence

from torch import Tensor

from pyg_sets.data import SetLayout
from pyg_sets.models.base import Encoding, InputSite, SetModel
from pyg_sets.models.registry import register_model
from pyg_sets.nn.dense import check_channels
from pyg_sets.nn.stages import StageNetwork


@register_model("context")
class ContextNetwork(SetModel):
    """A :class:`~pyg_sets.nn.StageNetwork` and an MLP. Every stage reads the condition.

    Each of the ``stages`` has layers of the widths ``element_channels``. By default a stage of two
    or more layers has a skip, with which it learns far sooner. Deep ones also want ``norm="set"``;
    the head then has no norm, since it may read one row per set.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        stages: int = 3,
        element_channels: Sequence[int] = (128, 128),
        head_channels: Sequence[int] = (128,),
        sources: str | Sequence[int] = "previous",
        residual: bool | None = None,
        reduce: str = "max",
        norm: str | None = None,
        act: str = "relu",
        dropout: float = 0.0,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels)
        check_channels(stages=stages)
        self.network = StageNetwork(
            in_channels,
            [element_channels] * stages,
            sources=sources,
            condition_channels=condition_channels,
            residual=len(element_channels) > 1 if residual is None else residual,
            reduce=reduce,
            norm=norm,
            act=act,
        )
        width, norm = element_channels[-1], None if norm == "set" else norm
        self.build_head(width, width, head_channels, norm=norm, act=act, dropout=dropout)

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        if self.level == "set":
            return Encoding(self.network.pool(x, sets, condition=condition))
        elements, pooled = self.network(x, sets, condition=condition)
        return Encoding(pooled, elements)

    def input_sites(self) -> list[InputSite]:
        return [InputSite(*reader) for reader in self.network.element_readers()]
