"""Attention from one set to another."""

from typing import Any

from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj

from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.attention.block import AttentionBlock
from pyg_sets.ops.attention import paired_layouts


class CrossAttention(AttentionBlock):
    r"""A transformer block in which each set in ``x`` attends to its partner in ``source``.

    .. math:: A_i = \sum_j \operatorname{softmax}_j(Q x_i \cdot K s_j / \sqrt{d}) \, V s_j

    Sets with the same number are partners; an empty partner gives :math:`A_i = 0`. Given
    ``edge_index``, from rows of ``source`` to rows of ``x``, attention follows those edges instead.
    ``source_channels`` is ``in_channels`` by default, and pre-norm applies to a source that is
    ``out_channels`` wide. :class:`AttentionBlock` describes the other options.

    >>> layer = CrossAttention(8, source_channels=3, heads=2)
    >>> x, source = torch.randn(3, 8), torch.randn(4, 3)
    >>> layer(x, source, torch.tensor([0, 1, 1]), torch.tensor([0, 0, 0, 1])).shape
    torch.Size([3, 8])
    """

    propagate = MessagePassing.propagate  # As in `SelfAttention`.

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        *,
        source_channels: int | None = None,
        **options: Any,
    ) -> None:
        source_channels = in_channels if source_channels is None else source_channels
        super().__init__(in_channels, out_channels, source_channels, **options)

    def forward(
        self,
        x: Tensor,
        source: Tensor,
        batch: Sets = None,
        source_batch: Sets = None,
        *,
        edge_index: Adj | None = None,
        ptr: Tensor | None = None,
        source_ptr: Tensor | None = None,
        size: int | None = None,
    ) -> Tensor:
        if edge_index is not None:
            return self.on_graph(x, source, edge_index)
        if ptr is not None:
            batch = SetLayout.of(x, batch, ptr, size)
        if source_ptr is not None:
            source_batch = SetLayout.of(source, source_batch, source_ptr, size)
        if (batch is None) != (source_batch is None):
            missing = "x" if batch is None else "source"
            raise ValueError(
                f"give the sets of both x and source or of neither: {missing} has none"
            )
        return self.on_sets(x, source, *paired_layouts(x, source, batch, source_batch, size))
