"""Norms whose statistics are each set's own, in training and in eval mode alike."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.dense import check_channels, make_activation
from pyg_sets.ops.standardize import standardize


class SetStandardize(nn.Module):
    r"""Gives each channel of each set mean 0 and variance 1, then a learned scale and shift.

    .. math:: y_{ic} = \sigma\left(\gamma_c \frac{x_{ic} - \mu_c}{\sqrt{v_c + \epsilon}}
        + \beta_c\right)

    It forgets where a set lies and how large it is. A set of one element gives :math:`\beta`.
    Without ``affine``, :math:`\gamma = 1` and :math:`\beta = 0`.

    >>> x = torch.tensor([[1.0], [3.0], [100.0], [300.0]])
    >>> SetStandardize(1, affine=False)(x, torch.tensor([0, 0, 1, 1])).T
    tensor([[-1.0000,  1.0000, -1.0000,  1.0000]])
    """

    _joint: ClassVar[bool] = False

    def __init__(
        self,
        channels: int,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        act: str | nn.Module | None = None,
    ) -> None:
        super().__init__()
        check_channels(channels=channels)
        if not eps > 0:
            raise ValueError(f"eps must be positive, since a set may be constant; got {eps}")
        self.channels = channels
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.act = make_activation(act)

    def reset_parameters(self) -> None:
        if self.weight is not None and self.bias is not None:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(
        self, x: Tensor, batch: Sets = None, *, ptr: Tensor | None = None, size: int | None = None
    ) -> Tensor:
        sets = SetLayout.of(x, batch, ptr, size)
        if x.shape[1:] != (self.channels,):
            raise ValueError(f"x must be [elements, {self.channels}], got shape {list(x.shape)}")
        if not x.is_floating_point():
            raise TypeError(f"x must hold floating-point values, got {x.dtype}")
        return standardize(
            x, sets, self.weight, self.bias, joint=self._joint, eps=self.eps, act=self.act
        )

    def extra_repr(self) -> str:
        return f"{self.channels}, eps={self.eps}, affine={self.weight is not None}"


class SetNorm(SetStandardize):
    r"""Set norm (Zhang et al., 2022): one mean and variance per set, over elements and channels.

    .. math:: y_{ic} = \sigma\left(\gamma_c \frac{x_{ic} - \mu}{\sqrt{v + \epsilon}}
        + \beta_c\right)

    It loses two numbers per set, where layer norm loses two per element and
    :class:`SetStandardize` two per channel, so a context added before it survives.

    >>> SetNorm(2, affine=False)(torch.tensor([[0.0, 4.0], [0.0, 4.0]]))
    tensor([[-1.0000,  1.0000],
            [-1.0000,  1.0000]])
    """

    _joint = True
