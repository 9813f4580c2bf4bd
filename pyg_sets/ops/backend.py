"""The choice between the Numba kernels and the torch code that runs on any device."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyg_sets.data.tracing import is_exporting

_portable = False

# Whether linear + max on CUDA runs as one Triton kernel. It is off until a card has timed it.
fused_cuda = os.environ.get("PYG_SETS_FUSED_CUDA") == "1"


def use_kernels(x: Tensor) -> bool:
    """Whether ``x``, widened to at least float32, goes to the Numba kernels."""
    return x.is_cpu and x.is_floating_point() and not (_portable or is_exporting())


def use_fused_cuda(x: Tensor) -> bool:
    """Whether the Triton kernel for linear + max takes ``x``."""
    return fused_cuda and x.is_cuda and x.dtype != torch.float64


@contextmanager
def portable(enabled: bool = True) -> Iterator[None]:
    """Pool and multiply on the CPU with the torch code that other devices use, in all threads."""
    global _portable
    before, _portable = _portable, enabled
    try:
        yield
    finally:
        _portable = before


def in_autocast(x: Tensor) -> bool:
    """Whether autocast is on for the device of ``x``."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """A context for code that has already chosen its dtypes."""
    return torch.autocast(x.device.type, enabled=False) if in_autocast(x) else nullcontext()


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on these tensors."""
    # Kernels would drop a tangent in silence.
    if forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    ):
        raise RuntimeError("fused operations have no forward-mode derivative: use torch.autograd")
    recording = torch.is_grad_enabled() and not is_exporting()
    return recording and any(t is not None and t.requires_grad for t in tensors)


def refuse_second_derivative(name: str) -> None:
    """Call first in a hand-written backward pass, which autograd cannot differentiate."""
    # `once_differentiable` stays silent when the incoming gradient is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative, so it cannot use create_graph=True")
