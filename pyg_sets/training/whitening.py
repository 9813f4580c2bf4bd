"""An optimiser that evens out the directions of each weight matrix's update."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

_MOMENTUM = 0.95
_REFRESH = 20
_GRAM_RATE = 0.3
_DAMPING = 1e-3
# The usual size of an entry of AdamW's update, so that one learning rate serves both rules.
_UPDATE_SIZE = 0.2


class WhitenedAdamW(Optimizer):
    r"""AdamW, except in groups with ``whiten=True``, which must hold matrices.

    .. math:: W \leftarrow (1 - \eta \lambda) W - \eta \, c \, (U U^T)^{-1/2} U

    :math:`U` is the gradient with Nesterov momentum, turned so that its shorter side comes first,
    and :math:`c` gives the update's entries a root mean square of 0.2. This is the direction of
    Muon (Jordan et al., 2024). As in Shampoo (Gupta et al., 2018) the root comes from a running
    mean, and here only every 20 steps, so that the other steps cost one product for each matrix.

    >>> layer = torch.nn.Linear(4, 3)
    >>> groups = [{"params": [layer.weight], "whiten": True}, {"params": [layer.bias]}]
    >>> optimizer = WhitenedAdamW(groups, lr=0.01)
    >>> layer(torch.randn(8, 4)).square().mean().backward()
    >>> optimizer.step()
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0) -> None:
        # `fused` has torch load each step count onto its parameter's device.
        defaults = {"lr": lr, "weight_decay": weight_decay, "whiten": False, "fused": True}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if param_group["whiten"]:
            param_group["fused"] = False

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            moving = [p for p in group["params"] if p.grad is not None]
            for weight in moving if group["whiten"] else ():
                self._whitened_step(weight, group["lr"], group["weight_decay"])
            if moving and not group["whiten"]:
                self._adam_step(moving, group["lr"], group["weight_decay"])
        return loss

    def _adam_step(self, parameters: list[Any], lr: float, decay: float) -> None:
        for p in parameters:
            if not self.state[p]:
                moments = {key: torch.zeros_like(p) for key in ("exp_avg", "exp_avg_sq")}
                self.state[p] = moments | {"step": p.new_zeros((), dtype=torch.float32)}
        means, squares, steps = (
            [self.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            parameters, [p.grad for p in parameters], means, squares, [], steps, fused=True,
            amsgrad=False, beta1=0.9, beta2=0.999, lr=lr, weight_decay=decay, eps=1e-8,
            maximize=False,
        )  # fmt: skip

    def _whitened_step(self, weight: Any, lr: float, decay: float) -> None:
        if weight.dim() != 2:
            raise ValueError(f"only matrices can be whitened, got shape {list(weight.shape)}")
        state = self.state[weight]
        if not state:
            state.update(step=0, momentum_buffer=torch.zeros_like(weight))
        state["step"] += 1
        momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - _MOMENTUM)
        update, tall = weight.grad.lerp(momentum, _MOMENTUM), weight.size(0) > weight.size(1)
        if "gram" not in state or state["step"] < 5 or state["step"] % _REFRESH == 0:
            gram = _unit(update.T @ update if tall else update @ update.T, torch.trace)
            state["gram"] = state.get("gram", gram).lerp(gram, _GRAM_RATE)
            state["whitener"] = _inverse_root(state["gram"])
        update = update @ state["whitener"] if tall else state["whitener"] @ update
        size = _UPDATE_SIZE * weight.numel() ** 0.5
        weight.mul_(1 - lr * decay).add_(_unit(update, torch.linalg.norm), alpha=-lr * size)


def _unit(x: Tensor, size: Callable[[Tensor], Tensor]) -> Tensor:
    return x.div_(size(x).clamp(min=torch.finfo(x.dtype).tiny ** 0.5))


def _inverse_root(gram: Tensor) -> Tensor:
    # A NaN still reaches the weights through the update, where training reports it.
    wide = gram.nan_to_num(0, 0, 0).cpu().double()
    # In float32, or undamped, the solver can fail on a matrix of low rank.
    wide = wide + torch.eye(len(wide), dtype=wide.dtype, device="cpu") * (_DAMPING / len(wide))
    values, vectors = torch.linalg.eigh(wide)
    vectors = (vectors * values.clamp(min=_DAMPING / len(wide)) ** -0.25).to(gram.dtype)
    return (vectors @ vectors.T).to(gram.device)
