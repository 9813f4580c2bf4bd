"""Register kernels with ``torch.library``, so that the compiler sees each as one opaque call."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("pyg_sets", "DEF")

OPERATORS: dict[str, Any] = {}


def operator(
    fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """Register a function as ``torch.ops.pyg_sets.<name>``, for every device.

    Its annotations give the schema. It may change only the arguments in ``mutates``, and return
    none of them.
    ``fake`` takes the same arguments and returns empty tensors like the results. The operator
    has no gradient until ``torch.library.register_autograd`` gives it one, so pass it detached
    tensors. A call costs a few microseconds, several times less than one of ``custom_op``.
    """

    def register(function: Function) -> Function:
        name = function.__name__.lstrip("_")
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"pyg_sets::{name}", fake, lib=_LIBRARY)
        OPERATORS[name] = getattr(torch.ops.pyg_sets, name).default
        return cast(Function, OPERATORS[name])

    return register


def at_least_float32(x: Tensor) -> Tensor:
    """``x`` in the dtype that sums accumulate in: float64 stays, all else becomes float32."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()
