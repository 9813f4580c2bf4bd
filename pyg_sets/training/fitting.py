"""Training a model that exists on a dataset that exists."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.optim import Optimizer
from torch_geometric.data import Batch

from pyg_sets.datasets import SetDataset
from pyg_sets.models import HierarchicalModel, SetModel
from pyg_sets.training.batches import BatchPlan, fetch, layout_of
from pyg_sets.training.checkpoints import (
    Checkpoints,
    SafeCheckpointIO,
    check_same_run,
    identify,
    interruptible,
    saved_run,
)
from pyg_sets.training.devices import is_first_process, pick_device, placement
from pyg_sets.training.inference import schema_of
from pyg_sets.training.module import Loss, SetTraining
from pyg_sets.training.recipe import Recipe, for_model, make_optimizer
from pyg_sets.training.schedule import NormMomentum, ProgressBar, Schedule
from pyg_sets.transforms import Augment

_FEWEST_POINTS = 256


@dataclass(frozen=True)
class FitResult:
    """What :func:`fit` did.

    Attributes:
        history: For each epoch: ``epoch``, ``step``, ``seconds``, ``loss`` and the ``val_`` scores.
        recipe: The recipe, with the seed and the other defaults that were chosen.
        optimizer: The optimiser with its state, at its peak learning rate again.
    """

    history: list[dict[str, float]]
    recipe: Recipe
    optimizer: Optimizer


def fit(
    model: SetModel,
    train: Any,
    val: Any = None,
    *,
    loss: Loss | None = None,
    optimizer: Optimizer | None = None,
    augment: Callable[[Batch], Batch] | bool = True,
    callbacks: Sequence[Callback] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    device: torch.device | str = "auto",
    processes: int | None = None,
    workers: int = 0,
    progress: bool = True,
    trainer_options: Mapping[str, Any] | None = None,
    **recipe_options: Any,
) -> FitResult:
    """Train ``model`` in place. It ends in eval mode, on the device that it came from.

    Args:
        model: A new or a trained model. It records the schema of a ``SetDataset``.
        train: A ``SetDataset``, any PyG dataset, or a list of ``Data``. Integer ``y`` are classes
            and floating-point ``y`` are regression targets; negative and NaN ones are left out.
        val: Data to score after each epoch. It never changes the weights.
        loss: ``loss(model, batch)`` in place of :func:`task_loss`.
        optimizer: In place of :func:`make_optimizer`. Its learning rates are the schedule's peaks.
        augment: A function of a whole batch, run on the device. ``True`` stretches clouds
            that are to be classified; ``False`` changes nothing.
        callbacks: Lightning callbacks. They can monitor ``loss`` and the ``val_`` scores.
        checkpoint: A file that keeps the state of the run.
        resume: Go on from ``checkpoint``, if it has been written.
        device: ``"auto"`` takes a CUDA card where there is one.
        processes: How many cards or CPU processes to use. ``torchrun`` sets it.
        workers: Loader processes, for datasets with slow transforms.
        progress: Show a progress bar.
        trainer_options: More arguments for Lightning's ``Trainer``, such as ``precision``.
        **recipe_options: The fields of :class:`Recipe`, such as ``epochs`` or ``minutes``.

    Raises:
        FloatingPointError: The loss or the weights stopped being finite. The checkpoint is kept.
        KeyboardInterrupt: Ctrl-C or SIGTERM came. The checkpoint has the step that it ended.
    """
    if not isinstance(model, SetModel):
        raise TypeError(f"expected a pyg_sets.models.SetModel, got {type(model).__name__}")
    if resume and checkpoint is None:
        raise ValueError("resume needs the checkpoint to go on from")
    if train is None or len(train) == 0:
        raise ValueError("expected at least one set to train on, got none")
    recipe, device = Recipe(**recipe_options), pick_device(device)
    options = placement(device, processes)
    sample = fetch(train, np.unique(np.linspace(0, len(train) - 1, 16).astype(int)))
    recipe = for_model(recipe, model)
    if recipe.subsample is None:
        recipe = replace(recipe, subsample=_default_subsample(model, sample))
    transform = default_augment(train) if augment is True else augment or None
    if optimizer is None:
        # Under mixed precision, Lightning cannot clip the gradients of a fused optimiser.
        clipped = (trainer_options or {}).get("gradient_clip_val")
        optimizer = make_optimizer(model, recipe, fused=not clipped)

    plan = BatchPlan(train, recipe.batch_size, 0, processes=_count(options))
    identity = asdict(recipe) | identify(model, train, transform) | {"processes": plan.processes}
    path, saved = None if checkpoint is None else Path(checkpoint).absolute(), None
    if path is not None and path.exists():
        if resume:
            saved = saved_run(path)
            check_same_run(path, saved["identity"], identity)
        elif is_first_process():
            raise FileExistsError(f"{path} exists: pass resume=True to go on from it, or delete it")
    if isinstance(train, SetDataset):
        _check_channels(model, train)
        model.metadata["schema"] = train.trained_schema(schema_of(model)).to_dict()
    elif "y" in sample and sample.y.is_floating_point():
        model.metadata["task"] = "regression"

    seed = int(torch.randint(2**31, ())) if recipe.seed is None else recipe.seed
    schedule = Schedule(recipe, seed, optimizer, plan.steps_per_epoch)
    val = None if val is None or len(val) == 0 else val
    module = SetTraining(model, plan, val, schedule, optimizer, loss, transform, workers)
    norms = NormMomentum(model, schedule)
    options |= {
        "max_epochs": recipe.epochs or -1,
        "callbacks": [
            schedule,
            norms,
            module.watch,
            *callbacks,
            *([ProgressBar(schedule)] if progress else []),
            Checkpoints(path, identity, schedule, module.watch),
        ],
        "plugins": [SafeCheckpointIO()],
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        **(trainer_options or {}),
    }
    if saved is not None and saved["finished"]:
        options["limit_train_batches"] = 0  # Only restore.

    home = next(model.parameters()).device
    cards = range(torch.cuda.device_count()) if device.type == "cuda" else ()
    try:
        with interruptible(), _quiet_lightning(), torch.random.fork_rng(devices=cards):
            Trainer(**options).fit(module.train(), ckpt_path=saved and path, weights_only=True)  # type: ignore[arg-type]
    finally:
        schedule.scale_lr(1)
        norms.restore()
        model.zero_grad()
        model.to(home).eval()
    if schedule.signalled and plan.processes == 1:  # After the last step.
        raise KeyboardInterrupt
    return FitResult(schedule.history, replace(recipe, seed=schedule.seed), optimizer)


def _count(options: Mapping[str, Any]) -> int:
    return options["num_nodes"] * (options["devices"] if options["strategy"] == "ddp" else 1)


def _classifies_clouds(sample: Batch) -> bool:
    return "pos" in sample and "y" in sample and not sample.y.is_floating_point()


def _default_subsample(model: SetModel, sample: Batch) -> int:
    # Balls and sums depend on the density of points, so those models see whole clouds.
    sums = "sum" in str(list(model.options.values()))  # Also in "logsumexp".
    if isinstance(model, HierarchicalModel) or sums:
        return 0
    if not (model.level == "set" and _classifies_clouds(sample)):
        return 0
    return max(_FEWEST_POINTS, int(np.median(layout_of(sample).host_sizes)) // 4)


def default_augment(train: Any, rotate: float = 0) -> Augment | None:
    """Stretch clouds that are to be classified, and turn any by up to ``rotate``."""
    schema = train.schema if isinstance(train, SetDataset) else None
    axis = schema.up_axis if schema else 2
    # A regression target, or the class of a cloud that kept its size, may be that very size.
    if _classifies_clouds(fetch(train, [0])) and (schema is None or schema.normalize == "set"):
        return Augment(rotate=rotate, axis=axis)
    return Augment(scale=None, rotate=rotate, axis=axis) if rotate else None


def _check_channels(model: SetModel, train: SetDataset) -> None:
    schema = train.schema
    wanted = {
        "in_channels": schema.in_channels,
        "out_channels": schema.out_channels,
        "level": "element" if schema.task == "element" else "set",
    }
    for name, value in wanted.items():
        if (found := getattr(model, name)) != value:
            raise ValueError(f"the data needs a model with {name}={value!r}, got {found!r}")


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Without Lightning's banners, and its advice on loaders that are not used here."""
    names = ("lightning.pytorch", "lightning.fabric")
    levels = {name: logging.getLogger(name).level for name in names}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=PossibleUserWarning)
            warnings.filterwarnings("ignore", module=r"lightning\.pytorch\.utilities\._pytree")
            for name in names:
                logging.getLogger(name).setLevel(logging.WARNING)
            yield
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
