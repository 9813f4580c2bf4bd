"""Tell circles, squares and triangles apart from 15 to 24 noisy points, at any angle and size."""

import torch
from common import accuracy, batches, data_seeds, parse, report, train

import pyg_sets
from pyg_sets.datasets.tasks import Outlines
from pyg_sets.training import task_loss


def main(argv=None):
    args = parse(__doc__, argv, steps=800, train_sets=50_000, test_sets=5000, lr=5e-3)
    train_seed, test_seed = data_seeds(args)
    task = Outlines(args.train_sets, seed=train_seed)
    test = Outlines(args.test_sets, seed=test_seed).to(args.device).batch()

    # The first stage's context tells the next how large the outline is. A set norm helps with
    # that: it gives every set's features the same spread.
    model = pyg_sets.create_model(
        "context",
        task.in_channels,
        task.out_channels,
        stages=2,
        element_channels=[64, 64],
        norm="set",
    ).to(args.device)
    train(model, task_loss, batches(task, 64, args.device), args.steps, args.lr)

    with torch.no_grad():
        predicted = model(test).argmax(1)
    commonest = task.batch().y.mode().values.item()
    return report(
        "Accuracy",
        {
            "context": accuracy(predicted, test.y),
            "baseline: commonest class": accuracy(commonest, test.y),
        },
    )


if __name__ == "__main__":
    main()
