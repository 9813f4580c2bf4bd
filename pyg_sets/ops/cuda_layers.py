"""The dense layers of CUDA as operators with gradients. Their kernels are in ``ops.cuda``."""

from typing import Any

import torch
from torch import Tensor, nn

from pyg_sets.data import SetLayout
from pyg_sets.ops.backend import (
    in_autocast,
    kernels,
    needs_grad,
    refuse_second_derivative,
    use_triton,
    without_autocast,
)
from pyg_sets.ops.library import operator


def takes(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Any, *others: Tensor | None
) -> bool:
    """Whether the kernels know this layer: float32 weights, and no norm or the usual batch norm."""
    if not (use_triton(x) and weight.dtype == torch.float32 and x.dtype != torch.float64):
        return False
    if not 0 < x.size(0) < 2**30 or weight.numel() == 0:
        return False
    vectors = [] if bias is None else [bias]
    if norm is not None:
        if type(norm) is not nn.BatchNorm1d or vectors or norm.momentum is None:
            return False
        vectors = [norm.weight, norm.bias, norm.running_mean, norm.running_var]  # type: ignore[list-item]
        if not norm.track_running_stats or any(
            t is None for t in (*vectors, norm.num_batches_tracked)
        ):
            return False
        others = (*others, norm.num_batches_tracked)
    if any(t is not None and t.device != x.device for t in (weight, *vectors, *others)):
        return False  # Torch words the error.
    shape = weight.shape[:1]
    return all(t.dtype == torch.float32 and t.shape == shape and t.is_contiguous() for t in vectors)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Any,
    slope: float,
    lookup: tuple[Tensor, Tensor] | None,
    mask: Tensor | None,
) -> Tensor:
    """``leaky_relu(norm(x weightᵀ + bias + table[rows]))``. It has gradients if the norm trains."""
    table, rows = lookup or (None, None)
    x, dtype = x.contiguous(), _dtype(x)
    if norm is None or not norm.training:
        return _cuda_linear(x, weight, table, rows, *_fixed(norm, bias), slope, dtype)
    mask = None if mask is None else mask.contiguous()
    with torch.no_grad():
        known = _cuda_statistics(x, weight, table, rows, mask, *_running(norm), dtype)
    inputs = x, weight, table, norm.weight, norm.bias
    return _Linear.apply(*inputs, rows, mask, known, norm.eps, slope, dtype)


