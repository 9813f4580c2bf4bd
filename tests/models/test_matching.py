import math

import pytest
import torch
from torch import nn
from torch_geometric.data import Data

from pyg_sets.data import from_list
from pyg_sets.models import MatchingNetwork
from pyg_sets.nn import SubtractContext
from pyg_sets.ops.backend import portable
from pyg_sets.testing import assert_set_function, random_sets
from tests.devices import needs_card

SUPPORT, QUERIES = (12, 0, 1, 5, 0), (3, 2, 2, 0, 0)


def small(**options):
    return MatchingNetwork(nn.Linear(3, 4), 4, heads=2, **options)


def as_data(x, batch, size, y=None):
    return Data(x=x, y=y, batch=batch, ptr=torch.zeros(size + 1))


def shuffled(sizes, classes=3, seed=0):
    x, batch = random_sets(sizes, 3, seed=seed, dtype=torch.float64)
    return as_data(x, batch[torch.randperm(len(x))], len(sizes), torch.randint(classes, (len(x),)))


def by_pixels(channels, scale):
    """A network that compares the inputs as they are."""
    model = MatchingNetwork(nn.Identity(), channels, scale=scale)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


@pytest.mark.parametrize("classes", [3, 7], ids=["few classes", "more classes than channels"])
@pytest.mark.parametrize("other_devices", [False, True])
def test_values_and_gradients_agree_with_a_loop(classes, other_devices):
    model, support, query = small().double(), shuffled(SUPPORT, classes), shuffled(QUERIES, seed=1)
    with portable(other_devices):
        actual = model(support, query, classes)

    expected = torch.full_like(actual, 1 / classes)
    for row, episode in enumerate(query.batch):
        if (own := support.batch == episode).any():
            keys = model.support_nn(model.encoder(support.x[own]))
            asked = model.query_nn(model.encoder(query.x[[row]]), keys)
            weights = (10 * torch.cosine_similarity(asked, keys)).softmax(0)
            expected[row] = torch.stack(
                [weights[support.y[own] == k].sum() for k in range(classes)]
            )
    torch.testing.assert_close(actual, expected.log())
    present = expected > 0
    losses = actual[present].sum(), expected[present].log().sum()
    torch.testing.assert_close(*(torch.autograd.grad(v, list(model.parameters())) for v in losses))


def test_by_hand():
    # The cosines are 1, 0 and −1, so the weights are as 4 : 2 : 1.
    support = from_list([[[3.0, 0], [0, 1], [-2, 0]]], y=[0, 2, 0])
    out = by_pixels(2, math.log(2))(support, from_list([[[5.0, 0]]]))
    torch.testing.assert_close(out, torch.tensor([[5 / 7, 0, 2 / 7]]).log())


def test_the_least_likely_class_stays_finite_at_the_largest_scale():
    model, query = by_pixels(2, 30), from_list([[[1.0, 0]]])
    query.x.requires_grad_()
    out = model(from_list([[[1.0, 0], [-1, 0]]], y=[0, 1]), query)
    assert out[0].tolist() == pytest.approx([0, -60], abs=1e-3)
    assert torch.autograd.grad(out[0, 1], query.x)[0].isfinite().all()


@pytest.mark.parametrize("support_nn", [None, SubtractContext(4, 4)], ids=["attention", "own"])
def test_treats_the_support_as_sets(support_nn):
    model = small(support_nn=support_nn).eval()

    def classify(x, batch, size):
        query = from_list([torch.ones(1, 3)] * size)
        return model(as_data(x, batch, size, (x[:, 1] > 0).long()), query, 2).exp()

    assert_set_function(classify, 3)


@pytest.mark.parametrize("examples", [4, 0])
def test_treats_the_queries_as_sets(examples):
    model, known = small().eval(), torch.randn(examples, 3)

    def classify(x, batch, size):
        support = from_list([known] * size)
        support.y = torch.arange(examples * size) % 2
        return model(support, as_data(x, batch, size), 2)

    assert_set_function(classify, 3, level="element")


def test_renumbering_the_classes_only_moves_the_columns():
    model, support, query = small(), shuffled(SUPPORT), shuffled(QUERIES, seed=1)
    expected, names = model(support, query, 3), torch.tensor([2, 0, 1])
    support.y = names[support.y]
    torch.testing.assert_close(model(support, query, 3)[:, names], expected)


def test_an_example_changes_how_the_others_compare():
    model, x, query = small(), torch.randn(3, 3), from_list([torch.randn(1, 3)])
    two, three = (model(from_list([x[:n]], y=range(n)), query)[0, :2].diff() for n in (2, 3))
    assert (two - three).abs() > 1e-3


@pytest.mark.parametrize("other_devices", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_votes_in_float32(dtype, other_devices):
    model, support, query = small(), shuffled(SUPPORT), shuffled(QUERIES, seed=1)
    with portable(other_devices), torch.autocast("cpu", dtype):
        out = model(support, query, 3)
    torch.testing.assert_close(out, model(support, query, 3), atol=0.3, rtol=0)


def test_one_example_and_one_query_train():
    model = MatchingNetwork(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), 4)
    out = model(Data(x=torch.randn(1, 3), y=torch.tensor([1])), Data(x=torch.randn(1, 3)))
    out[0, 1].backward()
    assert out.exp()[0].tolist() == pytest.approx([0, 1])
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("y", "query", "message"),
    [
        (None, [torch.ones(1, 3)], "each of 2 rows, got None"),
        ([0.0, 1.0], [torch.ones(1, 3)], "integer class id"),
        ([0], [torch.ones(1, 3)], r"each of 2 rows, got torch.int64 \[1\]"),
        ([0, 2], [torch.ones(1, 3)], "under 2, got 0 to 2"),
        ([-1, 1], [torch.ones(1, 3)], "got -1 to 1"),
        ([0, 1], [torch.ones(1, 3)] * 2, "1 episodes of 3 channels, but query has 2 of 3"),
        ([0, 1], [torch.ones(1, 5)], "query has 1 of 5"),
    ],
)
def test_bad_episodes(y, query, message):
    with pytest.raises(ValueError, match=message):
        small()(from_list([torch.ones(2, 3)], y=y), from_list(query), 2)


def test_bad_options():
    with pytest.raises(ValueError, match="at most 30, got 100"):
        small(scale=100)
    data = from_list([torch.ones(2, 3)], y=[0, 1])
    with pytest.raises(ValueError, match=r"encoder's output must have shape \[elements, 8\]"):
        MatchingNetwork(nn.Identity(), 8)(data, data)


@needs_card
def test_cuda_agrees_with_the_cpu():
    model, support, query = small().double(), shuffled(SUPPORT), shuffled(QUERIES, seed=1)
    expected = model(support, query, 3)
    torch.testing.assert_close(model.cuda()(support.cuda(), query.cuda(), 3).cpu(), expected)
