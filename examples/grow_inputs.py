"""Give a trained model one more input, and see what it gains.

The first model sees each cloud from above: x and y alone. Then the height arrives. One control
trains on for just as long without it, and another starts again with it.

    python examples/grow_inputs.py ModelNet10
"""

import copy

from common import parse, report
from torch_geometric.data import Data

import pyg_sets
from pyg_sets.datasets import open_data
from pyg_sets.grow import carry_optimizer
from pyg_sets.training import evaluate, fit


def first_channels(dataset, count):
    return [Data(x=cloud.pos[:, :count], y=cloud.y) for cloud in dataset]


def main(argv=None):
    args = parse(__doc__, argv, data=None, epochs=10, more_epochs=3, points=128)
    data = open_data(args.data, num_points=args.points, val_fraction=0.15 * args.validate)
    held_out, classes = data.val if args.validate else data.test, data.schema.out_channels
    flat, flat_test = first_channels(data.train, 2), first_channels(held_out, 2)
    full, full_test = first_channels(data.train, 3), first_channels(held_out, 3)
    recipe = {"epochs": args.more_epochs, "progress": False, "device": args.device}

    old = pyg_sets.create_model("pointnet_vanilla", 2, classes)
    optimizer = fit(old, flat, **recipe | {"epochs": args.epochs}).optimizer
    scores = {"without the height": evaluate(old, flat_test)}

    grown = pyg_sets.extend(old, inputs=1)
    scores["straight after growth"] = evaluate(grown, full_test)
    fit(grown, full, optimizer=carry_optimizer(optimizer, grown, old), **recipe)
    scores["trained on with the height"] = evaluate(grown, full_test)

    control, optimizer = copy.deepcopy((old, optimizer))
    fit(control, flat, optimizer=optimizer, **recipe)
    scores["baseline: trained on without it"] = evaluate(control, flat_test)

    fresh = pyg_sets.create_model("pointnet_vanilla", 3, classes)
    fit(fresh, full, **recipe)
    scores["baseline: a new model with it"] = evaluate(fresh, full_test)
    return report("Accuracy", {stage: found["accuracy"] for stage, found in scores.items()})


if __name__ == "__main__":
    main()
