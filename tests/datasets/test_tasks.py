import numpy as np
import pytest
import torch
from torch import distributions
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Center

from pyg_sets import create_model
from pyg_sets.datasets.tasks import (
    DistributionFamilies,
    GaussianMixtures,
    Maximum,
    OddOneOut,
    Outlines,
    RelationalQuestions,
    mixture_log_likelihood,
)
from pyg_sets.testing import assert_set_function, random_sets
from pyg_sets.training import task_loss

SIZES = {
    Outlines: (15, 24),
    Maximum: (1, 10),
    OddOneOut: (8, 16),
    RelationalQuestions: (6, 6),
    GaussianMixtures: (100, 500),
    DistributionFamilies: (200, 200),
}


@pytest.fixture(params=SIZES, ids=lambda task: task.__name__)
def task(request):
    return request.param


def assert_same(actual, expected):
    torch.testing.assert_close(actual.to_dict(), expected.to_dict(), rtol=0, atol=0)


def test_a_batch_is_what_pygs_loader_gives(task):
    dataset = task(20, sizes=(3, 9))
    assert_same(dataset.batch(), next(iter(DataLoader(dataset, 20))))
    for part in (dataset, dataset[5:15], dataset.shuffle(), dataset[2:][[7, 1, 3, 4]].to("cpu")):
        batch = part.batch(torch.tensor([3, 0, 3, -1]))
        assert_same(batch, Batch.from_data_list([part[i] for i in (3, 0, 3, -1)]))
        assert_same(batch[1], part[0])


def test_the_seed_decides_the_sets(task):
    assert_same(task(5, seed=1).batch(), task(5, seed=1).batch())
    assert task(30, seed=1).batch().y.tolist() != task(30, seed=2).batch().y.tolist()
    torch.manual_seed(4)
    first, second = task(5, seed=None), task(5, seed=None)
    torch.manual_seed(4)
    assert task(5, seed=None).seed == first.seed != second.seed


def test_default_sizes(task):
    sizes = task(3000).batch().ptr.diff()
    assert (sizes.min(), sizes.max()) == SIZES[task]


def test_describes_the_model_that_it_needs(task):
    dataset = task(8, sizes=(task.smallest_set, 5))
    options = {"level": dataset.level, "condition_channels": dataset.condition_channels}
    model = create_model("simple", dataset.in_channels, dataset.out_channels, **options)
    if task is GaussianMixtures:
        assert model(dataset.batch()).shape == (8, 4 * (1 + 2 + 2))
    else:
        assert task_loss(model, dataset.batch()).isfinite()


def test_changing_an_item_leaves_the_dataset_alone():
    dataset = Maximum(3)
    dataset[0].x.zero_()
    dataset.batch([0]).x.zero_()
    assert dataset[0].x.all()


def test_transform_runs_on_each_set_of_a_batch():
    assert Outlines(4, transform=Center()).batch([1, 2])[1].pos.mean(0).abs().max() < 1e-6


def test_moves_to_a_device_and_leaves_the_original():
    dataset = Maximum(4)
    assert {value.device.type for _, value in dataset.to("meta").batch([2, 1])} == {"meta"}
    assert dataset.batch().x.is_cpu


def test_outlines_have_their_shape_at_any_angle_and_size():
    data = Outlines(300, sizes=400, noise=0).batch()
    points = torch.view_as_complex(data.pos).view(300, 400)
    size = points.abs().amax(1)
    # A regular polygon's sides come as near as cos(π / corners) of its corners' distance.
    nearest = torch.tensor([1, 0.5**0.5, 0.5])[data.y]
    torch.testing.assert_close(points.abs().amin(1) / size, nearest, atol=0.04, rtol=0)
    assert 0.095 < size.min() < 0.11 and 0.95 < size.max() < 1.001
    corners = points[torch.arange(300), points.abs().argmax(1)] / size
    assert (corners[data.y == 1] ** 4).mean().abs() < 0.25


def test_outline_noise_is_a_share_of_the_size():
    data = Outlines(100, scale=(50, 50), noise=0.02).batch()
    assert data.pos[data.y[data.batch] == 0].norm(dim=1).std() == pytest.approx(1, abs=0.1)


def test_maximum():
    dataset = Maximum(300)
    assert all(data.y == data.x.max() for data in dataset)
    assert dataset.batch().x.unique().tolist() == list(range(1, 100))


def test_the_odd_element_alone_breaks_the_agreement():
    for data in OddOneOut(50, noise=0):
        (odd,), rest = data.x[data.y == 1], data.x[data.y == 0]
        shared = (rest == rest[0]).all(0)
        assert shared.sum() == 2 and ((odd - rest[0])[shared].abs() >= 0.5).all()


