"""The equivariant layer of Ravanbakhsh, Schneider and Póczos (2016) and of Deep Sets."""

from torch import Tensor, nn

from pyg_sets import ops
from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.dense import check_channels, make_activation
from pyg_sets.ops.pooling import check_reduction


class SubtractContext(nn.Module):
    r"""Linear layer on each element's offset from its set's pooled value.

    .. math:: y_i = \sigma(W (x_i - \operatorname{pool}_j x_j) + b)

    Shapes: ``x`` is ``[elements, in_channels]``, the result ``[elements, out_channels]``.

    >>> layer = SubtractContext(3, 8)
    >>> layer(torch.randn(5, 3), torch.tensor([0, 0, 0, 1, 1])).shape
    torch.Size([5, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        reduce: str = "max",
        act: str | nn.Module | None = None,
    ) -> None:
        super().__init__()
        check_channels(in_channels=in_channels, out_channels=out_channels)
        check_reduction(reduce)
        self.linear = nn.Linear(in_channels, out_channels)
        self.reduce = reduce
        self.act = make_activation(act)

    def reset_parameters(self) -> None:
        self.linear.reset_parameters()

    def forward(
        self, x: Tensor, batch: Sets = None, *, ptr: Tensor | None = None, size: int | None = None
    ) -> Tensor:
        sets = SetLayout.of(x, batch, ptr, size)
        x, context = self._terms(x, sets)
        lookup = None if context is None else ops.Lookup(context, sets.batch)
        return ops.linear(x, self.linear.weight, self.linear.bias, act=self.act, lookup=lookup)

    def pool(self, x: Tensor, batch: Sets = None, reduce: str = "max") -> Tensor:
        """``ops.pool(self(x, batch), batch, reduce)``, fused for a maximum."""
        sets = SetLayout.of(x, batch)
        if reduce != "max":
            return ops.pool(self(x, sets), sets, reduce)
        x, context = self._terms(x, sets)
        weight, bias = self.linear.weight, self.linear.bias
        return ops.linear_max(x, weight, bias, sets, act=self.act, context=context)

    def _terms(self, x: Tensor, sets: SetLayout) -> tuple[Tensor, Tensor | None]:
        pooled = ops.pool(x, sets, self.reduce)
        if self.linear.in_features < self.linear.out_features:  # Subtract on the narrow side.
            return x - (pooled if sets.num_sets == 1 else ops.broadcast(pooled, sets)), None
        return x, -ops.linear(pooled, self.linear.weight)
