"""The Set Transformer (Lee et al., 2019)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from pyg_sets.data import SetLayout
from pyg_sets.models.base import Encoding, InputSite, SetModel
from pyg_sets.models.registry import register_model
from pyg_sets.nn import Dense, InducedAttention, SeedPool, SelfAttention
from pyg_sets.nn.dense import check_channels


@register_model("set_transformer")
class SetTransformer(SetModel):
    """Attention blocks, pooling by seed vectors, and a linear map.

    The defaults follow the authors' code for point clouds, which has ``dropout=0.5`` on both sides
    of the pool. With ``inducing_points=None`` the blocks are full self-attention. For deep stacks,
    take ``form="transformer"`` and ``norm="pre"``: see :class:`pyg_sets.nn.AttentionBlock`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        width: int = 256,
        depth: int = 2,
        heads: int = 4,
        inducing_points: int | None = 16,
        seeds: int = 1,
        form: str = "set_transformer",
        norm: str | None = None,
        head_channels: Sequence[int] = (),
        dropout: float = 0.0,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels)
        check_channels(width=width, depth=depth)
        # So that inputs can grow, a linear map must come before any norm or identity skip.
        embeds = form == "transformer" or norm == "pre"
        self.stem = Dense(in_channels, width, act=None) if embeds else None
        options: dict[str, Any] = {"heads": heads, "form": form, "norm": norm}
        self.blocks = nn.ModuleList(
            SelfAttention(channels, width, **options)
            if inducing_points is None
            else InducedAttention(channels, width, inducing_points=inducing_points, **options)
            for channels in [width if embeds else in_channels] + [width] * (depth - 1)
        )
        self.pool = SeedPool(width, seeds=seeds, **options)
        self.dropout = nn.Dropout(dropout)
        self.build_head(seeds * width, width, head_channels)

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        x, grouped = sets.sort(x), sets.grouped()
        x = x if self.stem is None else self.stem(x)
        for block in self.blocks:
            x = block(x, grouped)
        x = self.dropout(x)
        pooled = self.dropout(self.pool(x, grouped))
        return Encoding(pooled, sets.unsort(x) if self.level == "element" else None)

    def input_sites(self) -> list[InputSite]:
        first: Any = self.blocks[0]
        if self.stem is not None:
            readers = [self.stem]
        elif isinstance(first, InducedAttention):
            readers = [first.gather.key, first.gather.value, first.spread.query]
        else:
            readers = [first.query, first.key, first.value]
        return [InputSite(reader.linear) for reader in readers]
