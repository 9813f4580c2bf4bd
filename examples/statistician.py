"""Embed samples of 1-D distributions without labels, then ask a linear probe for their family."""

import torch
from common import batches, data_seeds, parse, report, train
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyg_sets
from pyg_sets import ops
from pyg_sets.datasets.tasks import DistributionFamilies
from pyg_sets.models import NeuralStatistician


def loss(model, step):
    """The bound per element, with both divergences eased in over the run.

    At full weight from the start they switch off all latents but a mean and a spread, before the
    decoder has found a use for them. The last quarter of the run is on the bound itself.
    """
    data, progress = step
    bound = model.elbo(data)
    penalty = min(max(4 * progress - 2, 0), 1) * bound.context_kl
    penalty += min(0.7 + progress, 1) * bound.latent_kl
    return (penalty - bound.log_likelihood).sum() / len(data.x)


def moments(data):
    return torch.cat([ops.pool(data.x, data.batch, how) for how in ("mean", "std")], dim=1)


@torch.no_grad()
def probe(features, known, test):
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    classifier.fit(features(known).cpu(), known.y.cpu())
    return classifier.score(features(test).cpu(), test.y.cpu())


def main(argv=None):
    args = parse(__doc__, argv, steps=8000, train_sets=20_000, test_sets=2000, lr=1e-2)
    train_seed, test_seed = data_seeds(args)
    # Small sets give more of them a step. The probe is fitted and scored on sets of 200 draws.
    task = DistributionFamilies(args.train_sets, sizes=64, seed=train_seed)
    known = DistributionFamilies(args.test_sets, seed=train_seed).to(args.device).batch()
    test = DistributionFamilies(args.test_sets, seed=test_seed).to(args.device).batch()

    # Sets differ only slightly once they are averaged. Batch norm magnifies the differences.
    statistic = pyg_sets.create_model(
        "simple", 1, 16, element_channels=[32, 32], head_channels=[32], reduce="mean", norm="batch"
    )
    model = NeuralStatistician(
        1, context_channels=8, latent_channels=[2], hidden_channels=[32, 32], statistic=statistic
    ).to(args.device)
    untrained = probe(model.eval().embed, known, test)
    progress = torch.linspace(0, 1, args.steps).tolist()
    stream = zip(batches(task, 24, args.device), progress, strict=False)
    train(model, loss, stream, args.steps, args.lr)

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
