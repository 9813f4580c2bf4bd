"""From elements to sets and back: pooling, broadcasting and softmax."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeGuard, overload

import torch
from torch import Tensor

from pyg_sets.data import SetLayout, Sets
from pyg_sets.data.tracing import is_exporting
from pyg_sets.ops import scatter
from pyg_sets.ops.backend import needs_grad, use_kernels
from pyg_sets.ops.cpu import segment
from pyg_sets.ops.cpu.segment import EXP, PLAIN, SQUARE
from pyg_sets.ops.library import at_least_float32

REDUCTIONS = ("sum", "mean", "max", "min", "std", "logsumexp")

# With fewer entries than this, torch is done before a kernel could be called.
_SMALL = 20_000
_DENSE: dict[str, Callable[[Tensor, int, bool], Tensor]] = {
    "sum": lambda x, dim, keep: x.sum(dim, keep, dtype=x.dtype),
    "mean": Tensor.mean,
    "max": lambda x, dim, keep: x.max(dim, keep)[0] if x.requires_grad else x.amax(dim, keep),
    "min": lambda x, dim, keep: x.min(dim, keep)[0] if x.requires_grad else x.amin(dim, keep),
}


@overload
def pool(
    x: Tensor,
    batch: Sets = None,
    reduce: str = "max",
    *,
    ptr: Tensor | None = None,
    size: int | None = None,
    return_winners: Literal[False] = False,
) -> Tensor: ...
@overload
def pool(
    x: Tensor,
    batch: Sets = None,
    reduce: str = "max",
    *,
    ptr: Tensor | None = None,
    size: int | None = None,
    return_winners: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def pool(
    x: Tensor,
    batch: Sets = None,
    reduce: str = "max",
    *,
    ptr: Tensor | None = None,
    size: int | None = None,
    return_winners: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Reduce ``[elements, ...]`` to ``[sets, ...]``. An empty set gives 0.

    Args:
        x: The packed elements.
        batch: The set of each row, in any order, or a layout.
        reduce: ``"sum"``, ``"mean"``, ``"max"``, ``"min"``, ``"std"`` (of the population) or
            ``"logsumexp"``.
        ptr: The bounds of consecutive sets, in place of ``batch``.
        size: The number of sets.
        return_winners: With ``"max"`` or ``"min"``, also return the row of ``x`` that gave each
            value and gets its whole gradient: the first of a tie, and −1 for an empty set.

    >>> pool(torch.tensor([1.0, 5.0, 2.0]), torch.tensor([0, 0, 1]), "sum", size=3)
    tensor([6., 2., 0.])
    """
    check_reduction(reduce)
    small = reduce in _DENSE and not return_winners and _is_small(x)
    if small and batch is None and ptr is None and size is None:
        return _DENSE[reduce](x, 0, True)
    sets = SetLayout.of(x, batch, ptr, size)
    if small and sets.num_sets == 1:
        return _DENSE[reduce](x, 0, True)
    if small and sets.equal_size and sets.order is None:
        return _DENSE[reduce](x.unflatten(0, (sets.num_sets, -1)), 1, False)
    extreme = reduce in ("max", "min")
    if return_winners and not extreme:
        raise ValueError(f"only max and min have winners, got reduce={reduce!r}")
    if x.is_floating_point():
        # An extreme loses nothing in half precision; only the CPU kernels need it widened.
        rows = _matrix(x if extreme and not use_kernels(x) else at_least_float32(x))
    elif x.dtype == torch.bool or x.is_complex() or not (extreme or reduce == "sum"):
        raise TypeError(f"{reduce} needs floating-point values, got {x.dtype}")
    else:
        rows = _matrix(x if extreme else x.long())
    if return_winners:
        out, winners = _extreme(rows, sets, reduce)
    else:
        out = _peak(rows, sets, reduce) if extreme else _AVERAGES[reduce](rows, sets)
    out = _like(out, x) if x.is_floating_point() else _unflatten(out, x)
    return (out, _unflatten(winners, x)) if return_winners else out


def broadcast(
    x: Tensor, batch: Tensor | SetLayout | None = None, *, ptr: Tensor | None = None
) -> Tensor:
    """Give each element its set's row: ``[sets, ...]`` to ``[elements, ...]``.

    >>> broadcast(torch.tensor([10.0, 20.0]), torch.tensor([1, 0, 1]))
    tensor([20., 10., 20.])
    """
    if ptr is None and _is_short_index(batch, x):
        try:
            return x.index_select(0, batch)  # It checks the range; a layout words the error.
        except (IndexError, RuntimeError):
            pass
    if isinstance(batch, SetLayout):
        sets = batch
        if x.size(0) != sets.num_sets:
            raise ValueError(f"x has {x.size(0)} rows but there are {sets.num_sets} sets")
    elif batch is not None:
        sets = SetLayout.of(batch, batch, ptr, x.size(0))
    elif ptr is not None:
        sets = SetLayout.of(x.new_empty(max(int(ptr[-1]), 0), 0), None, ptr, x.size(0))
    else:
        raise ValueError("broadcast needs batch or ptr to know the number of elements")
    rows = _matrix(at_least_float32(x) if x.is_floating_point() else x)
    return _like(_broadcast(rows, sets), x)


