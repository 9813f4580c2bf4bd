"""The settings that decide a run's result, and the optimiser and schedule that follow from them."""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch.nn import Module

from pyg_sets.models import PointNet2Lite, SetModel
from pyg_sets.training.whitening import WhitenedAdamW

DEFAULT_EPOCHS = 100
DEFAULT_LR, WHITENED_LR = 2e-3, 6e-3
DEFAULT_DECAY, WHITENED_DECAY = 0.05, 0.2
_WARM_UP = 0.03
# The shorter side of a matrix that is worth whitening.
_WHITENED_SIDES = range(16, 1025)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. :func:`fit` and :func:`train` take each field as a keyword.

    Attributes:
        epochs: Passes over the training data; 100 without ``minutes``.
        minutes: A budget of training time in place of ``epochs``. The schedule fits it.
        batch_size: The most sets in one step of one process.
        whiten: Train hidden matrices with :class:`WhitenedAdamW`'s rule, which needs fewer steps.
            By default only ``pointnet2_lite`` does.
        lr: The peak learning rate: by default 0.002, or 0.006 with ``whiten``.
        weight_decay: The decay of matrices: by default 0.05, or 0.2 with ``whiten``. Biases and
            norms have none.
        label_smoothing: The share of each label that is spread over all classes.
        subsample: Train on this many random elements of each set, and on whole sets for the last
            15% of the run. 0 turns it off. By default, flat models that classify clouds take a
            quarter of the usual cloud, and at least 256 points.
        seed: Fixes the order, augmentation and dropout. By default it is drawn from torch.
    """

    epochs: int | None = None
    minutes: float | None = None
    batch_size: int = 32
    whiten: bool | None = None
    lr: float | None = None
    weight_decay: float | None = None
    label_smoothing: float = 0.2
    subsample: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.minutes is not None:
            raise ValueError("give epochs or minutes, not both")
        if self.epochs is None and self.minutes is None:
            object.__setattr__(self, "epochs", DEFAULT_EPOCHS)
        if not isinstance(self.whiten, bool | None):
            raise ValueError(f"whiten must be True or False, got {self.whiten!r}")
        rules = [
            ("epochs", Integral, lambda v: v >= 1, "a whole number of 1 or more"),
            ("minutes", Real, lambda v: 0 < v < math.inf, "a number above 0"),
            ("batch_size", Integral, lambda v: v >= 1, "a whole number of 1 or more"),
            ("lr", Real, lambda v: 0 < v < math.inf, "a number above 0"),
            ("weight_decay", Real, lambda v: 0 <= v < math.inf, "a number of 0 or more"),
            ("label_smoothing", Real, lambda v: 0 <= v < 1, "at least 0 and below 1"),
            ("subsample", Integral, lambda v: v >= 0, "a whole number of 0 or more"),
            ("seed", Integral, lambda v: 0 <= v < 2**63, "a whole number from 0 to 2**63 - 1"),
        ]
        for name, kind, allowed, expected in rules:
            value = getattr(self, name)
            if value is None and getattr(Recipe, name) is None:
                continue
            if isinstance(value, bool) or not (isinstance(value, kind) and allowed(value)):
                raise ValueError(f"{name} must be {expected}, got {value!r}")
            # NumPy's numbers would not go into JSON or a checkpoint.
            object.__setattr__(self, name, (int if kind is Integral else float)(str(value)))


def for_model(recipe: Recipe, model: Module) -> Recipe:
    """``recipe`` with the ``whiten``, ``lr`` and ``weight_decay`` that it left to the model."""
    whiten = isinstance(model, PointNet2Lite) if recipe.whiten is None else recipe.whiten
    lr, decay = (WHITENED_LR, WHITENED_DECAY) if whiten else (DEFAULT_LR, DEFAULT_DECAY)
    decay = decay if recipe.weight_decay is None else recipe.weight_decay
    return replace(recipe, whiten=whiten, lr=recipe.lr or lr, weight_decay=decay)


def make_optimizer(model: Module, recipe: Recipe, *, fused: bool = True) -> torch.optim.Optimizer:
    """The default optimiser, over the parameters that require a gradient."""
    recipe = for_model(recipe, model)
    assert recipe.lr is not None
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("the model has no parameter that requires a gradient: nothing to train")
    output = model.fused("head")[-1].linear.weight if isinstance(model, SetModel) else None
    hidden = [p for p in trained if recipe.whiten and p.dim() == 2 and p is not output]
    whitened = dict.fromkeys(p for p in hidden if min(p.shape) in _WHITENED_SIDES)
    decay = {"weight_decay": recipe.weight_decay}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.dim() > 1 and p not in whitened], **decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if recipe.whiten:
        return WhitenedAdamW([*groups, {"params": [*whitened], "whiten": True, **decay}], recipe.lr)
    return torch.optim.AdamW(groups, lr=recipe.lr, fused=fused)


def lr_factor(fraction: float) -> float:
    """A short linear warm-up, then a cosine that reaches 0 as ``fraction`` of the run reaches 1.

    >>> [round(lr_factor(fraction), 2) for fraction in (0, 0.03, 0.5, 1)]
    [0.1, 1.0, 0.5, 0.0]
    """
    return min(1.0, 0.1 + 0.9 * fraction / _WARM_UP) * (1 + math.cos(math.pi * fraction)) / 2
