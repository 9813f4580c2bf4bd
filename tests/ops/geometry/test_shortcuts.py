"""The grid for one large set and the single call for one small set give the general results."""

import math

import pytest
import torch

from pyg_sets.data import SetLayout
from pyg_sets.ops import geometry
from pyg_sets.ops.cpu import grid, neighbours


def cloud(kind, size, dim=3):
    pos = torch.rand(size, dim, generator=torch.Generator().manual_seed(size))
    if kind == "lattice":
        return (pos * 20).round() / 20
    if kind == "sorted":
        return pos[pos[:, 0].argsort()]
    if kind == "flat":
        return pos * torch.arange(dim).clamp(max=1)
    if kind == "outliers":
        pos[5::700] = torch.tensor([math.nan, math.inf, -1e30, 7, -3, 1e6, 2, 9, 4])[:, None]
    return pos + 1000 * (kind == "far")


@pytest.mark.parametrize("kind", ["even", "lattice", "sorted", "flat", "far", "outliers"])
@pytest.mark.parametrize(("dim", "r", "k"), [(3, 0.1, 5), (3, 0.05, 32), (3, 0, 2), (5, 0.14, 1)])
def test_the_grid_finds_what_a_scan_finds(kind, dim, r, k, monkeypatch):
    pos, used = cloud(kind, 6001, dim), []
    centres = torch.cat([pos[::5], 3 * torch.rand(200, dim) - 1])
    arguments = pos, centres, SetLayout.of(pos), SetLayout.of(centres), r, k

    def watched(*args):
        used.append(grid.search_grid(*args))
        return used[0]

    monkeypatch.setattr(neighbours, "search_grid", watched)
    found = geometry.ball_neighbours(*arguments)
    assert used == [True]
    monkeypatch.setattr(neighbours, "SCAN_LIMIT", math.inf)
    torch.testing.assert_close(found, geometry.ball_neighbours(*arguments))


@pytest.mark.parametrize("r", [0.6, math.inf])
def test_a_crowded_grid_gives_way_to_the_tree(r):
    pos = cloud("even", 6001)
    assert not grid.search_grid(pos, pos, r, r * r, None, None)
    assert geometry.radius(pos, pos[:300], r, max_num_neighbors=4).size(1) == 1200


@pytest.mark.parametrize("kind", ["even", "lattice", "far"])
@pytest.mark.parametrize(("size", "dim"), [(1, 3), (2, 3), (17, 4), (50, 3), (256, 3)])
def test_one_small_set_gives_what_a_batch_of_it_gives(kind, size, dim):
    x = cloud(kind, size, dim).T.contiguous().T.requires_grad_()
    y = x[::2] + 0.01
    in_x, in_y = (torch.zeros(len(side), dtype=torch.long) for side in (x, y))
    calls = [
        lambda a, b: geometry.fps(x, a),
        lambda a, b: geometry.fps(x, a, num_samples=20, random_start=False),
        lambda a, b: geometry.radius(x, y, 0.3, a, b, 7),
        lambda a, b: geometry.radius(x, y, 5.0, a, b, 10**6),
        lambda a, b: geometry.knn(x, y, 20, a, b),
        lambda a, b: geometry.radius_graph(x, 0.3, a, max_num_neighbors=3),
        lambda a, b: geometry.radius_graph(x, 0.0, a),
        lambda a, b: geometry.knn_graph(x, 3, a, flow="target_to_source"),
        lambda a, b: geometry.knn_graph(x, 3, a, loop=True),
    ]
    for call in calls:
        torch.manual_seed(0)
        alone = call(None, None)
        torch.manual_seed(0)
        assert torch.equal(alone, call(in_x, in_y))
