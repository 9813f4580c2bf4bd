import math

import pytest
import torch

from pyg_sets.data.layout import SetLayout
from pyg_sets.ops import geometry
from tests.ops.geometry import twins

SIZES = [0, 1, 17, 300, 0, 64, 700, 0]
CENTRE_SIZES = [2, 3, 0, 30, 1, 20, 20, 0]

every_kind = pytest.mark.parametrize("kind", twins.KINDS)
every_space = pytest.mark.parametrize(
    ("dim", "dtype"), [(1, torch.float32), (3, torch.float32), (6, torch.float64)]
)


def assert_matches_twin(name, *arguments):
    torch.testing.assert_close(
        getattr(geometry, name)(*arguments), getattr(twins, name)(*arguments)
    )


@every_kind
@every_space
def test_ragged_batches_match_the_twins(kind, dim, dtype):
    pos, sets = twins.cloud(kind, SIZES, dim, dtype)
    centres, centre_sets = twins.cloud(kind, CENTRE_SIZES, dim, dtype)
    assert_matches_twin("canonical_order", pos, sets)
    assert_matches_twin("canonical_order", pos, sets, torch.randint(3, (len(pos), 2)).float())
    assert_matches_twin("farthest_points", pos, sets, geometry.sample_sizes(sets, 1.0))
    for k, r in (1, 0.25), (20, 0.5), (100, math.inf), (3, 0.0):
        assert_matches_twin("ball_neighbours", pos, centres, sets, centre_sets, r, k)
        assert_matches_twin("nearest_neighbours", pos, centres, sets, centre_sets, k)


@every_kind
@pytest.mark.parametrize("dim", [2, 4])
def test_large_sets_match_the_twins(kind, dim):
    pos, sets = twins.cloud(kind, [0, 1, 17, 9000, 300], dim)
    centres, centre_sets = twins.cloud(kind, [2, 3, 0, 300, 1], dim)
    assert_matches_twin("farthest_points", pos, sets, geometry.sample_sizes(sets, num_samples=700))
    for r in 0.05, 0.25, 9.0:
        assert_matches_twin("ball_neighbours", pos, centres, sets, centre_sets, r, 20)


def test_a_cloud_that_is_built_in_pieces():
    pos, sets = twins.cloud("random", [5, 70_000])
    pos = (pos * 200).round()
    centres, centre_sets = pos[:260], SetLayout.from_sizes([2, 258])
    assert_matches_twin("farthest_points", pos, sets, geometry.sample_sizes(sets, num_samples=400))
    assert_matches_twin("ball_neighbours", pos, centres, sets, centre_sets, 12.0, 32)
    assert_matches_twin("nearest_neighbours", pos, pos[:9], sets, SetLayout.from_sizes([1, 8]), 40)


@pytest.mark.parametrize("sizes", [[], [0], [0, 0]])
def test_no_points(sizes):
    pos, sets = twins.cloud("random", sizes)
    centres, centre_sets = twins.cloud("random", [2] * len(sizes))
    assert len(geometry.canonical_order(pos, sets)) == 0
    assert len(geometry.farthest_points(pos, sets, geometry.sample_sizes(sets, 0.5))) == 0
    assert_matches_twin("ball_neighbours", pos, centres, sets, centre_sets, 1.0, 2)
    assert_matches_twin("nearest_neighbours", pos, centres, sets, centre_sets, 2)
    values = geometry.interpolate(pos, pos, centres, sets, centre_sets)
    assert torch.equal(values, torch.zeros_like(centres))


def test_the_order_ignores_the_order_of_rows_and_the_other_sets():
    pos, sets = twins.cloud("grid", [200, 90])
    rows = torch.cat([pos, torch.randint(2, (290, 2))], 1)
    expected = rows[geometry.canonical_order(pos, sets, rows[:, 3:])]
    shuffle = torch.randperm(290)
    mixed, mixed_sets = rows[shuffle], SetLayout.of(rows, sets.batch[shuffle])
    order = geometry.canonical_order(mixed[:, :3], mixed_sets, mixed[:, 3:])
    assert torch.equal(mixed[order], expected)
    alone = geometry.canonical_order(pos[200:], SetLayout.equal(1, 90), rows[200:, 3:])
    assert torch.equal(rows[200:][alone], expected[200:])


