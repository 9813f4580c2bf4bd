"""Give a trained model one more input, and see what it gains.

The first model sees each cloud from above: x and y alone. Then the height arrives. The control
trains for just as long without it.

    python examples/grow_inputs.py [DATA] [--quick]
"""

import argparse
import copy

import torch
from torch_geometric.data import Data

import pyg_sets
from pyg_sets.datasets import open_data
from pyg_sets.grow import carry_optimizer
from pyg_sets.training import evaluate, fit


def first_channels(dataset, count):
    return [Data(x=cloud.pos[:, :count], y=cloud.y) for cloud in dataset]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="labelled clouds (default: generated shapes)")
    parser.add_argument("--quick", action="store_true", help="only show that it runs")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    data = open_data(args.data, num_points=32 if args.quick else 128)
    flat, flat_test = first_channels(data.train, 2), first_channels(data.test, 2)
    full, full_test = first_channels(data.train, 3), first_channels(data.test, 3)
    recipe = {"epochs": 1 if args.quick else 10, "progress": False}

    old = pyg_sets.create_model("simple", 2, data.schema.out_channels, norm="batch")
    optimizer = fit(old, flat, **recipe).optimizer
    scores = {"without the height": evaluate(old, flat_test)}

    grown = pyg_sets.extend(old, inputs=1)
    scores["straight after growth"] = evaluate(grown, full_test)
    fit(grown, full, optimizer=carry_optimizer(optimizer, old, grown), **recipe)
    scores["trained on with the height"] = evaluate(grown, full_test)

    control, optimizer = copy.deepcopy((old, optimizer))
    fit(control, flat, optimizer=optimizer, **recipe)
    scores["trained on without it"] = evaluate(control, flat_test)

    for stage, found in scores.items():
        print(f"{found['accuracy']:6.1%}  {stage}")
    return scores


if __name__ == "__main__":
    main()
