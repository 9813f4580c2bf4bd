"""Learn to match on the digits 0 to 4, then classify 5 to 9 from five examples of each.

With --validate it trains on 0 to 2 and scores on 3 and 4, turned to make five classes.
"""

import torch
from common import accuracy, parse, report, train
from sklearn.datasets import load_digits
from torch import nn

from pyg_sets.data import from_padded
from pyg_sets.models import MatchingNetwork

WAYS, SHOTS, QUERIES = 5, 5, 5


def turned(images):
    """Each class in its eight orientations, as eight classes: five alone are soon memorised."""
    return torch.cat([side.rot90(k, (2, 3)) for side in (images, images.mT) for k in range(4)])


def episodes(images, count):
    """Support and query sets from `[classes, examples, 8, 8]`. No image is in both."""
    classes = torch.rand(count, len(images)).argsort()[:, :WAYS, None]
    examples = torch.rand(count, WAYS, images.size(1)).argsort()[..., : SHOTS + QUERIES]
    x = images[classes, examples].flatten(3)
    y = torch.arange(WAYS).view(1, WAYS, 1).expand(examples.shape)
    parts = slice(SHOTS), slice(SHOTS, None)
    return [from_padded(x[:, :, part].flatten(1, 2), y[..., part].flatten()) for part in parts]


def loss(model, episode):
    support, query = episode
    return nn.functional.nll_loss(model(support, query, WAYS), query.y)


def main(argv=None):
    args = parse(__doc__, argv, steps=300, test_episodes=400, lr=2e-3)
    digits = load_digits()
    pixels = torch.tensor(digits.images / 16, dtype=torch.float32)
    images = torch.stack([pixels[digits.target == digit][:174] for digit in range(10)])
    seen, unseen = images.to(args.device).split(5)
    if args.validate:
        seen, unseen = seen[:3], turned(seen[3:])
    support, query = episodes(unseen, args.test_episodes)

    encoder = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 8, 3, padding=1, stride=2), nn.BatchNorm2d(8)),
        nn.Flatten(),
    )
    model = MatchingNetwork(encoder, 128, heads=4).to(args.device)
    seen = turned(seen)
    train(model, loss, (episodes(seen, 4) for _ in range(args.steps)), args.steps, args.lr)

    with torch.no_grad():
        predicted = model(support, query, WAYS).argmax(1)
    distances = torch.cdist(*(part.x.view(args.test_episodes, -1, 64) for part in (query, support)))
    nearest = distances.argmin(2).flatten() // SHOTS
    return report(
        "Accuracy, 5-way 5-shot",
        {
            "matching network": accuracy(predicted, query.y),
            "baseline: always one class": accuracy(0, query.y),
            "nearest example by pixels": accuracy(nearest, query.y),
        },
    )


if __name__ == "__main__":
    main()
