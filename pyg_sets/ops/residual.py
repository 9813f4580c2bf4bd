"""The sum that ends a residual step."""

from typing import Any

import torch
from torch import Tensor

from pyg_sets.ops.backend import use_kernels
from pyg_sets.ops.cpu import buffers

# From this size torch's CPU allocator maps fresh pages, which costs several times the sum.
_LARGE = 1 << 20


def add_residual(x: Tensor, update: Tensor) -> Tensor:
    """``x + update``."""
    if torch.compiler.is_compiling() or update.numel() < _LARGE or not use_kernels(x):
        return x + update
    if x.shape != update.shape or x.dtype != update.dtype:
        return x + update
    return _Sum.apply(x, update)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor) -> Tensor:
        return torch.add(x, update, out=buffers.empty(x.shape, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, grad
