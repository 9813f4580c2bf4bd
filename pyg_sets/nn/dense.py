"""Layers that treat every element alike, and can pool as they go."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_linear_bn_eval

from pyg_sets import ops
from pyg_sets.data import SetLayout, Sets
from pyg_sets.ops import Lookup

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
}
_NORMS: dict[str, type[nn.Module]] = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


def make_activation(act: str | nn.Module | None) -> nn.Module | None:
    """The module for a name such as ``"relu"``; a module or ``None`` passes through."""
    if isinstance(act, str) and act not in _ACTIVATIONS:
        raise ValueError(f"act must be one of {', '.join(_ACTIVATIONS)} or None, got {act!r}")
    return _ACTIVATIONS[act]() if isinstance(act, str) else act


def check_channels(**counts: int) -> None:
    """Raise unless every count is a positive integer."""
    for name, count in counts.items():
        if not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"{name} must be a positive integer, got {count!r}")


class Dense(nn.Module):
    r"""Linear map, norm, activation and dropout on each row, fused where that is exact.

    .. math:: y_i = \operatorname{dropout}(\sigma(\operatorname{norm}(W x_i + b)))

    ``norm`` is ``"batch"``, ``"layer"`` or ``None``. Batch norm makes ``b`` idle, so it is left
    out; on a single row it uses its running statistics and leaves them alone.

    >>> layer = Dense(3, 8, norm="batch")
    >>> layer.pool(torch.randn(5, 3), torch.tensor([0, 0, 0, 1, 1])).shape
    torch.Size([2, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        norm: str | None = None,
        act: str | nn.Module | None = "relu",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_channels(in_channels=in_channels, out_channels=out_channels)
        if norm is not None and norm not in _NORMS:
            raise ValueError(f"norm must be 'batch', 'layer' or None, got {norm!r}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, got {dropout}")
        self.linear = nn.Linear(in_channels, out_channels, bias=norm != "batch")
        self.norm = None if norm is None else _NORMS[norm](out_channels)
        self.act = make_activation(act)
        self.dropout = dropout

    def reset_parameters(self) -> None:
        for module in self.children():
            getattr(module, "reset_parameters", lambda: None)()

    def forward(
        self, x: Tensor, *, lookup: Lookup | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Map ``[..., in_channels]`` to ``[..., out_channels]``.

        Args:
            x: The rows.
            lookup: The part of the map for columns that come before those of ``x`` and that many
                rows share. :meth:`project` makes its table.
            mask: The rows that count in batch statistics.
        """
        if x.dim() != 2:
            return self(x.reshape(-1, x.size(-1))).reshape(*x.shape[:-1], self.linear.out_features)
        weight, bias = self._own(x, lookup)
        out = ops.linear(x, weight, bias, norm=self.norm, act=self.act, lookup=lookup, mask=mask)
        return functional.dropout(out, self.dropout) if self._drops else out

    def project(self, shared: Tensor, own_channels: int) -> Tensor:
        """Apply the linear map's leading columns and its bias to ``shared``, once per row of it.

        With ``table = layer.project(c, x.size(1))``, ``layer(x, lookup=Lookup(table, batch))``
        equals ``layer(torch.cat([c[batch], x], dim=1))``.
        """
        linear, given = self.linear, shared.size(1)
        if given + own_channels != linear.in_features:
            raise ValueError(
                f"expected {linear.in_features} channels, got {given} + {own_channels}"
            )
        return ops.linear(shared, linear.weight.narrow(1, 0, given), linear.bias)

    def pool(
        self,
        x: Tensor,
        batch: Sets = None,
        reduce: str = "max",
        *,
        lookup: Lookup | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """``ops.pool(self(x), batch, reduce)``, without the wide tensor where it can."""
        sets = SetLayout.of(x, batch)
        per_set = lookup is None or lookup.rows is sets.batch
        if reduce == "max" and per_set and not self._drops:
            own, context = self._own(x, lookup), None if lookup is None else lookup.table
            return ops.linear_max(
                x, *own, sets, norm=self.norm, act=self.act, context=context, mask=mask
            )
        if self.is_linear and lookup is None and reduce in ("sum", "mean"):  # They commute.
            sizes = (sets.sizes if reduce == "sum" else sets.sizes.clamp(max=1)).unsqueeze(1)
            out = ops.linear(ops.pool(x, sets, reduce), self.linear.weight)
            return out if self.linear.bias is None else out + (sizes * self.linear.bias).to(out)
        return ops.pool(self(x, lookup=lookup, mask=mask), sets, reduce)

    @property
    def is_linear(self) -> bool:
        """Whether nothing follows the linear map."""
        return self.norm is None and self.act is None and not self._drops

    @property
    def _drops(self) -> bool:
        return self.training and self.dropout > 0

    def _own(self, x: Tensor, lookup: Lookup | None) -> tuple[Tensor, Tensor | None]:
        """The weight and bias that :meth:`project` has not already applied."""
        linear = self.linear
        if linear._forward_pre_hooks and "weight" in vars(linear):
            raise RuntimeError(
                "a fused layer never calls its linear module, so a hook cannot make its weight: "
                "use torch.nn.utils.parametrizations or torch.nn.utils.parametrize"
            )
        if lookup is None:
            return linear.weight, linear.bias
        return linear.weight[:, -x.size(1) :], None


class SharedMLP(nn.Module):
    """A stack of :class:`Dense` layers of the given widths, the input's first.

    With ``plain_last`` the last layer is a bare linear map.

    >>> mlp = SharedMLP([3, 64, 128], norm="batch")
    >>> mlp.pool(torch.randn(5, 3), torch.tensor([0, 0, 0, 1, 1])).shape
    torch.Size([2, 128])
    """

    def __init__(
        self,
        channels: Sequence[int],
        *,
        norm: str | None = None,
        act: str | nn.Module | None = "relu",
        dropout: float = 0.0,
        plain_last: bool = False,
    ) -> None:
        super().__init__()
        if len(channels) < 2:
            raise ValueError(f"channels needs an input and an output width, got {list(channels)}")
        shapes = list(pairwise(channels))
        full = shapes[:-1] if plain_last else shapes
        layers = [Dense(*shape, norm=norm, act=act, dropout=dropout) for shape in full]
        if plain_last:
            layers.append(Dense(*shapes[-1], act=None))
        self.layers = nn.ModuleList(layers)

    def __getitem__(self, position: int) -> Dense:
        return self.layers[position]  # type: ignore[return-value]

    def __len__(self) -> int:
        return len(self.layers)

    @property
    def in_channels(self) -> int:
        return self[0].linear.in_features

    @property
    def out_channels(self) -> int:
        return self[-1].linear.out_features

    def reset_parameters(self) -> None:
        for position in range(len(self)):
            self[position].reset_parameters()

    def forward(
        self, x: Tensor, *, lookup: Lookup | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """As :meth:`Dense.forward`; ``lookup`` goes to the first layer."""
        for layer in self.layers:
            x, lookup = layer(x, lookup=lookup, mask=mask), None
        return x

    def pool(
        self,
        x: Tensor,
        batch: Sets = None,
        reduce: str = "max",
        *,
        lookup: Lookup | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """As :meth:`Dense.pool`: the last layer and the pool are one operation."""
        *hidden, last = self.layers
        for layer in hidden:
            x, lookup = layer(x, lookup=lookup, mask=mask), None
        return cast(Dense, last).pool(x, batch, reduce, lookup=lookup, mask=mask)

    def folded(self) -> "SharedMLP":
        """A copy of an MLP in eval mode with its batch norms in its weights, for repeated calls."""
        twin = deepcopy(self)
        for position in range(len(twin)):
            layer = twin[position]
            if type(layer.norm) is nn.BatchNorm1d:
                layer.linear, layer.norm = fuse_linear_bn_eval(layer.linear, layer.norm), None
        return twin


def join(*parts: Tensor | None) -> Tensor:
    """The parts that exist, side by side."""
    found = [part for part in parts if part is not None]
    return found[0] if len(found) == 1 else torch.cat(found, dim=-1)
