"""The command from start to end, with kernels and data already cached, and what feeds a step."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
from torch_geometric import transforms
from torch_geometric.data import Batch, Data

from benchmarks.harness import Case, Inputs
from pyg_sets.transforms import Augment

TRAIN, TEST = 640, 160


@cache
def scratch() -> Path:
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return folder


def dataset(inputs: Inputs) -> Path:
    """Labels do not change the time, so the clouds are dealt into ten classes."""
    folder = scratch() / "clouds"
    for i, cloud in enumerate([] if folder.exists() else inputs.clouds(TRAIN + TEST).cpu()):
        path = folder / str(i % 10) / ("train" if i < TRAIN else "test") / f"{i}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, cloud)
    return folder


def python(*arguments: object) -> None:
    command = [sys.executable, "-m", *map(str, arguments)]
    variables = os.environ | {"PYG_SETS_CACHE": str(scratch() / "cache")}
    subprocess.run(command, env=variables, check=True, capture_output=True)


def processes(ours: list[object], **peers: list[object]) -> Case:
    works = {name: partial(python, *arguments) for name, arguments in peers.items()}
    return Case(partial(python, "pyg_sets", *ours), works, lambda *_: None, in_process=False)


def train(inputs: Inputs) -> Case:
    options = "--model pointnet_vanilla --epochs 1 --subsample 0 --no-pictures --overwrite --out"
    folder, out = dataset(inputs), scratch()
    ours = ["train", folder, *options.split(), out / "run"]
    return processes(ours, script=["benchmarks.plain_training", folder, out / "plain.pt"])


def predict(inputs: Inputs) -> Case:
    if not (scratch() / "run").exists():
        train(inputs).ours()
    return processes(["predict", scratch() / "run", next(dataset(inputs).glob("0/test/*"))])


def batches(points: int | None, inputs: Inputs) -> Case:
    from pyg_sets.datasets import open_data

    data = open_data(dataset(inputs), root=scratch() / "cache").train
    items, rows = [Data(pos=item.pos, y=item.y) for item in data], np.arange(0, TRAIN, TRAIN // 32)
    augment = Augment(points)
    steps = [transforms.FixedPoints(points, replace=False)] if points else []
    stock = transforms.Compose([*steps, transforms.RandomScale((0.8, 1.25))])
    return Case(
        lambda: augment(data.batch(rows)).pos.shape,
        {"PyG": lambda: Batch.from_data_list([stock(items[i]) for i in rows]).pos.shape},
        np.testing.assert_equal,
    )


CASES = {
    "`pyg-sets --help`": lambda inputs: processes(["--help"]),
    f"`pyg-sets train`, an epoch of {TRAIN} clouds and {TEST} to score": train,
    "`pyg-sets predict`, one file": predict,
    "Loading and augmenting a batch": partial(batches, None),
    "Loading and augmenting a batch, 256 points each": partial(batches, 256),
}
