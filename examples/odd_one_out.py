"""Find the element that differs where the rest of its set agrees: one output per element."""

import torch
from common import batches, data_seeds, parse, report, train

import pyg_sets
from pyg_sets import ops
from pyg_sets.datasets.tasks import OddOneOut


def loss(model, data):
    """Cross-entropy over each set's elements, since exactly one of them is odd."""
    scores = model(data).squeeze(1)
    return (
        ops.pool(scores, data.batch, "logsumexp").mean()
        - ops.pool(scores * data.y, data.batch, "sum").mean()
    )


def share_found(scores, data):
    _, winners = ops.pool(scores, data.batch, "max", return_winners=True)
    return data.y[winners].float().mean()


def main(argv=None):
    args = parse(__doc__, argv, steps=1000, train_sets=100_000, test_sets=5000, lr=5e-3)
    train_seed, test_seed = data_seeds(args)
    task = OddOneOut(args.train_sets, seed=train_seed)
    test = OddOneOut(args.test_sets, seed=test_seed).to(args.device).batch()

    model = pyg_sets.create_model(
        "context",
        task.in_channels,
        1,
        level="element",
        element_channels=[64, 64],
        head_channels=[64],
        reduce="mean",
        residual=True,
    ).to(args.device)
    train(model, loss, batches(task, 64, args.device), args.steps, args.lr)

    offsets = test.x - ops.broadcast(ops.pool(test.x, test.batch, "mean"), test.batch)
    with torch.no_grad():
        results = {
            "context": share_found(model(test), test),
            "baseline: farthest from the mean": share_found(offsets.norm(dim=1), test),
        }
    return report("Share of sets whose odd element is found", results)


if __name__ == "__main__":
    main()