def test_neither_place_nor_values_give_the_odd_element_away():
    data = OddOneOut(4000, sizes=4).batch()
    assert data.y.view(-1, 4).float().mean(0).tolist() == pytest.approx([0.25] * 4, abs=0.03)
    levels = torch.linspace(0.1, 0.9, 9)
    odd, rest = (data.x[data.y == k].flatten().quantile(levels) for k in (1, 0))
    torch.testing.assert_close(odd, rest, atol=0.03, rtol=0)


def test_relational_answers():
    places = set()
    for data in RelationalQuestions(200, sizes=(2, 9)):
        colours, shapes = data.x[:, :6].argmax(1).tolist(), data.x[:, 6:].argmax(1)
        colour, farthest = int(data.condition[0, :6].argmax()), data.condition[0, 7]
        assert colours.count(colour) == 1 and len(set(colours)) == min(len(colours), 6)
        places.add(named := colours.index(colour))
        by_distance = (data.pos - data.pos[named]).norm(dim=1).argsort()
        assert data.y == shapes[by_distance[-1 if farthest else 1]]
    assert places == set(range(9))


def test_families_differ_in_shape_alone():
    data = DistributionFamilies(400).batch()
    x = (data.x.view(400, 200) - data.mean[:, None]) / data.variance[:, None].sqrt()
    # Mean, variance, mean distance from the mean, and share under the mean.
    expected = [
        [0, 1, 2 / np.e, 1 - 1 / np.e],
        [0, 1, 0.798, 0.5],
        [0, 1, 0.707, 0.5],
        [0, 1, 0.866, 0.5],
    ]
    for family, values in enumerate(expected):
        own = x[data.y == family]
        found = [own.mean(), own.var(), own.abs().mean(), (own < 0).float().mean()]
        assert torch.stack(found).tolist() == pytest.approx(values, abs=0.03)
    assert data.mean.abs().max() <= 1 and 0.5 <= data.variance.min() < data.variance.max() <= 2


def test_the_true_mixtures_score_what_lee_et_al_report():
    data = GaussianMixtures(2000, sizes=50).batch()
    truth = {key: data[key] for key in ("logits", "means", "stds")}
    score = mixture_log_likelihood(data.pos, data.batch, **truth).mean()
    assert score.item() == pytest.approx(-1.473, abs=0.015)
    assert (data.pos - data.means[data.batch, data.y]).std() == pytest.approx(0.3, abs=0.003)


def test_mixture_log_likelihood_agrees_with_torch():
    pos, batch = random_sets((7, 0, 1, 4, 0), 3, dtype=torch.float64)
    batch = batch[torch.randperm(len(batch))]
    logits, means = torch.randn(5, 2).double(), torch.randn(5, 2, 3).double()
    stds = torch.rand_like(means) + 0.01
    expected = torch.zeros(5).double()
    for i in (0, 2, 3):
        parts = distributions.Independent(distributions.Normal(means[i], stds[i]), 1)
        mixture = distributions.MixtureSameFamily(
            distributions.Categorical(logits=logits[i]), parts
        )
        expected[i] = mixture.log_prob(pos[batch == i]).mean()
    actual = mixture_log_likelihood(pos, batch, logits=logits, means=means, stds=stds)
    torch.testing.assert_close(actual, expected)


def test_mixture_log_likelihood_treats_its_input_as_sets():
    mixture = {"logits": torch.randn(3), "means": torch.randn(3, 2), "stds": torch.ones(3, 2)}

    def score(x, batch, size):
        return mixture_log_likelihood(
            x, batch, **{key: value.expand(size, *value.shape) for key, value in mixture.items()}
        )

    assert_set_function(score, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Maximum(0), "num_sets must be a whole number of 1 or more, got 0"),
        (lambda: Maximum(1e3), "num_sets must be a whole number"),
        (lambda: Maximum(10**9), "at most 100,000,000 elements"),
        (lambda: Maximum(5, sizes=(4, 3)), "largest size .* 4 or more, got 3"),
        (lambda: Maximum(5, seed=-1), "seed"),
        (lambda: Maximum(5, below=1), "below"),
        (lambda: Maximum(5).batch([0.5]), "integer indices"),
        (lambda: OddOneOut(5, sizes=2), "smallest size .* 3 or more"),
        (lambda: OddOneOut(5, channels=2, shared=3), "channels .* 3 or more"),
        (lambda: RelationalQuestions(5, sizes=1), "smallest size"),
        (lambda: Outlines(5, scale=(0, 1)), "scale"),
        (lambda: Outlines(5, noise=float("nan")), "noise"),
        (lambda: GaussianMixtures(5, std=0), "std above 0"),
        (
            lambda: mixture_log_likelihood(
                torch.ones(3, 2),
                logits=torch.ones(1, 4),
                means=torch.ones(1, 4, 2),
                stds=torch.ones(1, 4),
            ),
            r"\[1, 4, 2\], \[1, 4\]\]",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_index_past_the_end_is_refused():
    with pytest.raises(IndexError, match="there are 2 sets"):
        Maximum(5)[:2].batch([2])
