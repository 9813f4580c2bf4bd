"""The generated tasks as the study poses them: their sizes, steps, losses and scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Batch

from pyg_sets import ops
from pyg_sets.datasets import tasks

Measure = Callable[[Tensor, Batch], Tensor]


def cross_entropy(out: Tensor, data: Batch) -> Tensor:
    return functional.cross_entropy(out, data.y)


def percent_right(out: Tensor, data: Batch) -> Tensor:
    return 100 * (out.argmax(1) == data.y).float().mean()


def absolute_error(out: Tensor, data: Batch) -> Tensor:
    return functional.l1_loss(50 * (out + 1), data.y)


def odd_cross_entropy(out: Tensor, data: Batch) -> Tensor:
    """Over each set's elements, since exactly one of them is odd."""
    return ops.pool(out, ptr=data.ptr, reduce="logsumexp").mean() - out[data.y == 1].mean()


def percent_found(out: Tensor, data: Batch) -> Tensor:
    _, winners = ops.pool(out, ptr=data.ptr, return_winners=True)
    return 100 * data.y[winners].float().mean()


def surprise(out: Tensor, data: Batch) -> Tensor:
    """The negative log-likelihood per point of the mixtures that the rows of ``out`` describe."""
    logits, means, stds = out.unflatten(1, (-1, 5)).split([1, 2, 2], dim=2)
    mixture = {"logits": logits[..., 0], "means": 2 * means, "stds": stds.exp() + 0.01}
    return -tasks.mixture_log_likelihood(data.pos, ptr=data.ptr, **mixture).mean()


def centred(data: Batch) -> Batch:
    data.x = data.x / 50 - 1
    return data


def marked(data: Batch) -> Batch:
    """Give each object its shape, the kind of question, and whether it is the named one.

    Some models would pass a ``condition`` to their head alone, and matching the colours takes
    more steps than the study has.
    """
    question, colours = data.condition[data.batch], tasks.RelationalQuestions.colours
    named = (data.x * question)[:, :colours].sum(1, keepdim=True)
    data.x = torch.cat([data.x[:, colours:], question[:, colours:], named], dim=1)
    return data


@dataclass(frozen=True)
class Problem:
    """A task with its budget. ``score`` is a percentage unless it is the loss itself."""

    task: Callable[..., tasks.GeneratedTask]
    sizes: tuple[int, int]
    steps: int
    out_channels: int
    loss: Measure = cross_entropy
    score: Measure = percent_right
    prepare: Callable[[Batch], Batch] = lambda data: data
    level: str = "set"
    batch_size: int = 32
    unit: str = "accuracy, %"

    @property
    def is_error(self) -> bool:
        return self.score is self.loss

    def batches(self, count: int, size: int, seed: int, times: int = 1) -> list[Batch]:
        """``count`` batches of ``size`` different sets, each ``times`` as large as in training."""
        low, high = self.sizes
        task = self.task(count * size, sizes=(times * low, times * high), seed=seed)
        return [self.prepare(task.batch(range(i * size, (i + 1) * size))) for i in range(count)]


_outlines = Problem(partial(tasks.Outlines, scale=(0.5, 1)), (15, 24), 500, 3)
PROBLEMS = {
    "outlines": _outlines,
    "maximum": Problem(
        tasks.Maximum,
        (1, 10),
        300,
        1,
        absolute_error,
        absolute_error,
        centred,
        unit="mean absolute error",
    ),
    "families": Problem(tasks.DistributionFamilies, (16, 32), 600, 4),
    "odd one": Problem(
        tasks.OddOneOut,
        (8, 16),
        600,
        1,
        odd_cross_entropy,
        percent_found,
        level="element",
        unit="found, %",
    ),
    "questions": Problem(tasks.RelationalQuestions, (6, 6), 1200, 2, prepare=marked, batch_size=64),
    "mixtures": Problem(
        tasks.GaussianMixtures,
        (16, 32),
        600,
        20,
        surprise,
        surprise,
        unit="−log-likelihood per point",
    ),
    "any scale": replace(_outlines, task=partial(tasks.Outlines, scale=(1e-3, 1e3))),
}
