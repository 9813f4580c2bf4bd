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
from pyg_sets.transforms import Augment

# A narrow `pointnet2_lite`, with few and large balls to suit 256 points a shape.
NETWORK = {
    "num_samples": [96, 32, 8],
    "r": [0.2, 0.4, 0.8],
    "k": 12,
    "local_channels": [[32, 32], [64], [128]],
    "global_channels": [256],
    "decoder_channels": [[128], [64], [64], [64]],
    "head_channels": [64],
    "dropout": 0.0,
}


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
    args = parse(__doc__, argv, root=None, epochs=60, points=256, lr=1e-2)
    splits = ("train", "val") if args.validate else ("trainval", "test")
    train, test = (ShapeNetPart(args.root, split=split) for split in splits)

    model = pyg_sets.create_model(
        "pointnet2_lite",
        train.schema.in_channels,
        train.num_classes,
        level="element",
        condition_channels=train.schema.condition_channels,  # The shape's category.
        **NETWORK,
    ).to(args.device)
    # The numbers of centres and neighbours are fixed, so the model can train on a few points of
    # each shape and then label all of them.
    augment = Augment(args.points, scale=(0.85, 1.15))
    options = {
        "batch_size": 16,
        "label_smoothing": 0.0,
        "weight_decay": 0.05,
        "device": args.device,
    }
    fit(model, train, augment=augment, epochs=args.epochs, lr=args.lr, **options)

    return report(
        "Instance mIoU",
        {
            "pointnet2_lite": evaluate(model, test)["instance_miou"],
            "baseline: commonest part": commonest_part_miou(train, test),
        },
    )


if __name__ == "__main__":
    main()
