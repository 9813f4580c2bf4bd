import copy
import warnings

import pytest
import torch
from torch import nn
from torch_geometric.nn import PointNetConv

from pyg_sets.data import SetLayout
from pyg_sets.nn import FeaturePropagation, MultiScaleSetAbstraction, SetAbstraction, SharedMLP
from pyg_sets.nn.abstraction import order_points
from pyg_sets.ops import grouping
from pyg_sets.ops.backend import portable
from pyg_sets.testing import random_sets

SIZES = (200, 0, 3, 60)


def stock(mlp):
    parts = [part for layer in copy.deepcopy(mlp).layers for part in layer.children()]
    return nn.Sequential(*parts)


@pytest.mark.parametrize("other_devices", [False, True], ids=["cpu", "portable"])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("r", [0.25, None])
@pytest.mark.parametrize(
    "widths, linear",
    [([7, 12], True), ([15, 12], False), ([7, 12, 9], False), ([15, 12, 9, 20], False)],
    ids=["linear", "one layer", "narrow input", "three"],
)
def test_agrees_with_pygs_pointnet_conv(r, widths, linear, training, other_devices):
    rows, batch = random_sets(SIZES, widths[0], dtype=torch.float64)
    rows.requires_grad_()
    mlp = SharedMLP(widths, norm="batch", plain_last=linear)
    layer = SetAbstraction(mlp, ratio=0.4, r=r, k=12)
    conv = PointNetConv(add_self_loops=False)
    conv.local_nn = stock(layer.double().train(training).local_nn)
    points = order_points(rows[:, 3:], rows[:, :3], SetLayout.of(rows, batch))
    centres = layer.sample(points)
    edge_index = layer.neighbours(points, centres).edge_index()
    assert torch.equal(points.batch.batch[edge_index[0]], centres.batch.batch[edge_index[1]])

    def with_gradients(out, module):
        inputs = [rows, *module.parameters()]
        gradients = torch.autograd.grad(out.cos().sum(), inputs, retain_graph=True)
        return [out, *gradients, *module.buffers()]

    pos = points.pos, centres.pos
    expected = with_gradients(conv.train(training)((points.x, None), pos, edge_index), conv)
    on_edges = copy.deepcopy(layer)
    with portable(other_devices):
        fused = with_gradients(layer.summarise(points, centres), layer)
        given = with_gradients(on_edges.convolve(points.x, pos, edge_index), on_edges)
    torch.testing.assert_close(fused, expected)
    torch.testing.assert_close(given, expected)


def test_a_linear_map_keeps_its_digits_far_from_the_origin():
    pos = random_sets([300], 3, tied=True)[0]
    layer = SetAbstraction(SharedMLP([3, 8], plain_last=True), r=0.3, k=300).eval()
    near, far = (layer(None, pos + shift).x.sort(0).values for shift in (0, 4096))
    torch.testing.assert_close(far, near)


def test_agrees_with_a_loop_of_its_formula():
    rows, batch = random_sets(SIZES, 5)
    x, pos = rows[:, 3:], rows[:, :3]
    mlps = [SharedMLP([5, 8, 6]), nn.Linear(5, 4)]
    layer = MultiScaleSetAbstraction(
        mlps, ratio=0.25, r=[0.2, 0.4], k=[200, 200], scale_offsets=True
    )
    out = layer(x, pos, batch)
    assert out.batch.sizes.tolist() == [50, 0, 1, 15]
    assert torch.equal(out.pos, pos[out.rows])
    for actual, centre in zip(out.x, out.rows, strict=True):
        expected = []
        for mlp, r in zip(mlps, (0.2, 0.4), strict=True):
            near = (batch == batch[centre]) & ((pos - pos[centre]).norm(dim=1) < r)
            expected.append(mlp(torch.cat([x[near], (pos[near] - pos[centre]) / r], 1)).amax(0))
        torch.testing.assert_close(actual, torch.cat(expected))


def test_tiles_without_gradients_change_nothing(monkeypatch):
    monkeypatch.setattr(grouping, "_CPU_TILE", 4000)
    rows, batch = random_sets(SIZES, 5)
    layer = SetAbstraction(SharedMLP([5, 8, 6], norm="batch"), ratio=0.5, r=0.4, k=16)
    layer(rows[:, 3:], rows[:, :3], batch)  # Moves the running statistics.
    whole = layer.eval()(rows[:, 3:], rows[:, :3], batch).x
    with torch.inference_mode():
        torch.testing.assert_close(layer(rows[:, 3:], rows[:, :3], batch).x, whole)


def test_sampling_is_random_only_in_training():
    pos, layer = torch.rand(100, 3), SetAbstraction(SharedMLP([3, 4]), num_samples=5)

    def rows(seed):
        torch.manual_seed(seed)
        return layer(None, pos).rows.tolist()

    assert rows(1) == rows(1) != rows(2)
    layer.eval()
    assert rows(1) == rows(2)


def test_warns_once_when_the_radius_does_not_suit_the_scale():
    layer = SetAbstraction(SharedMLP([3, 4]), ratio=0.5, r=0.2)
    with pytest.warns(UserWarning, match="100% of the balls of radius 0.2 hold only their centre"):
        layer(None, 1000 * torch.rand(300, 3))
    with warnings.catch_warnings(action="error"):
        layer(None, 1000 * torch.rand(300, 3))
        SetAbstraction(SharedMLP([3, 4]), ratio=0.5, r=0.2)(None, torch.rand(300, 3))


def test_feature_propagation_agrees_with_a_loop():
    coarse, batch = random_sets((9, 2), 7)
    fine, fine_batch = random_sets((20, 5), 5, seed=1)
    layer = FeaturePropagation(nn.Linear(4 + 2, 3))
    out = layer(coarse[:, 3:], coarse[:, :3], batch, fine[:, 3:], fine[:, :3], fine_batch)
    for actual, point, owner in zip(out, fine, fine_batch, strict=True):
        own = coarse[batch == owner]
        squared, near = (own[:, :3] - point[:3]).square().sum(1).sort()
        weights = 1 / squared[:3]
        mean = weights @ own[near[:3], 3:] / weights.sum()
        torch.testing.assert_close(actual, layer.local_nn(torch.cat([mean, point[3:]])))


@pytest.mark.parametrize(
    "options", [{"ratio": 2}, {"ratio": 0.5, "num_samples": 3}, {"r": -1}, {"k": 0}], ids=str
)
def test_bad_options(options):
    with pytest.raises(ValueError, match="got"):
        SetAbstraction(nn.Identity(), **options)
