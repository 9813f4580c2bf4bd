"""Training on Lightning, and running trained models.

:func:`train` goes from files to a run's folder; :func:`fit` trains a model that you made on a
dataset that you opened. Lightning loads only when one of those two is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyg_sets.training.evaluation import evaluate
from pyg_sets.training.inference import Predictions, embed, predict, schema_of
from pyg_sets.training.losses import cross_entropy, squared_error, task_loss
from pyg_sets.training.recipe import Recipe, make_optimizer

if TYPE_CHECKING:
    from pyg_sets.training.fitting import FitResult, fit
    from pyg_sets.training.runs import Run, train

__all__ = [
    "FitResult",
    "Predictions",
    "Recipe",
    "Run",
    "cross_entropy",
    "embed",
    "evaluate",
    "fit",
    "make_optimizer",
    "predict",
    "schema_of",
    "squared_error",
    "task_loss",
    "train",
]

_HOMES = {"FitResult": "fitting", "fit": "fitting", "Run": "runs", "train": "runs"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