def linear_max(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Any, sets: SetLayout, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The maxima of grouped sets, and their rows. They have gradients unless the norm is fixed."""
    x, size, known = x.contiguous(), sets.equal_size or 0, None
    where = sets.ptr, size, sets.max_size, _dtype(x)
    gain, bias, eps = _fixed(norm, bias)[2:]
    mask = None if mask is None else mask.contiguous()
    with torch.no_grad():
        if norm is None or not norm.training:
            out, winners = _cuda_linear_max(x, weight, *_fixed(norm, bias), *where)
        else:
            out, winners, known = _cuda_trained_max(
                x, weight, gain, bias, eps, mask, *_running(norm), *where
            )
    if needs_grad(x, weight, gain, bias):
        out = _Max.apply(x, weight, gain, bias, out, winners, known, mask, sets.ptr, size, eps)
    return out, winners


def _dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if in_autocast(x) else torch.float32


def _fixed(norm: Any, bias: Tensor | None) -> tuple[Any, Any, Any, Any, float]:
    if norm is None:
        return None, None, None, bias, 0.0
    return norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps


def _running(norm: Any) -> tuple[Tensor, Tensor, Tensor, float]:
    return norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        table: Tensor | None,
        gain: Tensor,
        bias: Tensor,
        rows: Tensor | None,
        mask: Tensor | None,
        known: Tensor,
        eps: float,
        slope: float,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, table, rows, mask, known, gain, bias)
        ctx.numbers = eps, slope
        return _cuda_linear(
            x, weight, table, rows, known[0], known[1], gain, bias, eps, slope, dtype
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("a fused linear layer")
        wanted = ctx.needs_input_grad
        arguments = *ctx.saved_tensors, *ctx.numbers, wanted[0]
        with without_autocast(grad):
            for_x, for_weight, for_table, sums = _cuda_linear_backward(grad, *arguments)
        found = for_x if wanted[0] else None, for_weight, for_table if wanted[2] else None
        return *found, sums[1], sums[0], None, None, None, None, None, None


class _Max(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        gain: Tensor | None,
        bias: Tensor | None,
        out: Tensor,
        winners: Tensor,
        known: Tensor | None,
        mask: Tensor | None,
        ptr: Tensor,
        size: int,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, gain, winners, known, mask, ptr)
        ctx.numbers = size, eps
        return out.clone() if torch.compiler.is_compiling() else out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_second_derivative("a fused linear layer and maximum")
        wanted = ctx.needs_input_grad
        arguments = *ctx.saved_tensors, *ctx.numbers, wanted[0]
        with without_autocast(grad):
            for_x, for_weight, for_bias, for_gain = _cuda_max_backward(grad, *arguments)
        found = for_x if wanted[0] else None, for_weight, for_gain if wanted[2] else None
        return *found, for_bias if wanted[3] else None, None, None, None, None, None, None, None


_RUNNING = "running_mean", "running_variance", "batches"


def _map(*parts: Tensor | None) -> Any:
    return kernels("cuda", "product").linear_map(*parts)


def _check_rows(table: Tensor | None, rows: Tensor | None) -> None:
    """Kernels trust ``rows``, so torch indexes with them first."""
    if table is not None and rows is not None:
        table.select(1, 0).index_select(0, rows)


def _norm(*parts: Any) -> Any:
    return kernels("cuda", "norm").Norm(*parts)


@operator(lambda x, weight, *rest: weight.new_empty(3, weight.size(0)), _RUNNING)
def _cuda_statistics(
    x: Tensor,
    weight: Tensor,
    table: Tensor | None,
    rows: Tensor | None,
    mask: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    batches: Tensor,
    momentum: float,
    dtype: torch.dtype,
) -> Tensor:
    _check_rows(table, rows)
    parts = kernels("cuda", "linear").moments(_map(x, weight, table, rows), mask, dtype)
    return kernels("cuda", "norm").finish(
        parts, [running_mean, running_variance, batches], momentum
    )


@operator(lambda x, weight, *rest: x.new_empty(x.size(0), weight.size(0), dtype=rest[-1]))
def _cuda_linear(
    x: Tensor,
    weight: Tensor,
    table: Tensor | None,
    rows: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    eps: float,
    slope: float,
    dtype: torch.dtype,
) -> Tensor:
    _check_rows(table, rows)
    z, norm = _map(x, weight, table, rows), _norm(mean, variance, gain, bias, eps)
    return kernels("cuda", "linear").output(z, norm, slope, dtype)


def _fake_linear_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, table: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    shapes = weight.shape, (0,) if table is None else table.shape, (2, weight.size(0))
    return x.new_empty(x.shape if rest[-1] else 0), *map(weight.new_empty, shapes)


@operator(_fake_linear_gradients)
def _cuda_linear_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    table: Tensor | None,
    rows: Tensor | None,
    mask: Tensor | None,
    known: Tensor,
    gain: Tensor,
    bias: Tensor,
    eps: float,
    slope: float,
    for_x: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    mean, variance, share = known.unbind()
    z, norm = _map(x, weight, table, rows), _norm(mean, variance, gain, bias, eps)
    return kernels("cuda", "linear").gradients(
        z, norm, share, mask, slope, grad.contiguous(), for_x
    )


def _fake_maxima(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = rest[-4].size(0) - 1, weight.size(0)
    return x.new_empty(shape, dtype=rest[-1]), x.new_empty(shape, dtype=torch.int32)


@operator(_fake_maxima)
def _cuda_linear_max(
    x: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    eps: float,
    ptr: Tensor,
    size: int,
    largest: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    cut = kernels("cuda", "linear_max").Pieces
    pieces = cut(_map(x, weight), gain, ptr, size, largest, dtype, None, moments=False)
    return pieces.maxima(_norm(mean, variance, gain, bias, eps))


@operator(lambda x, w, *rest: (*_fake_maxima(x, w, *rest), w.new_empty(3, w.size(0))), _RUNNING)
def _cuda_trained_max(
    x: Tensor,
    weight: Tensor,
    gain: Tensor,
    bias: Tensor,
    eps: float,
    mask: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    batches: Tensor,
    momentum: float,
    ptr: Tensor,
    size: int,
    largest: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    cut = kernels("cuda", "linear_max").Pieces
    pieces = cut(_map(x, weight), gain, ptr, size, largest, dtype, mask, moments=True)
    running = [running_mean, running_variance, batches]
    known = kernels("cuda", "norm").finish(pieces.parts, running, momentum)
    return *pieces.maxima(_norm(known[0], known[1], gain, bias, eps)), known


def _fake_max_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, gain: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    shapes = weight.shape, weight.shape[:1], (0,) if gain is None else gain.shape
    return x.new_empty(x.shape if rest[-1] else 0), *map(weight.new_empty, shapes)


@operator(_fake_max_gradients)
def _cuda_max_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    gain: Tensor | None,
    winners: Tensor,
    known: Tensor | None,
    mask: Tensor | None,
    ptr: Tensor,
    size: int,
    eps: float,
    for_x: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    mean, variance, share = (None, None, None) if known is None else known.unbind()
    norm, where = _norm(mean, variance, gain, None, eps), (mask, ptr, size, winners)
    gradients = kernels("cuda", "winners").gradients
    return gradients(x, weight, norm, share, *where, grad.contiguous(), for_x)
