"""PointNet's learned alignment (Qi et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pyg_sets import ops
from pyg_sets.data import SetLayout, Sets
from pyg_sets.data.tracing import is_exporting
from pyg_sets.nn.dense import SharedMLP
from pyg_sets.ops.backend import without_autocast
from pyg_sets.ops.library import at_least_float32


class TNet(nn.Module):
    r"""Multiplies each set by a square matrix that it predicts from that set.

    .. math:: y_i = x_i A, \qquad A = I + \operatorname{head}(\max_j \operatorname{mlp}(x_j))

    It starts as the identity. To apply :func:`orthogonality_penalty`, ask for the matrices.

    >>> x = torch.randn(5, 3)
    >>> y, matrices = TNet(3)(x, torch.tensor([0, 0, 0, 1, 1]), return_matrices=True)
    >>> torch.equal(x, y), orthogonality_penalty(matrices).item()
    (True, 0.0)
    """

    def __init__(
        self,
        channels: int,
        *,
        element_channels: Sequence[int] = (64, 128, 1024),
        head_channels: Sequence[int] = (512, 256),
        norm: str | None = "batch",
    ) -> None:
        super().__init__()
        self.channels = channels
        self.mlp = SharedMLP([channels, *element_channels], norm=norm)
        widths = [element_channels[-1], *head_channels, channels * channels]
        self.head = SharedMLP(widths, norm=norm, plain_last=True)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.mlp.reset_parameters()
        self.head.reset_parameters()
        for parameter in self.head[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(
        self,
        x: Tensor,
        batch: Sets = None,
        *,
        ptr: Tensor | None = None,
        size: int | None = None,
        return_matrices: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        sets = SetLayout.of(x, batch, ptr, size)
        change = self.head(self.mlp.pool(x, sets)).unflatten(1, (self.channels, self.channels))
        matrices = change + torch.eye(self.channels, dtype=x.dtype, device=x.device)
        out = ops.set_matmul(x, matrices, sets)
        return (out, matrices) if return_matrices else out


def orthogonality_penalty(matrices: Tensor) -> Tensor:
    r"""The mean over ``[sets, k, k]`` of :math:`\lVert I - A A^T \rVert_F^2`."""
    with without_autocast(matrices):
        matrices = at_least_float32(matrices)
        identity = torch.eye(matrices.size(1), dtype=matrices.dtype, device=matrices.device)
        larger = torch.sym_max if is_exporting() else max
        return (identity - matrices @ matrices.mT).square().sum() / larger(matrices.size(0), 1)
