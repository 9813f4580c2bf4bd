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
            if moving:
                rule = self._whitened_step if group["whiten"] else self._adam_step
                rule(moving, group["lr"], group["weight_decay"])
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

    def _whitened_step(self, weights: list[Any], lr: float, decay: float) -> None:
        for weight in weights:
            if weight.dim() != 2:
                raise ValueError(f"only matrices can be whitened, got shape {list(weight.shape)}")
            if not self.state[weight]:
                self.state[weight].update(step=0, momentum_buffer=torch.zeros_like(weight))
        states, grads = [self.state[w] for w in weights], [w.grad for w in weights]
        momenta = [state["momentum_buffer"] for state in states]
        torch._foreach_lerp_(momenta, grads, 1 - _MOMENTUM)
        updates = [*map(_whitened, torch._foreach_lerp(grads, momenta, _MOMENTUM), states)]
        norms = torch._foreach_norm(updates)
        torch._foreach_clamp_min_(norms, [_least(update) for update in updates])
        torch._foreach_div_(norms, [_UPDATE_SIZE * weight.numel() ** 0.5 for weight in weights])
        torch._foreach_div_(updates, norms)
        torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_add_(weights, updates, alpha=-lr)


def _whitened(update: Tensor, state: dict[str, Any]) -> Tensor:
    state["step"] += 1
    tall = update.size(0) > update.size(1)
    if "gram" not in state or state["step"] < 5 or state["step"] % _REFRESH == 0:
        # The iteration needs a matrix that rounding has not made indefinite.
        iterates = update.is_cuda and update.element_size() >= 4
        side = (update.T if tall else update).to(torch.float64 if iterates else update.dtype)
        gram = side @ side.T
        gram = gram.div_(gram.trace().clamp(min=_least(update))).to(update.dtype)
        state["gram"] = state.get("gram", gram).lerp(gram, _GRAM_RATE)
        state["whitener"] = (_iterated_root if iterates else _inverse_root)(state["gram"])
    return update @ state["whitener"] if tall else state["whitener"] @ update


def _least(x: Tensor) -> float:
    return torch.finfo(x.dtype).tiny ** 0.5


def _iterated_root(gram: Tensor) -> Tensor:
    """:func:`_inverse_root` by products alone, which never wait for the device.

    It is the coupled Newton–Schulz iteration, with each step stretched for the interval that
    holds the spectrum (Chen and Chow, 2014).
    """
    damping, bound = _DAMPING / len(gram), 1.01
    identity = inverse = torch.eye(len(gram), dtype=torch.float64, device=gram.device)
    root, low = gram.double().add(identity, alpha=damping) / bound, (damping / 2) ** 0.5
    while low < 1 - 1e-5:
        stretch = (3 / (1 + low + low**2)) ** 0.5
        linear, cubic = 1.5 * stretch, -0.5 * stretch**3
        step = identity.addmm(inverse, root, beta=linear, alpha=cubic)
        root, inverse, low = root @ step, step @ inverse, linear * low + cubic * low**3
    return (inverse * bound**-0.5).to(gram.dtype)


def _inverse_root(gram: Tensor) -> Tensor:
    # A NaN still reaches the weights through the update, where training reports it.
    wide = gram.nan_to_num(0, 0, 0).cpu().double()
    # In float32, or undamped, the solver can fail on a matrix of low rank.
    wide = wide + torch.eye(len(wide), dtype=wide.dtype, device="cpu") * (_DAMPING / len(wide))
    values, vectors = torch.linalg.eigh(wide)
    vectors = (vectors * values.clamp(min=_DAMPING / len(wide)) ** -0.25).to(gram.dtype)
    return (vectors @ vectors.T).to(gram.device)
