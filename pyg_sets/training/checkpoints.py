"""Checkpoints: written atomically, only with finite weights, and read without running code."""

import json
import pickle
import signal
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from pyg_sets.datasets import SetDataset
from pyg_sets.models import SetModel
from pyg_sets.storage import atomic_write
from pyg_sets.training.schedule import LossWatch, Schedule
from pyg_sets.transforms import Augment

# Seconds of training between checkpoints: at the ends of epochs, and within a long one.
BETWEEN_EPOCHS = 5.0
WITHIN_EPOCH = 60.0
_KEY = "pyg_sets"
# A run that diverged has to go on with a lower rate.
_MAY_CHANGE = ("lr",)


class Interrupted(Exception):
    """A signal stopped the run between two steps. Lightning would exit on a KeyboardInterrupt."""


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C inside a ``Trainer`` leaves as a KeyboardInterrupt, and does not end the program."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except Interrupted:
        raise KeyboardInterrupt from None
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)  # Lightning ignores Ctrl-C from then on.
        raise KeyboardInterrupt from None


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's format, written atomically and read as plain tensors and numbers."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with atomic_write(path) as temporary, temporary.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(path)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The contents of a checkpoint, on the CPU. ``optimizer_states`` holds the optimiser's."""
    with Path(path).open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError):
            checkpoint = None
    if not isinstance(checkpoint, dict) or _KEY not in checkpoint:
        raise ValueError(
            f"{path} is damaged or is not a pyg-sets checkpoint: delete it to start the run again"
        )
    return checkpoint


def saved_run(path: Path) -> dict[str, Any]:
    """The ``identity`` of the run that wrote a checkpoint, and whether it ``finished``."""
    return read_checkpoint(path)[_KEY]


def identify(model: SetModel, train: Any, augment: Any) -> dict[str, Any]:
    """What a resumed run must share with its start, apart from the recipe."""
    data = f"{len(train)} sets"
    if isinstance(train, SetDataset):  # Not the names, so that the data can move.
        labels = [] if train.labels is None else train.labels.tolist()
        facts = json.dumps([train.schema.to_dict(), train.sizes.tolist(), labels])
        data += f" (fingerprint {zlib.crc32(facts.encode()):08x})"
    described = repr(augment) if augment is None or isinstance(augment, Augment) else "custom"
    options = json.loads(json.dumps(model.options, default=lambda value: type(value).__name__))
    name = model.name or type(model).__name__
    return {"data": data, "model": name, **options, "augmentation": described}


def check_same_run(path: Path, saved: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse to go on from a checkpoint of other data, another model or another recipe."""
    for name, value in given.items():
        unseeded = name == "seed" and value is None
        if name not in _MAY_CHANGE and not unseeded and saved.get(name) != value:
            raise ValueError(
                f"{path} belongs to a run with {name} {saved.get(name)}, not {value}: "
                "resume it as it was started, or start a new run"
            )


class Checkpoints(Checkpoint):
    """Saves now and then, at the end, and when Ctrl-C or SIGTERM asks the run to stop."""

    def __init__(
        self, path: Path | None, identity: dict[str, Any], schedule: Schedule, watch: LossWatch
    ) -> None:
        self.path = path
        self._identity = identity
        self._schedule = schedule
        self._watch = watch
        self._saved_at: float | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._schedule.step:
            self._saved_at = self._schedule.seconds
        if threading.current_thread() is threading.main_thread():
            # Lightning puts the earlier handlers back when it ends.
            signal.signal(signal.SIGINT, self._stop_soon)
            signal.signal(signal.SIGTERM, self._stop_soon)
            if hasattr(signal, "SIGCONT"):  # Time spent under Ctrl-Z is no training time.
                signal.signal(signal.SIGCONT, self._schedule.skip_pause)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._schedule.step % self._schedule.steps_per_epoch and not trainer.should_stop:
            self._save_if_due(trainer, self._age() >= WITHIN_EPOCH)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        first = self._saved_at is None
        self._save_if_due(
            trainer, first or self._finished(trainer) or self._age() >= BETWEEN_EPOCHS
        )

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        identity = {**self._identity, "seed": self._schedule.seed}
        checkpoint[_KEY] = {"identity": identity, "finished": self._finished(trainer)}

    def _finished(self, trainer: Trainer) -> bool:
        return trainer.should_stop or self._schedule.fraction >= 1

    def _age(self) -> float:
        return self._schedule.seconds - (self._saved_at or 0)

    def _stop_soon(self, *_: Any) -> None:
        self._schedule.signalled = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C does not wait.

    def _save_if_due(self, trainer: Trainer, due: bool) -> None:
        if due or self._schedule.stopping:
            self._watch.check(trainer, weights=True)
            if self.path is not None:
                trainer.save_checkpoint(self.path, weights_only=False)
            self._saved_at = self._schedule.seconds
        if self._schedule.stopping:
            raise Interrupted
