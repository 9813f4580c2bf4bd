"""The choice between the Numba kernels and the torch code that runs on any device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

_portable = False


def use_kernels(x: Tensor) -> bool:
    """Whether ``x``, widened to at least float32, goes to the Numba kernels."""
    return x.is_cpu and x.is_floating_point() and not _portable


@contextmanager
def portable(enabled: bool = True) -> Iterator[None]:
    """Pool and multiply on the CPU with the torch code that other devices use, in all threads."""
    global _portable
    before, _portable = _portable, enabled
    try:
        yield
    finally:
        _portable = before


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """A context for code that has already chosen its dtypes."""
    device = x.device.type
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on these tensors."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def refuse_second_derivative(name: str) -> None:
    """Call first in a hand-written backward pass, which autograd cannot differentiate."""
    # `once_differentiable` stays silent when the incoming gradient is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative, so it cannot use create_graph=True")
