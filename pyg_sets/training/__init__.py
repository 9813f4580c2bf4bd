"""Training on Lightning, and running trained models.

:func:`train` goes from files to a run's folder; :func:`fit` trains a model that you made on a
dataset that you opened. :func:`train_grown` and :func:`fit_grown` do the same for a trained model
that gains classes or columns. Lightning loads only when it is needed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyg_sets.training.evaluation import evaluate
from pyg_sets.training.inference import Predictions, embed, predict, schema_of
from pyg_sets.training.losses import cross_entropy, squared_error, task_loss
from pyg_sets.training.recipe import Recipe, make_optimizer

if TYPE_CHECKING:
    from pyg_sets.training.fitting import FitResult, fit
    from pyg_sets.training.growth import fit_grown, grow_for, old_and_new_scores
    from pyg_sets.training.growth_runs import GrowthRun, train_grown
    from pyg_sets.training.runs import Run, train
from pyg_sets.training.whitening import WhitenedAdamW

__all__ = [
    "FitResult",
    "GrowthRun",
    "Predictions",
    "Recipe",
    "Run",
    "WhitenedAdamW",
    "cross_entropy",
    "embed",
    "evaluate",
    "fit",
    "fit_grown",
    "grow_for",
    "make_optimizer",
    "old_and_new_scores",
    "predict",
    "schema_of",
    "squared_error",
    "task_loss",
    "train",
    "train_grown",
]

_HOMES = {
    **dict.fromkeys(("FitResult", "fit"), "fitting"),
    **dict.fromkeys(("Run", "train"), "runs"),
    **dict.fromkeys(("fit_grown", "grow_for", "old_and_new_scores"), "growth"),
    **dict.fromkeys(("GrowthRun", "train_grown"), "growth_runs"),
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
