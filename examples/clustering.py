"""Amortised clustering: read 100 to 500 points, and give their four Gaussians in one pass."""

from itertools import chain, islice

import torch
from common import batches, data_seeds, parse, report, train
from torch.nn.functional import softplus

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.datasets.tasks import GaussianMixtures, mixture_log_likelihood
from pyg_sets.nn import InducedAttention, SeedPool, SelfAttention, SharedMLP


class Clusterer(torch.nn.Module):
    """One seed for each component. The seeds then attend to each other, to share out the points."""

    def __init__(self, components, width=32):
        super().__init__()
        self.components = components
        self.embed = SharedMLP([2, width, width], plain_last=True)
        self.blocks = torch.nn.ModuleList(
            InducedAttention(width, inducing_points=8, heads=4) for _ in range(2)
        )
        self.pool = SeedPool(width, seeds=components, heads=4)
        self.share = SelfAttention(width, heads=4)
        self.head = torch.nn.Linear(width, 5)

    def forward(self, data):
        sets = SetLayout.from_data(data, data.pos)
        x = self.embed(data.pos)
        for block in self.blocks:
            x = block(x, sets)
        x = self.pool(x, sets).reshape(sets.num_sets * self.components, -1)
        x = self.share(x, SetLayout.equal(sets.num_sets, self.components, x.device))
        out = self.head(x).unflatten(0, (sets.num_sets, self.components))
        return {
            "logits": out[..., 0],
            "means": 2 * out[..., 1:3],
            "stds": softplus(out[..., 3:]) + 0.01,
        }


def score(data, **mixture):
    return mixture_log_likelihood(data.pos, ptr=data.ptr, **mixture).mean()


def main(argv=None):
    args = parse(__doc__, argv, steps=12_000, train_sets=20_000, test_sets=2000, lr=3e-3)
    train_seed, test_seed = data_seeds(args)
    small = GaussianMixtures(4 * args.train_sets, sizes=(40, 80), seed=train_seed)
    large = GaussianMixtures(args.train_sets, sizes=(100, 300), seed=train_seed)
    test = GaussianMixtures(args.test_sets, seed=test_seed).to(args.device).batch()

    model = Clusterer(large.components).to(args.device)
    # Small sets are cheap, and teach most of the task. Only large ones have rare components.
    stream = chain(
        islice(batches(small, 16, args.device), 7 * args.steps // 10),
        batches(large, 8, args.device),
    )
    train(model, lambda model, data: -score(data, **model(data)), stream, args.steps, args.lr)

    mean, std = (ops.pool(test.pos, test.batch, how).unsqueeze(1) for how in ("mean", "std"))
    with torch.no_grad():
        results = {
            "induced attention": score(test, **model(test)),
            "baseline: one Gaussian": score(test, logits=0 * mean[..., 0], means=mean, stds=std),
            "the true mixture": score(test, logits=test.logits, means=test.means, stds=test.stds),
        }
    return report("Log-likelihood per point", results)


if __name__ == "__main__":
    main()