def softmax(
    x: Tensor, batch: Sets = None, *, ptr: Tensor | None = None, size: int | None = None
) -> Tensor:
    """Softmax over the elements of each set, for each channel of ``[elements, ...]``.

    >>> softmax(torch.zeros(3), torch.tensor([0, 1, 1]))
    tensor([1.0000, 0.5000, 0.5000])
    """
    if batch is None and ptr is None and size is None and _is_small(x):
        return x.softmax(0, x.dtype)
    sets = SetLayout.of(x, batch, ptr, size)
    if not x.is_floating_point():
        raise TypeError(f"softmax needs floating-point values, got {x.dtype}")
    rows = _matrix(at_least_float32(x))
    if sets.order is None and sets.equal_size and (_is_small(x) or not use_kernels(x)):
        weights = rows.reshape(sets.num_sets, sets.equal_size, rows.size(1)).softmax(1)
        return _like(weights.flatten(0, 1), x)
    return _like(_softmax(rows, sets), x)


def check_reduction(reduce: str) -> None:
    """Raise unless :func:`pool` knows ``reduce``."""
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}, got {reduce!r}")


def _is_small(x: Tensor) -> bool:
    if not isinstance(x, Tensor) or torch.compiler.is_compiling():
        return False
    return x.dim() > 0 and x.is_floating_point() and 0 < x.numel() < _SMALL


def _is_short_index(batch: Any, x: Tensor) -> TypeGuard[Tensor]:
    if type(batch) is not Tensor or torch.compiler.is_compiling() or not x.is_cpu:
        return False
    shape, wide = x.shape, x.dtype in (torch.float32, torch.float64)
    return wide and len(shape) == 2 and batch.ndim == 1 and 0 < batch.numel() * shape[1] < _SMALL


def _matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(x.size(0), math.prod(x.shape[1:]))


def _unflatten(rows: Tensor, x: Tensor) -> Tensor:
    return rows if x.dim() == 2 else rows.reshape(rows.size(0), *x.shape[1:])


def _like(rows: Tensor, x: Tensor) -> Tensor:
    return _unflatten(rows if rows.dtype == x.dtype else rows.to(x.dtype), x)


class _Linear(torch.autograd.Function):
    """A linear map whose gradient is its transpose, to any order (torch-scatter's is not)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sets: SetLayout, to_sets: bool) -> Tensor:
        ctx.sets, ctx.to_sets = sets, to_sets
        return _sum(x, sets) if to_sets else _broadcast(x, sets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_broadcast if ctx.to_sets else _sum)(grad, ctx.sets), None, None


def _sum(x: Tensor, sets: SetLayout) -> Tensor:
    if sets.order is None and sets.equal_size:  # A reshape, whose gradient is only a view.
        return scatter.set_sum(x, sets)
    if needs_grad(x):
        return _Linear.apply(x, sets, True)
    if use_kernels(x):
        return segment.segment_sum(x, sets.ptr, sets.order)
    return scatter.set_sum(x, sets)


def _broadcast(x: Tensor, sets: SetLayout) -> Tensor:
    if not torch.compiler.is_compiling() and x.is_cpu and sets.num_elements * x.size(1) < _SMALL:
        return x.index_select(0, sets.batch)
    if needs_grad(x):
        return _Linear.apply(x, sets, False)
    return take(x, sets.batch)


def take(x: Tensor, rows: Tensor) -> Tensor:
    """``x[rows]`` for a matrix, and rows that are known to be in range."""
    if use_kernels(x) and x.element_size() >= 4 and not needs_grad(x):
        return segment.take_rows(x, rows)
    return x.index_select(0, rows)


class _Extreme(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sets: SetLayout, reduce: str) -> tuple[Tensor, Tensor]:
        values, winners = _extreme(x, sets, reduce)
        ctx.sets = sets
        ctx.save_for_backward(winners)
        ctx.mark_non_differentiable(winners)
        ctx.set_materialize_grads(False)
        return values, winners

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        (winners,), sets = ctx.saved_tensors, ctx.sets
        if grad is None:
            return None, None, None
        if needs_grad(grad) or not use_kernels(grad):
            return scatter.to_winners(grad, winners, sets.num_elements), None, None
        rows = segment.to_winners(grad, winners, sets.ptr, sets.order, sets.num_elements)
        return rows, None, None


def _extreme(x: Tensor, sets: SetLayout, reduce: str) -> tuple[Tensor, Tensor]:
    if needs_grad(x):
        return _Extreme.apply(x, sets, reduce)
    if use_kernels(x):
        return segment.segment_max(x, sets.ptr, sets.order, 1.0 if reduce == "max" else -1.0)
    return scatter.set_extreme(x, sets, reduce)


def _peak(x: Tensor, sets: SetLayout, reduce: str) -> Tensor:
    unranked = x.is_floating_point() and not (use_kernels(x) or needs_grad(x))
    if is_exporting() or (unranked and x.numel()):
        return scatter.extreme_values(x, sets, reduce)
    return _extreme(x, sets, reduce)[0]


def _counts(x: Tensor, sets: SetLayout) -> Any:
    """What to divide each set's sum by."""
    return sets.equal_size or sets.sizes.clamp(min=1).to(x.dtype).unsqueeze(1)


