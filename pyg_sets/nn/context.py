"""A linear layer on each element and its set's context."""

import torch
from torch import Tensor, nn

from pyg_sets import ops
from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.dense import Dense, check_channels
from pyg_sets.ops import Lookup

# Projecting a context once per set takes more calls, which fewer products than this do not repay.
FEWEST_PRODUCTS = 1 << 20


class ContextLinear(nn.Module):
    r"""Linear layer on each element and one row per set, which is projected once per set.

    .. math:: y_i = \sigma(\operatorname{norm}(W x_i + V c + b))

    ``dense.linear.weight`` is :math:`[V, W]`. The options are those of :class:`Dense`.

    >>> layer = ContextLinear(3, 4, 8)
    >>> layer(torch.randn(5, 3), torch.tensor([0, 0, 0, 1, 1]), context=torch.randn(2, 4)).shape
    torch.Size([5, 8])
    """

    def __init__(
        self,
        in_channels: int,
        context_channels: int,
        out_channels: int,
        *,
        norm: str | None = None,
        act: str | nn.Module | None = None,
    ) -> None:
        super().__init__()
        check_channels(in_channels=in_channels, context_channels=context_channels)
        self.context_channels = context_channels
        self.dense = Dense(context_channels + in_channels, out_channels, norm=norm, act=act)

    def reset_parameters(self) -> None:
        self.dense.reset_parameters()

    def forward(
        self,
        x: Tensor,
        batch: Sets = None,
        *,
        context: Tensor,
        ptr: Tensor | None = None,
        size: int | None = None,
    ) -> Tensor:
        sets = layout_with(context, x, batch, ptr, size)
        x, lookup = with_context(self.dense, self.context_channels, x, sets, context)
        return self.dense(x, lookup=lookup)


def layout_with(
    context: Tensor | None, x: Tensor, batch: Sets, ptr: Tensor | None, size: int | None
) -> SetLayout:
    """The layout of ``x``. A context has one row per set, so it counts empty sets at the end."""
    if context is not None and size is None and isinstance(batch, Tensor) and ptr is None:
        size = context.size(0) if context.dim() == 2 else None
    sets = SetLayout.of(x, batch, ptr, size)
    if x.dim() != 2:
        raise ValueError(f"x must be [elements, channels], got shape {list(x.shape)}")
    if context is not None and (context.dim() != 2 or context.size(0) != sets.num_sets):
        raise ValueError(
            f"expected one row for each of {sets.num_sets} sets as the context or condition, "
            f"got shape {list(context.shape)}"
        )
    return sets


def with_context(
    layer: Dense, channels: int, x: Tensor, sets: SetLayout, context: Tensor | None
) -> tuple[Tensor, Lookup | None]:
    """The rows and the term :math:`Vc` for a layer whose first ``channels`` columns read it."""
    given = 0 if context is None else context.size(1)
    if given != channels:
        raise ValueError(f"expected a context or condition of {channels} channels, got {given}")
    if context is None or not given:
        return x, None
    if x.dtype == context.dtype and not torch.compiler.is_compiling():
        (rows, own), linear = x.shape, layer.linear
        few = rows * given * linear.out_features < FEWEST_PRODUCTS
        if few and own + given == linear.in_features:
            shared = (
                context.expand(rows, -1) if sets.num_sets == 1 else ops.broadcast(context, sets)
            )
            return torch.cat([shared, x], 1), None
    return x, Lookup(layer.project(context, x.size(1)), sets.batch)
