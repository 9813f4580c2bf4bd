"""Growing a module that cannot be opened, by small networks beside it."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Data

from pyg_sets import ops
from pyg_sets.data import SetLayout, element_features
from pyg_sets.grow.masking import mask_outputs
from pyg_sets.grow.record import Growth, drop, take
from pyg_sets.grow.request import Request
from pyg_sets.nn.dense import check_channels


class _Side(nn.Module):
    """A hidden layer, a maximum over each set if there are any, and a layer that starts at zero."""

    def __init__(self, reads: int, width: int, writes: int, bias: bool, **like: Any) -> None:
        super().__init__()
        self.hidden = nn.Linear(reads, width, bias, **like)
        self.last = nn.Linear(width, writes, bias, **like)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, dims: int, sets: SetLayout | None) -> Tensor:
        x = functional.silu(self.hidden(x.to(self.hidden.weight.dtype)))
        if sets is not None:
            x = ops.pool(x, sets, "max")
        elif x.dim() > dims:
            x = x.flatten(dims - 1, -2).amax(-2)
        return self.last(x)


class SideNetworks(nn.Module):
    r"""``module``, untouched, with side networks for new inputs :math:`u` and outputs :math:`v`.

    .. math:: y = A(x) + B(u), \qquad v = \operatorname{mean}(y) - \delta + C(x) + D(u)

    :math:`B` and :math:`D` have no biases, so :math:`B(0) = 0` however they train. The mean is
    there only under a softmax. :func:`extend` makes this class when it is given an ``example``.
    It is called like ``module``, with a wider first argument; of a ``Data``, ``x`` is wider.

    >>> from pyg_sets import extend
    >>> opaque = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 3))
    >>> grown = extend(opaque, inputs=1, outputs=2, example=torch.randn(5, 4))
    >>> x = torch.randn(7, 5)
    >>> torch.equal(grown(x)[:, :3], opaque(x[:, :4])), grown(x).shape
    (True, torch.Size([7, 5]))
    """

    def __init__(
        self,
        module: nn.Module,
        example: Any,
        request: Request,
        side_channels: int,
        channel_dim: int,
    ) -> None:
        super().__init__()
        width, dim = side_channels, channel_dim
        check_channels(side_channels=width)
        self.module, self.kind, self.training = module, request.kind or "softmax", module.training
        first, *args = example if isinstance(example, tuple) else (example,)
        x = element_features(first) if isinstance(first, Data) else first
        if not (isinstance(x, Tensor) and x.is_floating_point() and -x.dim() <= dim < x.dim()):
            found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(
                f"example must be a Data, a floating-point tensor with an axis {dim}, or a tuple "
                f"of arguments that starts with one, got {found}"
            )
        y = _trial(module, first, args)
        self.in_dim = dim % x.dim() - x.dim()
        self.out_dim = self.in_dim if y.dim() == x.dim() else -1
        x, y = x.movedim(self.in_dim, -1), y.movedim(self.out_dim, -1)
        self.batch_position = _batch_position(module)
        self.pools = self._pools(first, x, y)
        self.in_channels = x.size(-1) + request.inputs
        self.out_channels = y.size(-1) + request.outputs
        # Only `x` of a `Data` widens, so what comes before it stays in place.
        fixed = 0
        if isinstance(first, Data):
            fixed = x.size(1) - (0 if first.x is None else first.x.numel() // max(len(x), 1))
        self.places, self.fixed = request.places(x.size(-1), fixed), fixed
        self.reads_x = fixed < x.size(-1)

        p, q = request.inputs, request.outputs
        like = {"device": y.device, "dtype": y.dtype}
        self.B = _Side(p, width, y.size(-1), False, **like) if p else None
        self.C = _Side(x.size(-1), width, q, True, **like) if q else None
        self.D = _Side(p, width, q, False, **like) if p and q else None
        classes = int((~y.isneginf()).reshape(-1, y.size(-1)).any(0).sum())
        self.offset = request.offset(self.kind, classes) if q else 0.0
        if q and request.exact:
            new = range(y.size(-1), self.out_channels)
            mask_outputs(self, new, self.out_channels, self.out_dim)

    def growth(self) -> Growth:
        blocks = {
            name: [list(range(len(parameter))), *[[]] * (parameter.dim() - 1)]
            for name, parameter in self.named_parameters()
            if not name.startswith("module.")
        }
        outputs = 0 if self.C is None else self.C.last.out_features
        return Growth(self.kind, self.places, self.in_dim, outputs, blocks, "module.")

    def forward(self, first: Tensor | Data, *args: Any, **kwargs: Any) -> Tensor:
        whole = element_features(first) if isinstance(first, Data) else first
        if whole.size(self.in_dim) != self.in_channels:
            raise ValueError(
                f"expected {self.in_channels} input channels, got {whole.size(self.in_dim)}"
            )
        x, u = drop(whole, self.in_dim, self.places), take(whole, self.in_dim, self.places)
        old: Any = x
        if isinstance(first, Data):
            old = copy.copy(first)
            if self.places:
                old.x = x[:, self.fixed :] if self.reads_x else None
        y = self.module(old, *args, **kwargs).movedim(self.out_dim, -1)
        x, u = x.movedim(self.in_dim, -1), u.movedim(self.in_dim, -1)
        shape = y.dim(), self._sets(first, x, len(y), args, kwargs) if self.pools else None
        if self.B is not None:
            y = y + self.B(u, *shape)
        if self.C is not None:
            v = self.C(x, *shape) + self.offset
            if self.D is not None:
                v = v + self.D(u, *shape)
            if self.kind == "softmax":
                masked = y.isneginf()
                shares = y.masked_fill(masked, 0) / (~masked).sum(-1, keepdim=True)
                v = v + shares.sum(-1, keepdim=True)
            y = torch.cat([y, v], dim=-1)
        return y.movedim(-1, self.out_dim)

    def _sets(self, first: Any, x: Tensor, size: int, args: Any, kwargs: Any) -> SetLayout:
        if isinstance(first, Data):
            return SetLayout.from_data(first, x)
        assert self.batch_position is not None
        batch = args[self.batch_position] if self.batch_position < len(args) else None
        return SetLayout.of(x, kwargs.get("batch", batch), kwargs.get("ptr"), size)

    def _pools(self, first: Any, x: Tensor, y: Tensor) -> bool:
        """Whether the module turns packed elements into a row per set."""
        packed = x.dim() == y.dim() == 2
        packed = packed and (isinstance(first, Data) or self.batch_position is not None)
        if packed and len(x) != len(y):
            return True
        if packed and len(x) < 2:
            raise ValueError(
                "example needs a set of several elements, to show whether it is pooled"
            )
        if y.dim() > x.dim() or y.shape[:-1] != x.shape[: y.dim() - 1]:
            raise ValueError(
                f"side networks need outputs for each row or each set, but with channels last the "
                f"example is {list(x.shape)} and its output {list(y.shape)}. Packed sets need a "
                "Data or an argument named batch; channel_dim= gives the channels' axis"
            )
        return False


def _trial(module: nn.Module, first: Any, args: list[Any]) -> Tensor:
    """The output for the example, from a copy, since a call may change buffers."""
    with torch.no_grad():
        y = copy.deepcopy(module).eval()(first.clone(), *args)
    if not (isinstance(y, Tensor) and y.is_floating_point() and y.dim()):
        found = f"{y.dtype} {list(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
        raise TypeError(f"side networks need one floating-point tensor as output, got {found}")
    return y


def _batch_position(module: nn.Module) -> int | None:
    """The place of ``batch`` among the arguments after the first."""
    if isinstance(module, SideNetworks):
        return module.batch_position
    if isinstance(module, torch.jit.ScriptModule):
        names = [argument.name for argument in module.forward.schema.arguments][2:]  # type: ignore[attr-defined]
    else:
        names = list(inspect.signature(module.forward).parameters)[1:]
    return names.index("batch") if "batch" in names else None
