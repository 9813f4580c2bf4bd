"""Attention among the elements of a set."""

from typing import Any

from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj

from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.attention.block import AttentionBlock


class SelfAttention(AttentionBlock):
    r"""A transformer block in which each element attends to its whole set, itself included.

    .. math:: A_i = \sum_j \operatorname{softmax}_j(Q x_i \cdot K x_j / \sqrt{d}) \, V x_j

    Time is quadratic in a set's size, and memory linear. Given ``edge_index``, each element attends
    along its incoming edges instead. :class:`AttentionBlock` describes the options: ``heads``,
    ``norm``, ``form``, ``hidden_channels``, ``act`` and ``dropout``.

    >>> layer = SelfAttention(3, 8, heads=2)
    >>> layer(torch.randn(5, 3), torch.tensor([0, 0, 0, 1, 1])).shape
    torch.Size([5, 8])
    >>> layer(torch.randn(3, 3), edge_index=torch.tensor([[0, 1, 2], [1, 2, 1]])).shape
    torch.Size([3, 8])
    """

    # PyG replaces the base class's with generated code, which ignores an explainer's edge mask.
    propagate = MessagePassing.propagate

    def __init__(self, in_channels: int, out_channels: int | None = None, **options: Any) -> None:
        super().__init__(in_channels, out_channels, None, **options)

    def forward(
        self,
        x: Tensor,
        batch: Sets = None,
        *,
        edge_index: Adj | None = None,
        ptr: Tensor | None = None,
        size: int | None = None,
    ) -> Tensor:
        if edge_index is not None:
            return self.on_graph(x, None, edge_index)
        sets = SetLayout.of(x, batch, ptr, size)
        grouped = sets.grouped()
        return sets.unsort(self.on_sets(sets.sort(x), None, grouped, grouped))
