"""Time and peak memory of loading data, at the usual size and at ten times it.

    python benchmarks/loading.py meshes DATA/ModelNet10
    python benchmarks/loading.py reopen DATA/ModelNet40_points
    python benchmarks/loading.py scaling clouds DATA/ModelNet10_points
    python benchmarks/loading.py scaling meshes DATA/ModelNet10
    python benchmarks/loading.py scaling table DATA/bags/elephant.csv

Each load runs in a forked process, after the imports. Memory is the peak of the resident
set above that of the idle process, as Linux reports it.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
import timeit
from collections import deque
from pathlib import Path

import pandas as pd
import torch
import torch_geometric.datasets
import torch_geometric.transforms as T
from torch_geometric.loader import DataLoader

from pyg_sets.datasets import ModelNet, open_data


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(title, job):
    """Print and return the seconds that ``job`` takes."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def run():
        Path("/proc/self/clear_refs").write_text("5")
        idle, start = megabytes("VmRSS"), time.perf_counter()
        job()
        results.put((time.perf_counter() - start, megabytes("VmHWM") - idle))

    process = context.Process(target=run)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{title} failed")
    seconds, memory = results.get()
    print(f"{title:<58}{seconds:8.3f} s{memory:8.0f} MB", flush=True)
    return seconds


def meshes(data, scratch):
    """The first pass over a ModelNet10 folder, to 1,024 normalised points a shape."""
    (scratch / "pyg").mkdir()
    (scratch / "pyg" / "raw").symlink_to(data)
    sample = T.Compose([T.SamplePoints(1024), T.NormalizeScale()])
    theirs = measure(
        "torch_geometric ModelNet",
        lambda: torch_geometric.datasets.ModelNet(str(scratch / "pyg"), pre_transform=sample),
    )
    ours = measure("pyg_sets ModelNet", lambda: ModelNet(scratch / "ours", source=data))
    print(f"{theirs / ours:.1f} times as fast")


def reopen(data, scratch):
    """Opening a cached folder, and one shuffled epoch of batches of 32."""
    measure("first pass", lambda: open_data(data, root=scratch))
    measure("reopening", lambda: open_data(data, root=scratch))
    train = open_data(data, root=scratch).train
    items = list(train)
    batches = torch.randperm(len(train)).split(32)

    epochs = {
        "PyG's DataLoader over Data in memory": lambda: DataLoader(items, 32, shuffle=True),
        "SetDataset.batch": lambda: map(train.batch, batches),
    }
    for title, loader in epochs.items():  # Not forked: a child hangs once OpenMP has started.
        seconds = min(timeit.repeat(lambda make=loader: deque(make(), 0), number=1, repeat=3))
        print(f"{'epoch, ' + title:<58}{seconds:8.3f} s")


def scaling(kind, data, scratch):
    """The first pass and reopening, on the data and on ten copies of it."""
    for copies in (1, 10):
        source, options = scratch / f"{copies}x", {"root": scratch}
        if kind == "table":
            source, table = source.with_suffix(".csv"), pd.read_csv(data, header=None)
            parts = [table.add([0, 10**6 * i] + [0] * (table.shape[1] - 2)) for i in range(copies)]
            pd.concat(parts).to_csv(source, header=False, index=False)
            options |= {"set_column": 2, "label_column": 1}
        else:
            for folder in data.glob("*/*"):
                (source / folder.relative_to(data)).mkdir(parents=True)
                for i in range(copies):
                    (source / folder.relative_to(data) / str(i)).symlink_to(folder)
        for step in ("first pass", "reopening"):
            measure(f"{kind}, {copies}x, {step}", lambda s=source, o=options: open_data(s, **o))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("benchmark", choices=["meshes", "reopen", "scaling"])
    parser.add_argument("kind", nargs="?", choices=["clouds", "meshes", "table"])
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    args = parser.parse_args()
    print(f"{torch.get_num_threads()} threads on {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        if args.benchmark == "scaling":
            scaling(args.kind, args.data, Path(scratch))
        else:
            {"meshes": meshes, "reopen": reopen}[args.benchmark](args.data, Path(scratch))


if __name__ == "__main__":
    main()
