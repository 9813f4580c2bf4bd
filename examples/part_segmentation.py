"""Label every point of a shape with its part, on ShapeNet Part.

ROOT is the folder that holds the dataset, or to which it is downloaded.
"""

import numpy as np
import torch
from common import parse, report

import pyg_sets
from pyg_sets.datasets import ShapeNetPart
from pyg_sets.training import evaluate, fit
from pyg_sets.training.metrics import set_iou
from pyg_sets.transforms import RandomPoints


def commonest_part_miou(train, test):
    """The score of giving all points of a shape the commonest part of its category."""
    counts = sum(torch.bincount(shape.y, minlength=train.num_classes) for shape in train)
    ious = []
    for shape in test:
        parts = test.schema.condition_classes[shape.condition.argmax()]
        guess = np.full(len(shape.y), max(parts, key=lambda part: counts[part]))
        ious.append(set_iou(shape.y.numpy(), guess, parts))
    return np.mean(ious)


def main(argv=None):
    args = parse(__doc__, argv, root=None, epochs=45, points=128, lr=1e-2)
    train = ShapeNetPart(args.root, split="train")
    test = ShapeNetPart(args.root, split="val" if args.validate else "test")

    model = pyg_sets.create_model(
        "context",
        train.schema.in_channels,
        train.num_classes,
        level="element",
        condition_channels=train.schema.condition_channels,  # The category, for every stage.
        stages=4,
        element_channels=[64, 64],
        residual=True,
        norm="batch",
    ).to(args.device)
    # This model has no neighbourhoods, so it can train on a few points and label all of them.
    # A maximum over more points is larger, though, so the run ends on denser samples.
    options = {"batch_size": 16, "label_smoothing": 0.0, "device": args.device}
    sparse, dense = RandomPoints(args.points), RandomPoints(4 * args.points)
    fit(model, train, augment=sparse, epochs=args.epochs, lr=args.lr, **options)
    fit(model, train, augment=dense, epochs=max(args.epochs // 15, 1), lr=args.lr / 10, **options)

    return report(
        "Instance mIoU",
        {
            "context": evaluate(model, test)["instance_miou"],
            "baseline: commonest part": commonest_part_miou(train, test),
        },
    )


if __name__ == "__main__":
    main()
