"""The ``LightningModule`` that trains any of the package's models."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torch_geometric.data import Batch

from pyg_sets.capture import Captured
from pyg_sets.models import SetModel
from pyg_sets.training.batches import INPUT_KEYS, BatchPlan, item_names, move, resident
from pyg_sets.training.evaluation import evaluate
from pyg_sets.training.losses import check_labels, task_loss
from pyg_sets.training.schedule import LossWatch, Schedule
from pyg_sets.transforms import RandomPoints

Loss = Callable[[Any, Batch], Tensor]

# The end of a run is on whole sets, so that batch norm's statistics settle on them.
_WHOLE_SHARE = 0.15
_WHOLE_STEPS = 40
# The modules of these packages do the same on every call, so a recording can stand for them.
_REPEATABLE = ("pyg_sets.", "torch.nn.modules.", "torch_geometric.nn.aggr.")


class SetTraining(LightningModule):
    """One run. Callbacks find the network as ``model`` and the run's progress as ``schedule``."""

    def __init__(
        self,
        model: SetModel,
        plan: BatchPlan,
        val: Any,
        schedule: Schedule,
        optimizer: Optimizer,
        loss: Loss | None,
        augment: Callable[[Batch], Batch] | None,
        workers: int,
    ) -> None:
        super().__init__()
        self.model = model
        self.schedule = schedule
        self.watch = LossWatch(schedule, self._explain)
        self._plan, self._val, self._workers = plan, val, workers
        self._optimizer = optimizer
        self._own_loss = loss is not None
        if loss is None:
            loss = partial(task_loss, label_smoothing=schedule.recipe.label_smoothing)
        # In a tuple, so that a loss that is a module, such as a teacher, stays out of the state.
        self._functions = loss, augment
        self._captured: Captured | None = None
        self._input_dtype = next(model.parameters()).dtype
        recipe = schedule.recipe
        self._subsample = RandomPoints(recipe.subsample) if recipe.subsample else None
        self._whole_from = 1 - _WHOLE_SHARE
        if recipe.epochs is not None:
            steps = recipe.epochs * plan.steps_per_epoch
            self._whole_from = min(self._whole_from, 1 - _WHOLE_STEPS / steps)

    def configure_optimizers(self) -> Optimizer:
        return self._optimizer

    def on_train_start(self) -> None:
        known = all(type(part).__module__.startswith(_REPEATABLE) for part in self.model.modules())
        if known and not self._own_loss and self.trainer.world_size == 1:
            self._captured = Captured(self.model, self._functions[0])

    def train_dataloader(self) -> "_Epochs":
        self._plan.rank, self._plan.seed = self.global_rank, self.schedule.seed
        if not self._workers:
            self._plan.dataset = resident(self._plan.dataset, self.device)
        self._val = resident(self._val, self.device)
        return _Epochs(self._plan, self.schedule, self._workers)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if device.type != "cpu" and not self._own_loss:
            check_labels(self.model, batch)  # On a card, a class id out of range only crashes.
        return move(batch, device, self._input_dtype)

    def training_step(self, batch: Batch) -> Tensor:
        loss, augment = self._functions
        if self._subsample is not None and self.schedule.fraction < self._whole_from:
            batch = self._subsample.forward(batch)
        batch = batch if augment is None else augment(batch)
        return loss(self.model, batch) if self._captured is None else self._captured(batch)

    def on_train_epoch_end(self) -> None:
        schedule = self.schedule
        scores = {"loss": self.watch.end_epoch(self.trainer)}
        if self._val is not None:
            self.watch.check(self.trainer, weights=True)
            self.share_buffers()
            found = evaluate(self.model, self._val)
            scores |= {f"val_{name}": v for name, v in found.items() if isinstance(v, float)}
        self.log_dict(scores, batch_size=1)
        place = {
            "epoch": self.current_epoch + 1,
            "step": schedule.step,
            "seconds": schedule.seconds,
        }
        schedule.history.append(place | scores)

    def on_train_end(self) -> None:
        self._captured = None
        self.share_buffers()

    def share_buffers(self) -> None:
        """Give every process the first one's running statistics: each last updated its own."""
        if self.trainer.world_size > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, src=0)

    def _explain(self, step: int) -> str:
        """Why the loss of ``step`` may not have been finite."""
        plan, peak = self._plan, self.schedule.peak_lr
        for rank in range(plan.processes):
            for index in plan.indices(step, rank):
                item = plan.fetch(step, [index])
                broken = [
                    key for key in INPUT_KEYS if key in item and not item[key].isfinite().all()
                ]
                broken += ["y"] if "y" in item and item.y.isinf().any() else []
                if broken:
                    name = item_names(plan.dataset)[index]
                    return f"training set {name} has NaN or infinity in {broken[0]}"
        return (
            f"the batch is finite, so training diverged: try an lr below {peak:g}, "
            "or inputs on a smaller scale"
        )


class _Epochs:
    """Each pass goes from the run's present step to the end of that epoch."""

    def __init__(self, plan: BatchPlan, schedule: Schedule, workers: int) -> None:
        self._plan, self._schedule, self._workers = plan, schedule, workers

    def __len__(self) -> int:
        return self._plan.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        yield from self._plan.rest_of_epoch(self._schedule.step, self._workers)
