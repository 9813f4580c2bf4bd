"""One run: train a variant on a task, and score it."""

import copy
import time
from functools import lru_cache

import torch
from torch_geometric.data import Batch

from benchmarks.study.contenders import build, parameters
from benchmarks.study.plan import LARGER, SCALES, Variant
from benchmarks.study.problems import PROBLEMS
from pyg_sets.data import element_features
from pyg_sets.training.recipe import Recipe, lr_factor, make_optimizer
from pyg_sets.transforms import Normalize

OPTIMIZERS = {
    "AdamW": lambda model, lr: make_optimizer(model, Recipe(lr=lr)),
    "Adam": lambda model, lr: torch.optim.Adam(model.parameters(), lr, fused=True),
    "Adamax": lambda model, lr: torch.optim.Adamax(model.parameters(), lr, foreach=True),
}


def scaled(data: Batch, factor: float) -> Batch:
    data = copy.copy(data)
    data.pos = factor * data.pos
    return data


@lru_cache(maxsize=3)
def draw(task: str, seed: int, steps: int, sets: int) -> dict[str, list[Batch]]:
    """The batches of a run, by their use. Each use has its own seed of the generator."""
    problem = PROBLEMS[task]
    data = {
        "train": problem.batches(steps, problem.batch_size, 4 * seed),
        "validation": problem.batches(1, sets, 4 * seed + 1),
        "test": problem.batches(1, sets, 4 * seed + 2),
        "larger": problem.batches(1, max(sets // LARGER, 1), 4 * seed + 3, LARGER),
    }
    if task == "outlines":
        data |= {name: [scaled(data["test"][0], factor)] for name, factor in SCALES.items()}
    return data


def trial(
    task: str, variant: Variant, lr: float, seed: int, steps: int, sets: int
) -> dict[str, float]:
    """The scores after the last step, the model's size, and the CPU time of its training."""
    problem, data = PROBLEMS[task], dict(draw(task, seed, steps, sets))
    if variant.normalize:
        data = {use: list(map(Normalize(), batches)) for use, batches in data.items()}
    train = data.pop("train")
    channels = element_features(train[0]).size(1), problem.out_channels
    torch.manual_seed(seed)
    model = build(variant.model, *channels, level=problem.level, **variant.options)
    problem.loss(model(train[0]), train[0]).backward()  # Kernels load before the clock starts.
    optimizer = OPTIMIZERS[variant.optimizer](model, lr)

    start = time.process_time()
    for step, batch in enumerate(train):
        for group in optimizer.param_groups:
            group["lr"] = lr * lr_factor(step / steps)
        optimizer.zero_grad()
        problem.loss(model(batch), batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
    result = {"parameters": parameters(model), "seconds": round(time.process_time() - start, 2)}

    model.eval()
    with torch.no_grad():
        for use, (batch,) in data.items():
            result[use] = float(f"{problem.score(model(batch), batch):.4g}")
    return result
