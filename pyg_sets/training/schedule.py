"""Callbacks that follow a run: how far it is, whether its loss is finite, and the progress bar."""

import math
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, distributed
from torch.nn import BatchNorm1d, Module
from torch.optim import Optimizer
from tqdm.auto import tqdm

from pyg_sets.training.batches import mix
from pyg_sets.training.recipe import Recipe, lr_factor

# Reading a loss waits for the device, so on a GPU losses are read in groups, between steps.
_STEPS_BETWEEN_READS = 50
# Running statistics forget a batch within about this share of the run.
_NORM_MEMORY = 0.08
# The statistics of fewer sets than this say which sets they are, which eval mode never learns.
_FEWEST_SETS = 4
_OWN_STATISTICS_SHARE = 0.1


class Schedule(Callback):
    """Counts steps and seconds, and from them sets each step's learning rate and random state.

    Every step seeds torch from the run's seed and its own number, so a resumed run needs no
    generator's state to go on exactly.
    """

    def __init__(
        self, recipe: Recipe, seed: int, optimizer: Optimizer, steps_per_epoch: int
    ) -> None:
        self.recipe = recipe
        self.seed = seed
        self.steps_per_epoch = steps_per_epoch
        self.step = 0
        self.seconds = 0.0
        self.history: list[dict[str, float]] = []
        self.signalled = False  # This process has had Ctrl-C.
        self.stopping = False  # All processes know that one of them has.
        self._optimizer = optimizer
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        self._tick: float | None = None
        self._hosts: Any = None

    @property
    def fraction(self) -> float:
        """The part of the run that is done."""
        if self.recipe.minutes is not None:
            return min(1.0, self.seconds / (60 * self.recipe.minutes))
        assert self.recipe.epochs is not None
        return self.step / (self.recipe.epochs * self.steps_per_epoch)

    @property
    def peak_lr(self) -> float:
        return max(self._peaks)

    def scale_lr(self, factor: float) -> None:
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor

    def skip_pause(self, *_: Any) -> None:
        """Do not charge the time since the last step."""
        self._tick = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.seed = trainer.strategy.broadcast(self.seed)
        if trainer.world_size > 1:  # Through the cards, each step would wait for them.
            self._hosts = distributed.new_group(backend="gloo")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._hosts is not None:
            distributed.destroy_process_group(self._hosts)
            self._hosts = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.scale_lr(lr_factor(self.fraction))
        seed, device = mix(self.seed, self.step, trainer.global_rank), pl_module.device
        # `torch.manual_seed` also records a traceback for each absent backend, which is slow.
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.step += 1
        # The clock starts after the first step, which compiles kernels.
        now = monotonic()
        self.seconds += now - (self._tick or now)
        self._tick = now
        self.stopping = self.signalled
        if trainer.world_size > 1:  # One clock for all, or rates and weights would drift apart.
            shared = torch.tensor([self.seconds, self.signalled], dtype=torch.float64)
            distributed.all_reduce(shared, distributed.ReduceOp.MAX, self._hosts)
            self.seconds, stopping = shared.tolist()
            self.stopping = bool(stopping)
        if self.fraction >= 1:
            trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("seed", "step", "seconds", "history")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in self.state_dict():
            setattr(self, name, state_dict[name])


class NormMomentum(Callback):
    """Keeps batch norm's running statistics up with the weights in a short run.

    With the usual momentum they hold their starting values, or those of far earlier weights, and a
    run of a few dozen steps would score as if it had learnt nothing. With batches of very few
    sets, most of the run trains on the running statistics, as the model will be used.
    """

    def __init__(self, model: Module, schedule: Schedule) -> None:
        self._schedule = schedule
        self._momenta = {
            norm: norm.momentum
            for norm in model.modules()
            if isinstance(norm, BatchNorm1d) and norm.momentum and norm.track_running_stats
        }
        self._new: set[Module] = set()

    def on_train_start(self, *_: Any) -> None:
        step = self._schedule.step
        self._new = {n for n in self._momenta if int(n.num_batches_tracked) <= step}  # type: ignore[arg-type]

    def on_train_batch_start(self, *_: Any) -> None:
        step, fraction = self._schedule.step, self._schedule.fraction
        small = self._schedule.recipe.batch_size < _FEWEST_SETS
        least = -math.expm1(-fraction / max(step, 1) / _NORM_MEMORY)
        for norm, momentum in self._momenta.items():
            plain_mean = 1 / (step + 1) if norm in self._new else 0
            if norm.momentum != (wanted := max(momentum, least, plain_mean)):
                norm.momentum = wanted
            if small and fraction >= _OWN_STATISTICS_SHARE:
                norm.training = False

    def restore(self) -> None:
        for norm, momentum in self._momenta.items():
            norm.momentum = momentum


