"""Embed samples of 1-D distributions without labels, then ask a linear probe for their family."""

import torch
from common import batches, data_seeds, parse, report, train
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pyg_sets import ops
from pyg_sets.datasets.tasks import DistributionFamilies
from pyg_sets.models import NeuralStatistician


def loss(model, data):
    return -model.elbo(data).total.sum() / len(data.x)


def moments(data):
    return torch.cat([ops.pool(data.x, data.batch, how) for how in ("mean", "std")], dim=1)


@torch.no_grad()
def probe(features, known, test):
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    classifier.fit(features(known).cpu(), known.y.cpu())
    return classifier.score(features(test).cpu(), test.y.cpu())


def main(argv=None):
    args = parse(__doc__, argv, steps=1500, train_sets=10_000, test_sets=2000, lr=1e-2)
    train_seed, test_seed = data_seeds(args)
    task = DistributionFamilies(args.train_sets, seed=train_seed)
    known = task[:2000].to(args.device).batch()
    test = DistributionFamilies(args.test_sets, seed=test_seed).to(args.device).batch()

    model = NeuralStatistician(1, context_channels=8, latent_channels=[2], hidden_channels=[32, 32])
    untrained = probe(model.to(args.device).embed, known, test)
    train(model, loss, batches(task, 8, args.device), args.steps, args.lr)

    # New elements for a given set should have that set's mean and spread.
    errors = (moments(model.sample(test, 200)) - moments(test)).abs().mean(0).tolist()
    report("New elements: mean absolute error", {"mean": errors[0], "deviation": errors[1]})
    return report(
        "Accuracy of a linear probe",
        {
            "statistician": probe(model.embed, known, test),
            "baseline: mean and deviation": probe(moments, known, test),
            "the statistician before training": untrained,
        },
    )


if __name__ == "__main__":
    main()
