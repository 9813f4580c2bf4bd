"""Generated tasks, each of which asks one thing of a set network."""

from pyg_sets.datasets.tasks.base import GeneratedTask
from pyg_sets.datasets.tasks.densities import (
    DistributionFamilies,
    GaussianMixtures,
    mixture_log_likelihood,
)
from pyg_sets.datasets.tasks.puzzles import Maximum, OddOneOut, Outlines, RelationalQuestions

__all__ = [
    "DistributionFamilies",
    "GaussianMixtures",
    "GeneratedTask",
    "Maximum",
    "OddOneOut",
    "Outlines",
    "RelationalQuestions",
    "mixture_log_likelihood",
]