class LossWatch(Callback):
    """Averages the losses of an epoch, and stops the run at one that is not finite."""

    def __init__(self, schedule: Schedule, explain: Callable[[int], str]) -> None:
        self._schedule = schedule
        self._explain = explain
        self._unread: list[Tensor] = []
        self._total, self._count = 0.0, 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        self._unread.append(outputs["loss"])
        if pl_module.device.type == "cpu" or len(self._unread) >= _STEPS_BETWEEN_READS:
            self.check(trainer)

    def check(self, trainer: Trainer, weights: bool = False) -> None:
        """Read the losses so far. With ``weights``, also make sure that the model is finite."""
        if self._unread:
            losses = trainer.strategy.reduce(torch.stack(self._unread).float()).tolist()
            self._unread.clear()
            for step, loss in enumerate(losses, self._schedule.step - len(losses)):
                if not math.isfinite(loss):
                    self._stop(f"the loss became {loss}", step)
            self._total += sum(losses)
            self._count += len(losses)
        if weights:
            tensors = trainer.lightning_module.state_dict().values()
            broken = not torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
            if trainer.strategy.reduce_boolean_decision(broken, all=False):
                self._stop("the weights stopped being finite", self._schedule.step - 1)

    def end_epoch(self, trainer: Trainer) -> float:
        """The mean loss of the epoch that has just ended."""
        self.check(trainer)
        mean = self._total / self._count
        self._total, self._count = 0.0, 0
        return mean

    def state_dict(self) -> dict[str, Any]:
        return {"total": self._total, "count": self._count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._total, self._count = state_dict["total"], state_dict["count"]

    def _stop(self, event: str, step: int) -> None:
        epoch = step // self._schedule.steps_per_epoch + 1
        raise FloatingPointError(
            f"{event} at step {step + 1}, epoch {epoch}: {self._explain(step)}"
        )


class ProgressBar(Callback):
    """One bar for the whole run on a terminal, and a line for each tenth of it in a log."""

    _SHOWN = ("loss", "val_accuracy", "val_miou", "val_rmse")

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._bar: Any = None
        self._tenths = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._tenths = int(10 * self._schedule.fraction)
            self._bar = tqdm(
                total=1.0,
                initial=self._schedule.fraction,
                bar_format="{percentage:3.0f}%|{bar}| {elapsed}<{remaining} {desc}",
                mininterval=0.25,
                disable=None,
            )

    def on_train_batch_end(self, *_: Any) -> None:
        if self._bar is None:
            return
        fraction = self._schedule.fraction
        if not self._bar.disable:
            self._bar.set_description_str(self._status(), refresh=False)
            self._bar.update(min(fraction - self._bar.n, 1 - self._bar.n))
        elif self._tenths < int(10 * fraction) < 10:
            self._tenths = int(10 * fraction)
            self._log()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None and self._bar.disable:
            self._log()
        elif self._bar is not None:
            self._bar.set_description_str(self._status())
            self._bar.close()

    def on_exception(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def _log(self) -> None:
        schedule = self._schedule
        print(
            f"{schedule.fraction:4.0%} {schedule.seconds:5.0f} s  {self._status()}", file=sys.stderr
        )

    def _status(self) -> str:
        last = self._schedule.history[-1] if self._schedule.history else {}
        scores = [f"{name} {last[name]:.3f}" for name in self._SHOWN if name in last]
        epoch = (self._schedule.step - 1) // self._schedule.steps_per_epoch + 1
        return ", ".join([f"epoch {epoch}", *scores])
