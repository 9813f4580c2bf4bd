"""The settings that decide a run's result, and the optimiser and schedule that follow from them."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch.nn import Module

DEFAULT_EPOCHS = 100
_WARM_UP = 0.03


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. :func:`fit` and :func:`train` take each field as a keyword.

    Attributes:
        epochs: Passes over the training data; 100 without ``minutes``.
        minutes: A budget of training time in place of ``epochs``. The schedule fits it.
        batch_size: The most sets in one step of one process.
        lr: The peak learning rate.
        weight_decay: AdamW's decay of matrices. Biases and norms have none.
        label_smoothing: The share of each label that is spread over all classes.
        subsample: Train on this many random elements of each set, and on whole sets for the last
            15% of the run. 0 turns it off. By default, flat models that classify clouds take a
            quarter of the usual cloud, and at least 256 points.
        seed: Fixes the order, augmentation and dropout. By default it is drawn from torch.
    """

    epochs: int | None = None
    minutes: float | None = None
    batch_size: int = 32
    lr: float = 2e-3
    weight_decay: float = 0.05
    label_smoothing: float = 0.2
    subsample: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.minutes is not None:
            raise ValueError("give epochs or minutes, not both")
        if self.epochs is None and self.minutes is None:
            object.__setattr__(self, "epochs", DEFAULT_EPOCHS)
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
            if value is None and name in ("epochs", "minutes", "subsample", "seed"):
                continue
            if isinstance(value, bool) or not (isinstance(value, kind) and allowed(value)):
                raise ValueError(f"{name} must be {expected}, got {value!r}")
            # NumPy's numbers would not go into JSON or a checkpoint.
            object.__setattr__(self, name, (int if kind is Integral else float)(str(value)))


def make_optimizer(model: Module, recipe: Recipe, *, fused: bool = True) -> torch.optim.AdamW:
    """The default optimiser, over the parameters that require a gradient."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("the model has no parameter that requires a gradient: nothing to train")
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=recipe.lr, fused=fused)


def lr_factor(fraction: float) -> float:
    """A short linear warm-up, then a cosine that reaches 0 as ``fraction`` of the run reaches 1.

    >>> [round(lr_factor(fraction), 2) for fraction in (0, 0.03, 0.5, 1)]
    [0.1, 1.0, 0.5, 0.0]
    """
    return min(1.0, 0.1 + 0.9 * fraction / _WARM_UP) * (1 + math.cos(math.pi * fraction)) / 2
