"""The choice between Numba kernels, Triton kernels and torch code that runs on any device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyg_sets.data.tracing import is_exporting

_portable = False
_cards: dict[int, bool] = {}


@cache
def kernels(package: str, module: str) -> Any:
    """Imported on first use, so that importing the package loads no compiler."""
    return import_module(f"pyg_sets.ops.{package}.{module}")


def use_kernels(x: Tensor) -> bool:
    """Whether ``x``, widened to at least float32, goes to the Numba kernels."""
    return x.is_cpu and x.is_floating_point() and not (_portable or is_exporting())


def use_triton(x: Tensor) -> bool:
    """Whether the products of ``x`` go to the Triton kernels."""
    return x.is_cuda and not (_portable or is_exporting()) and _has_triton(x.device.index)


@torch.compiler.assume_constant_result
def _has_triton(card: int) -> bool:
    if card not in _cards:
        recent = not torch.version.hip and torch.cuda.get_device_capability(card) >= (8, 0)
        _cards[card] = recent and find_spec("triton") is not None
    return _cards[card]


@contextmanager
def portable(enabled: bool = True) -> Iterator[None]:
    """Pool and multiply with the torch code that runs on any device, in all threads."""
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
