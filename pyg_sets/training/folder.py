"""The folder that a run writes, and the rules that keep one run from overwriting another."""

import csv
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pyg_sets.storage import MODEL_FILE, atomic_write
from pyg_sets.training.devices import is_first_process

SETTINGS, CHECKPOINT, SCORES, HISTORY = "run.json", "checkpoint.pt", "scores.json", "history.csv"
GROWTH = "growth.json"
PICTURES = ("curves", "confusion", "regression", "clouds", "attention", "critical_points", "balls")
_FILES = (
    CHECKPOINT,
    MODEL_FILE,
    SETTINGS,
    SCORES,
    HISTORY,
    GROWTH,
    *(f"{p}.png" for p in PICTURES),
)


class RunFolder:
    """Where a run goes. Making one checks the folder, and changes nothing in it.

    Args:
        path: The folder. Without one, a new run takes the first free of ``runs/NAME``,
            ``runs/NAME-2`` and so on, and a resumed or overwritten run the last of them in use.
        name: What the default folder is named after.
        resume: Go on with the run that is there, if there is one.
        overwrite: Replace the files of the run that is there. Other files stay.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None, name: str, resume: bool, overwrite: bool
    ) -> None:
        if resume and overwrite:
            raise ValueError("give resume or overwrite, not both")
        self.path = _default_path(name, resume or overwrite) if path is None else Path(path)
        self.checkpoint = self.path / CHECKPOINT
        self.resume, self._overwrite = resume, overwrite
        self._check()

    def settings(self) -> dict[str, Any]:
        """What the run that is being resumed was started with; empty for a new one."""
        path = self.path / SETTINGS
        if not (self.resume and path.exists()):
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{path} is damaged ({error}): delete it and repeat the options"
            ) from None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other runs. Enter it late: an overwritten run is deleted here."""
        if not is_first_process():
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise FileExistsError(f"another run is writing to {self.path} right now") from None
        with lock:
            self._check()
            for name in _FILES:
                for leftover in self.path.glob(f".{name}.*.partial"):  # From a killed run.
                    leftover.unlink()
                if self._overwrite:
                    (self.path / name).unlink(missing_ok=True)
            yield

    def write_json(self, name: str, values: Mapping[str, Any]) -> None:
        if is_first_process():
            with atomic_write(self.path / name) as temporary:
                temporary.write_text(json.dumps(values, indent=1, default=_plain) + "\n")

    def write_history(self, history: Sequence[Mapping[str, float]]) -> None:
        with (
            atomic_write(self.path / HISTORY) as temporary,
            temporary.open("w", newline="") as file,
        ):
            writer = csv.DictWriter(file, dict.fromkeys(key for row in history for key in row))
            writer.writeheader()
            writer.writerows(history)

    def _check(self) -> None:
        if not is_first_process() or self._overwrite:
            return
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"expected a folder for the run, but {self.path} is a file")
        found = _found(self.path)
        if found and not self.resume:
            raise FileExistsError(
                f"{self.path} already has a run ({found[0]}): choose another --out, go on with "
                "--resume, or replace it with --overwrite"
            )
        if MODEL_FILE in found and CHECKPOINT not in found:
            raise FileExistsError(
                f"{self.path} has a model but no {CHECKPOINT} to resume from: choose another "
                "--out, or replace it with --overwrite"
            )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def _found(path: Path) -> list[str]:
    return [name for name in _FILES if (path / name).exists()]


def _default_path(name: str, last_used: bool) -> Path:
    stem = re.sub(r"[^\w.-]+", "_", name)[:80]
    used = None
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        if not _found(path):
            break
        used = path
    return used if last_used and used else path
