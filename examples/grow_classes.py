"""Grow a PointNet from ModelNet10 to ModelNet40, and compare the ways to train it.

Each row is a run of its own, with a whole schedule. Times are CPU seconds on one thread, and leave
out the training of the old model, which the user already has.

    python examples/grow_classes.py ModelNet10 ModelNet40
"""

import time
from functools import partial

import torch
from common import parse
from matplotlib.figure import Figure

import pyg_sets
from pyg_sets.datasets import open_data
from pyg_sets.training import evaluate, fit, fit_grown, grow_for
from pyg_sets.training.replay import few_samples
from pyg_sets.transforms import Augment

# Chosen with --validate. A step of the head alone is so cheap that large batches pay.
HEAD = {"head_only": True, "augment": False, "batch_size": 128, "lr": 0.004}
LAST_LAYER = {"head_only": True, "augment": False, "freeze": True, "lr": 0.008}


def main(argv=None):
    args = parse(__doc__, argv, old=None, new=None, epochs=12, points=128, old_samples=20, plot="")
    torch.set_num_threads(1)
    common = {"augment": Augment(shift=0.1), "subsample": 0}
    common |= {"progress": False, "device": args.device}
    first = open_data(args.old, num_points=args.points, val_fraction=0.15 * args.validate)
    # The old classes keep their ids, and the new ones follow.
    data = open_data(args.new, schema=first.schema, grow=True)
    known = first.schema.out_channels
    held_out = data.val if args.validate else data.test
    parts = {"old": held_out[held_out.labels < known], "new": held_out[held_out.labels >= known]}
    new_only = data.train[data.train.labels >= known]
    few = few_samples(first.train, args.old_samples, args.seed)

    def scratch(source, epochs):
        schema = source.schema
        model = pyg_sets.create_model("pointnet_vanilla", schema.in_channels, schema.out_channels)
        fit(model, source.train, epochs=epochs, **common)
        return model

    def grown(train, epochs, start=None, **options):
        start = start or old
        model = grow_for(start, data.schema)
        fit_grown(model, start, train, epochs=epochs, **common | options)
        return model

    def scratch_then_head(epochs):  # The same shortcut, without the old model.
        return grown(data.train, args.epochs, scratch(data, epochs), **HEAD)

    old = scratch(first, args.epochs)
    before = evaluate(old, first.val if args.validate else first.test)["accuracy"]
    print(f"The old model, on its own classes: {before:.1%}\n")
    methods = {  # The run, and the shares of --epochs that it is tried with.
        "from scratch": (partial(scratch, data), [1 / 4, 1 / 2, 1]),
        "from scratch, then head only": (scratch_then_head, [1 / 4]),
        "fine-tuned on all data": (partial(grown, data.train), [1 / 4, 1 / 2]),
        "head only, all data": (partial(grown, data.train, **HEAD), [1 / 4, 1, 2]),
        "frozen, all data": (partial(grown, data.train, **LAST_LAYER), [1 / 4, 1]),
        "fine-tuned, few old": (partial(grown, new_only, old_data=few), [1 / 4, 1 / 2]),
        "head only, few old": (partial(grown, new_only, old_data=few, **HEAD), [1 / 4, 1]),
        "frozen, no old": (partial(grown, new_only, **LAST_LAYER), [1 / 4, 1]),
    }
    rows = []
    print(f"{'':30}epochs  seconds     old     new     all")
    for name, (run, shares) in methods.items():
        for epochs in sorted({max(1, round(share * args.epochs)) for share in shares}):
            torch.manual_seed(args.seed)
            started = time.process_time()
            model = run(epochs)
            row = {"method": name, "epochs": epochs, "seconds": time.process_time() - started}
            row |= {part: evaluate(model, sets)["accuracy"] for part, sets in parts.items()}
            row["all"] = sum(row[part] * len(sets) for part, sets in parts.items()) / len(held_out)
            line = "{method:30}{epochs:6}{seconds:9.0f}{old:8.1%}{new:8.1%}{all:8.1%}"
            print(line.format(**row), flush=True)
            rows.append(row)
    if args.plot:
        plot(rows, args.plot)
    return rows


def plot(rows, path):
    figure = Figure((10, 3.8), layout="constrained")
    for axes, part in zip(figure.subplots(1, 3), ("old", "new", "all"), strict=True):
        for name in dict.fromkeys(row["method"] for row in rows):
            points = [(row["seconds"], 100 * row[part]) for row in rows if row["method"] == name]
            axes.plot(*zip(*points, strict=True), "o--" if "scratch" in name else "o-", label=name)
        axes.set(title=f"Accuracy on {part} classes, %", xlabel="CPU seconds", xlim=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