def test_the_order_of_a_grid_survives_noise():
    pos = torch.cartesian_prod(*[torch.linspace(-1, 1, 8, dtype=torch.float64)] * 3)
    noisy, sets = pos + 1e-7 * torch.randn_like(pos), SetLayout.of(pos)
    assert torch.equal(geometry.canonical_order(pos, sets), geometry.canonical_order(noisy, sets))


@pytest.mark.parametrize("scale", [1e-320, 1e-250, 1e305])
def test_the_order_at_extreme_scales(scale):
    pos, sets = twins.cloud("random", [100], dtype=torch.float64)
    assert_matches_twin("canonical_order", (pos - 0.5) * scale, sets)


def test_sample_sizes_are_safe_from_rounding():
    for size in range(100, 1100):
        assert geometry.sample_sizes(SetLayout.equal(1, size), 100 / size).max_size == 100
    sets = SetLayout.from_sizes([0, 1, 10, 11, 732])
    assert geometry.sample_sizes(sets, 0.1).host_sizes.tolist() == [0, 1, 1, 2, 74]
    assert geometry.sample_sizes(sets, num_samples=10).host_sizes.tolist() == [0, 1, 10, 10, 10]


def test_edge_index_has_sources_first():
    near = geometry.Neighbours(torch.tensor([[4, 5], [0, 0], [7, 7]]), torch.tensor([2, 0, 1]))
    assert near.edge_index().tolist() == [[4, 5, 7], [0, 0, 2]]


def test_interpolation_has_a_gradient_and_refuses_a_second():
    pos, sets = twins.cloud("random", [5, 0, 2], dtype=torch.float64)
    targets, target_sets = twins.cloud("random", [3, 1, 2], dtype=torch.float64)
    inputs = [t.requires_grad_() for t in (torch.randn(7, 2).double(), pos, targets)]
    assert torch.autograd.gradcheck(geometry.interpolate, (*inputs, sets, target_sets))
    with pytest.raises(RuntimeError, match="derivative"):
        torch.autograd.gradgradcheck(geometry.interpolate, (*inputs, sets, target_sets))


def test_interpolation_onto_the_sources_has_finite_gradients():
    pos, sets = twins.cloud("random", [6])
    x = torch.randn(6, 2)
    result = geometry.interpolate(x, pos.requires_grad_(), pos, sets, sets)
    torch.testing.assert_close(result, x)
    assert torch.autograd.grad(result.sum(), pos)[0].isfinite().all()


def test_interpolation_keeps_a_nan_in_its_set():
    pos, sets = twins.cloud("random", [2, 0, 4])
    targets, target_sets = twins.cloud("random", [1, 1, 1])
    x = torch.ones(6, 1)
    x[0] = pos[0] = torch.nan
    result = geometry.interpolate(x, pos, targets, sets, target_sets)
    torch.testing.assert_close(result[:, 0], torch.tensor([torch.nan, 0, 1]), equal_nan=True)


def test_layouts_that_do_not_fit_never_reach_a_kernel():
    pos, sets = twins.cloud("random", [2, 4])
    with pytest.raises(ValueError, match=r"cannot take \[3 3\] samples from sets of \[2 4\]"):
        geometry.farthest_points(pos, sets, SetLayout.equal(2, 3))
    with pytest.raises(ValueError, match="as many sets"):
        geometry.nearest_neighbours(pos, pos, sets, SetLayout.of(pos), 1)
    with pytest.raises(ValueError, match="6 elements but x has 5 rows"):
        geometry.ball_neighbours(pos[:5], pos, sets, sets, 1.0, 1)
    with pytest.raises(ValueError, match="grouped by set"):
        geometry.nearest_neighbours(pos, pos, SetLayout.of(pos, sets.batch.flip(0)), sets, 1)
    huge = torch.zeros(1, 3).expand(2**30 + 1, 3)
    with pytest.raises(ValueError, match="up to 1,073,741,824 points"):
        geometry.canonical_order(huge, SetLayout.of(huge))
