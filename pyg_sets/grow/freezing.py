"""Training only what is new, while every old number stays as it is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pyg_sets.grow.record import is_new, new_blocks

_RESTING: WeakSet[nn.Module] = WeakSet()


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Within this block only the entries that the last :func:`extend` added can change.

    It holds for any optimiser, made inside the block or before it, with weight decay and momentum
    too. Layers that keep statistics stay in eval mode, and no gradient is computed for tensors
    that are wholly old.

    >>> from pyg_sets import extend
    >>> old = torch.nn.Linear(2, 3)
    >>> new = extend(old, outputs=1)
    >>> with frozen(new):
    ...     new(torch.ones(2)).sum().backward()
    ...     torch.optim.SGD(new.parameters(), lr=1, weight_decay=0.5).step()
    >>> torch.equal(new.weight[:3], old.weight)
    True
    """
    blocks = new_blocks(model)
    if not blocks:
        raise ValueError("the last extend added nothing, so a frozen model has nothing to train")
    guards: dict[int, _Guard] = {}
    with ExitStack() as undo:
        for name, parameter in model.named_parameters():
            parameter.grad = None
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            if name not in blocks:
                parameter.requires_grad_(False)
            elif parameter.requires_grad and not (new := is_new(parameter, blocks[name])).all():
                guards[id(parameter)] = guard = _Guard(parameter, new.to(parameter.device))
                undo.enter_context(parameter.register_hook(guard.mask_gradient))
        for module in model.modules():
            if any(True for _ in module.buffers()) and not any(True for _ in module.children()):
                undo.enter_context(_resting(module))

        def before(optimizer: Optimizer, *_: Any) -> None:
            for guard in _guards_of(optimizer, guards):
                guard.remember()

        def after(optimizer: Optimizer, *_: Any) -> None:
            for guard in _guards_of(optimizer, guards):
                guard.restore()

        undo.enter_context(register_optimizer_step_pre_hook(before))
        undo.enter_context(register_optimizer_step_post_hook(after))
        yield


class _Guard:
    """Keeps the old entries of a tensor that also has new ones.

    Zero gradients would not do: decay and momentum move a weight without one. So the old entries
    are put back after each step. Their gradients are zeroed too, to keep them out of clipping.
    """

    def __init__(self, parameter: Tensor, new: Tensor) -> None:
        self._parameter, self._new = parameter, new
        self._before = parameter.detach()

    def mask_gradient(self, grad: Tensor) -> Tensor:
        return grad if grad.is_sparse else torch.where(self._mask(), grad, 0)

    def remember(self) -> None:
        self._before = self._parameter.detach().clone()

    def restore(self) -> None:
        values = self._parameter.detach()
        values.copy_(torch.where(self._mask(), values, self._before))

    def _mask(self) -> Tensor:
        self._new = self._new.to(self._parameter.device)  # The model may have moved since.
        return self._new


def _guards_of(optimizer: Optimizer, guards: dict[int, _Guard]) -> list[_Guard]:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return [guards[id(p)] for p in parameters if id(p) in guards]


@contextmanager
def _resting(module: nn.Module) -> Iterator[None]:
    """Keep ``module`` in eval mode, and then give it the mode that was last asked for.

    A hook would not do, as fused layers read a norm's mode without calling it.
    """
    if module in _RESTING:
        yield
        return
    asked = [module.training]
    _RESTING.add(module)
    vars(module)["train"] = partial(_train, module, asked)
    module.training = False
    try:
        yield
    finally:
        _RESTING.discard(module)
        del vars(module)["train"]
        module.train(asked[0])


def _train(module: nn.Module, asked: list[bool], mode: bool = True) -> nn.Module:
    asked[0] = mode
    # A copy that was made within the block keeps this method, but is not held.
    return type(module).train(module, mode and module not in _RESTING)