def _mean(x: Tensor, sets: SetLayout) -> Tensor:
    return _sum(x, sets) / _counts(x, sets)


_FUNCTIONS: dict[int, Callable[[Tensor], Tensor]] = {
    PLAIN: lambda x: x,
    SQUARE: torch.square,
    EXP: torch.exp,
}


def _offset_sums(x: Tensor, centres: Tensor, function: int, sets: SetLayout) -> Tensor:
    """Each set's sum of ``function(x − centre)``."""
    if use_kernels(x) and not needs_grad(x, centres):
        return segment.offset_sums(x, centres, function, sets.ptr, sets.order)
    return _sum(_FUNCTIONS[function](x - _broadcast(centres, sets)), sets)


def _offset_rows(
    x: Tensor, centres: Tensor, scales: Tensor, function: int, sets: SetLayout
) -> Tensor:
    """``function(x − centre) · scale``, with a centre and a scale for each set."""
    if use_kernels(x) and not needs_grad(x, centres, scales):
        return segment.offset_rows(x, centres, scales, function, sets.ptr, sets.order)
    return _FUNCTIONS[function](x - _broadcast(centres, sets)) * _broadcast(scales, sets)


def _set_means(x: Tensor, sets: SetLayout) -> Tensor:
    """Means that are exact where a set is constant: they start from one of its own values."""
    if is_exporting() or sets.min_size == 0:
        own = _peak(x.detach(), sets, "max")
    else:
        first = sets.ptr[:-1]
        own = take(x.detach(), first if sets.order is None else sets.order[first])
    return own + _offset_sums(x, own, PLAIN, sets) / _counts(x, sets)


class _Std(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sets: SetLayout) -> Tensor:
        means = _set_means(x, sets)
        std = _deviations(x, means, sets)
        ctx.save_for_backward(x, means, std)
        ctx.sets = sets
        return std

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, means, std), sets = ctx.saved_tensors, ctx.sets
        if needs_grad(x):  # For a second derivative, autograd must see the means made.
            means = _set_means(x, sets)
        # The root has no finite slope at 0, so a constant set gets none.
        slopes = grad / (std * _counts(x, sets)).masked_fill(std == 0, math.inf)
        return _offset_rows(x, means, slopes, PLAIN, sets), None


def _deviations(x: Tensor, means: Tensor, sets: SetLayout) -> Tensor:
    return (_offset_sums(x, means, SQUARE, sets) / _counts(x, sets)).sqrt()


def _std(x: Tensor, sets: SetLayout) -> Tensor:
    return _Std.apply(x, sets) if needs_grad(x) else _deviations(x, _set_means(x, sets), sets)


def _exponentials(x: Tensor, sets: SetLayout) -> tuple[Tensor, Tensor]:
    """Each set's peak, and its sum of ``exp(x − peak)``, which for an empty set counts as 1."""
    peaks = _peak(x.detach(), sets, "max")
    return peaks, _offset_sums(x, peaks, EXP, sets).clamp(min=1)


def _log_total(peaks: Tensor, totals: Tensor) -> Tensor:
    return peaks + totals.nan_to_num(1).log()  # Only a peak that is not finite gives a NaN total.


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sets: SetLayout) -> Tensor:
        peaks, totals = _exponentials(x, sets)
        ctx.save_for_backward(x, peaks, totals)
        ctx.sets = sets
        return _log_total(peaks, totals)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, peaks, totals), sets = ctx.saved_tensors, ctx.sets
        if needs_grad(x):
            return _softmax(x, sets) * _broadcast(grad, sets), None
        return _offset_rows(x, peaks, grad / totals, EXP, sets), None


def _logsumexp(x: Tensor, sets: SetLayout) -> Tensor:
    return _LogSumExp.apply(x, sets) if needs_grad(x) else _log_total(*_exponentials(x, sets))


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sets: SetLayout) -> Tensor:
        weights = _softmax(x, sets)
        ctx.save_for_backward(weights)
        ctx.sets = sets
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (weights,), sets = ctx.saved_tensors, ctx.sets
        terms = grad * weights
        return terms.addcmul(weights, _broadcast(_sum(terms, sets), sets), value=-1), None


def _softmax(x: Tensor, sets: SetLayout) -> Tensor:
    if needs_grad(x):
        return _Softmax.apply(x, sets)
    peaks, totals = _exponentials(x, sets)
    return _offset_rows(x, peaks, totals.reciprocal(), EXP, sets)


_AVERAGES = {"sum": _sum, "mean": _mean, "std": _std, "logsumexp": _logsumexp}
