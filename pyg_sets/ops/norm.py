r"""Batch norm after a linear map, folded into that map.

The batch statistics of :math:`z = Wx + b` follow from the mean :math:`\mu` and covariance
:math:`\Sigma` of its input: they are :math:`W\mu + b` and :math:`\operatorname{diag}(W\Sigma W^T)`.
So :math:`z` need not exist before it is normalised, and autograd differentiates the small algebra.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, functional

from pyg_sets.data.tracing import is_exporting
from pyg_sets.ops.affine import add_rows, moments
from pyg_sets.ops.backend import use_kernels
from pyg_sets.ops.cpu import products as kernels
from pyg_sets.ops.library import operator

# A variance read off a float32 covariance has a relative error of about 2e-7 times the ratio of
# its terms to their sum. Past this ratio it is measured directly.
_WORST_CANCELLATION = 1000


class AffineMap(NamedTuple):
    """``(x − centre) weightᵀ + table[index]``; without an index the table is one row, a bias."""

    x: Tensor
    centre: Tensor
    weight: Tensor
    table: Tensor
    index: Tensor | None  # type: ignore[assignment]  # It hides tuple.index.


def uses_batch_statistics(norm: BatchNorm1d, rows: int) -> bool:
    """A single row has no statistics of its own, so it uses the running ones."""
    return norm.running_mean is None or (norm.training and rows > 1)


def batch_norm(z: Tensor, norm: BatchNorm1d) -> Tensor:
    """``norm(z)``, also for a single row."""
    mean, variance = norm.running_mean, norm.running_var
    if is_exporting() and mean is not None and variance is not None:
        return _normalised(z, norm, mean, variance)[1]  # Torch's own branches on the row count.
    if not norm.training or uses_batch_statistics(norm, len(z)):
        return norm(z)
    assert mean is not None and variance is not None
    # Copies, since the backward pass needs these values and another call may update them.
    running = mean.clone(), variance.clone()
    return functional.batch_norm(z, *running, norm.weight, norm.bias, eps=norm.eps)


def fold(z: AffineMap, norm: BatchNorm1d, mask: Tensor | None) -> AffineMap:
    """The map ``norm(z)``. All statistics count only the rows that ``mask`` keeps."""
    dtype = z.weight.dtype
    if uses_batch_statistics(norm, len(z.x)):
        z, mean, variance = _statistics(z, mask, norm.eps)
        count = len(z.x) if mask is None else mask.sum()
        if norm.running_mean is not None and norm.running_var is not None:
            offset = z.weight @ z.centre  # `mean` is that of the centred map.
            if isinstance(count, Tensor):
                mean = torch.where(count > 1, mean, norm.running_mean - offset)
                variance = torch.where(count > 1, variance, norm.running_var)
            if norm.track_running_stats:
                _track(norm, (mean + offset).detach(), variance.detach(), count)
    else:
        assert norm.running_mean is not None and norm.running_var is not None
        mean, variance = norm.running_mean.to(dtype), norm.running_var.to(dtype)
    scale, table = _normalised(z.table, norm, mean, variance)
    return AffineMap(z.x, z.centre, z.weight * scale.unsqueeze(1), table, z.index)


def _normalised(
    z: Tensor, norm: BatchNorm1d, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """The norm's slope in each channel, and ``norm(z)``, under the given statistics."""
    scale = (variance + norm.eps).rsqrt()
    scale = scale if norm.weight is None else scale * norm.weight
    z = (z - mean) * scale
    return scale, z if norm.bias is None else z + norm.bias


def _statistics(z: AffineMap, mask: Tensor | None, eps: float) -> tuple[AffineMap, Tensor, Tensor]:
    """``z`` centred on its input's mean, with its own mean and variance."""
    x, x_mean, covariance = moments(z.x, mask)
    dtype, weight = z.weight.dtype, z.weight
    centre = x_mean.detach().to(dtype)
    mean = weight @ (x_mean - centre).to(dtype)
    if use_kernels(x) and mask is None:
        covariance = covariance.to(dtype)
        variance = ((weight @ covariance) * weight).sum(1)
        known = x.detach(), centre, weight.detach(), covariance.detach(), variance.detach()
        variance = variance + _variance_error(*known, eps)
    else:
        wide = weight.to(covariance.dtype)
        variance = ((wide @ covariance) * wide).sum(1).to(dtype)
    if z.index is None:
        mean = mean + z.table[0]
    else:
        # A table row enters once per use, so all that counts is how often, and with which x.
        offsets = torch.cat([z.x - x_mean.to(dtype), torch.ones_like(z.x[:, :1])], dim=1)
        offsets = offsets if mask is None else torch.where(mask.unsqueeze(1), offsets, 0)
        uses = add_rows(offsets, z.index, len(z.table)).T
        uses = uses / uses[-1].detach().sum().clamp(min=1)
        table_mean = uses[-1] @ z.table
        spread = z.table - table_mean
        mean = mean + table_mean
        variance = (
            variance + uses[-1] @ spread.square() + 2 * (uses[:-1] @ spread * weight.T).sum(0)
        )
    return AffineMap(x, centre, weight, z.table, z.index), mean, variance.clamp(min=0)


@operator(lambda x, centre, weight, covariance, variance, eps: torch.empty_like(variance))
def _variance_error(
    x: Tensor, centre: Tensor, weight: Tensor, covariance: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """What to add to the variances that lost too many digits."""
    terms = weight.square() @ covariance.diagonal()
    (poor,) = torch.where(terms > _WORST_CANCELLATION * (variance + eps))
    error = torch.zeros_like(variance)
    if len(poor):
        z = kernels.affine(x, centre, weight[poor], x.new_zeros(1, len(poor)), None, 1.0)
        error[poor] = z.var(0, correction=0) - variance[poor]
    return error


@torch.no_grad()
def _track(norm: BatchNorm1d, mean: Tensor, variance: Tensor, count: Tensor | int) -> None:
    """Update the running statistics as ``norm`` itself would."""
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None
    if isinstance(count, Tensor):  # With one row, `mean` and `variance` are the running ones.
        norm.num_batches_tracked += count > 1
        variance = variance * count.to(variance.dtype).clamp(min=1) / (count - 1).clamp(min=1)
    else:
        norm.num_batches_tracked += 1
        variance = variance * (count / (count - 1))
    rate: Tensor | float | None = norm.momentum
    if rate is None:
        rate = 1 / norm.num_batches_tracked.clamp(min=1).to(mean.dtype)
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        # Torch's own batch norm saves these for its backward pass, yet updates them unversioned.
        target = running if torch.compiler.is_compiling() else running.data
        target.add_((value - running) * rate)
