"""Attention-based multiple instance learning (Ilse, Tomczak and Welling, 2018)."""

from collections.abc import Sequence

from torch import Tensor
from torch_geometric.data import Data

from pyg_sets.data import SetLayout
from pyg_sets.models.base import Encoding, InputSite, SetModel
from pyg_sets.models.registry import register_model
from pyg_sets.nn import AttentionPool, SharedMLP


@register_model("attention_mil")
class AttentionMIL(SetModel):
    """An MLP on each instance, gated attention pooling, and a linear map.

    With ``level="element"`` the head gains a hidden layer, unless ``head_channels`` says
    otherwise, so that an instance can be compared with its bag.

    >>> from pyg_sets.data import from_list
    >>> bags = from_list([torch.randn(4, 10), torch.randn(1, 10)])
    >>> AttentionMIL(10, 2).scores(bags).shape
    torch.Size([5])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        element_channels: Sequence[int] = (256, 128, 64),
        attention_channels: int = 64,
        heads: int = 1,
        gated: bool = True,
        head_channels: Sequence[int] | None = None,
        norm: str | None = None,
        act: str = "relu",
        dropout: float = 0.0,
        level: str = "set",
        condition_channels: int = 0,
    ) -> None:
        super().__init__(in_channels, out_channels, level, condition_channels)
        self.mlp = SharedMLP([in_channels, *element_channels], norm=norm, act=act, dropout=dropout)
        width = self.mlp.out_channels
        self.pool = AttentionPool(
            width, heads=heads, hidden_channels=attention_channels, gated=gated
        )
        if head_channels is None:
            head_channels = [width] if level == "element" else []
        self.build_head(width, width, head_channels, norm=norm, act=act, dropout=dropout)

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        x = self.mlp(x)
        pooled, weights = self.pool(x, sets, return_weights=True)
        return Encoding(pooled, x, scores=weights.mean(1))

    def scores(self, data: Data) -> Tensor:
        """Each instance's attention weight, averaged over the heads. A bag's weights sum to 1."""
        scores = self.encode_data(data).scores
        assert scores is not None
        return scores

    def input_sites(self) -> list[InputSite]:
        return [InputSite(self.mlp[0].linear)]
