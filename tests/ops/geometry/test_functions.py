import inspect
import math

import pytest
import torch
import torch_geometric.nn

from pyg_sets.data.layout import SetLayout
from pyg_sets.ops import geometry
from pyg_sets.ops.geometry import fps, knn, knn_graph, knn_interpolate, radius, radius_graph
from tests.ops.geometry import twins

SEARCHES = {
    "fps": lambda x, batch=None: fps(x, batch, random_start=False),
    "radius": lambda x, batch=None: radius(x, x, 0.5, batch, batch, 5),
    "knn": lambda x, batch=None: knn(x, x, 5, batch, batch),
    "radius_graph": lambda x, batch=None: radius_graph(x, 0.5, batch, max_num_neighbors=5),
    "knn_graph": lambda x, batch=None: knn_graph(x, 5, batch),
}
every_search = pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)


def pairs(edges):
    return sorted(map(tuple, edges.T.tolist()))


def distances(x, y, batch_x, batch_y):
    apart = batch_y[:, None] != batch_x
    return (y[:, None] - x).norm(dim=2).masked_fill(apart, math.inf)


@pytest.mark.parametrize("name", [*SEARCHES, "knn_interpolate"])
def test_arguments_and_defaults_are_those_of_pyg(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert arguments(geometry) == arguments(torch_geometric.nn)


@pytest.mark.parametrize("dim", [1, 2, 3, 20])
def test_unsorted_batches_match_dense_distances(dim):
    x, y = torch.rand(90, dim), torch.rand(40, dim)
    batch_x, batch_y = torch.randint(3, (90,)), torch.randint(4, (40,))
    dense, r = distances(x, y, batch_x, batch_y), 0.3 * dim**0.5
    edges = radius(x, y, r, batch_x, batch_y, max_num_neighbors=90)
    assert pairs(edges) == pairs((dense < r).nonzero().T)
    assert (edges[0].diff() >= 0).all()
    nearest, rows = dense.topk(4, largest=False)
    centre, slot = nearest.isfinite().nonzero(as_tuple=True)
    assert torch.equal(knn(x, y, 4, batch_x, batch_y), torch.stack([centre, rows[centre, slot]]))


@pytest.mark.parametrize("loop", [False, True])
def test_graphs_match_dense_distances(loop):
    x, batch = torch.rand(60, 3), torch.randint(2, (60,))
    dense = distances(x, x, batch, batch).fill_diagonal_(0 if loop else math.inf)
    edges = radius_graph(x, 0.4, batch, loop)
    assert pairs(edges.flip(0)) == pairs((dense < 0.4).nonzero().T)
    assert torch.equal(radius_graph(x, 0.4, batch, loop, flow="target_to_source"), edges.flip(0))
    edges = knn_graph(x, 3, batch, loop)
    assert torch.equal(edges[0], dense.topk(3, largest=False).indices.flatten())
    assert torch.equal(edges[1], torch.arange(60).repeat_interleave(3))


@pytest.mark.parametrize("kind", ["random", "identical"])
@pytest.mark.parametrize("loop", [False, True])
def test_graphs_have_exactly_k_neighbours_in_a_crowd(kind, loop):
    x, _ = twins.cloud(kind, [50])
    for edges in radius_graph(x, 9.0, loop=loop, max_num_neighbors=4), knn_graph(x, 4, loop=loop):
        assert edges[1].bincount().tolist() == [4] * 50
        assert loop or (edges[0] != edges[1]).all()


@pytest.mark.parametrize("cap", [300, 10**12])
def test_a_generous_cap_finds_whole_balls(cap):
    x = torch.cat([torch.rand(200, 2) * 9, torch.rand(700, 2) * 0.01])[torch.randperm(900)]
    batch = (torch.rand(900) < 0.02).long()
    inside = distances(x, x, batch, batch).fill_diagonal_(math.inf) < 0.5
    source, centre = radius_graph(x, 0.5, batch, max_num_neighbors=cap)
    assert inside[centre, source].all() and (centre.diff() >= 0).all()
    assert len((centre * 900 + source).unique()) == len(centre)
    assert torch.equal(centre.bincount(minlength=900), inside.sum(1).clamp(max=cap))


def test_cosine_ranks_by_angle():
    x = torch.tensor([[9.0, 0.0], [0.1, 0.1], [0.0, 0.0], [-1.0, 3.0], [0.3, -1.0]])
    assert knn(x, torch.tensor([[1.0, 0.0]]), 5, cosine=True)[1].tolist() == [0, 1, 4, 2, 3]
    assert knn_graph(x[[0, 1, 3]], 1, cosine=True)[0].tolist() == [1, 0, 1]


def test_fps_takes_the_count_asked_for():
    x = torch.rand(732, 3)
    assert len(fps(x, ratio=100 / 732)) == len(fps(x, num_samples=100)) == 100
    batch = (torch.arange(732) < 7).long() * 2
    assert batch[fps(x, batch, num_samples=9)].tolist() == [0] * 9 + [2] * 7


@pytest.mark.parametrize("size", [20, 6000])
def test_fps_gives_distinct_rows_beyond_the_distinct_positions(size):
    x = torch.randint(2, (size, 2)).float()
    assert fps(x, ratio=1.0).sort().values.tolist() == list(range(size))


@pytest.mark.parametrize(("size", "count"), [(50, 10), (9000, 900)])
def test_the_seed_governs_the_start(size, count):
    x = torch.rand(size, 3)

    def run(seed):
        torch.manual_seed(seed)
        return fps(x, num_samples=count)

    rows = run(0)
    assert torch.equal(rows, run(0))
    assert len({int(run(seed)[0]) for seed in range(8)}) > 4
    assert rows[1] == (x - x[rows[0]]).norm(dim=1).argmax()


def test_fps_starts_at_the_first_point_in_canonical_order():
    x = torch.rand(50, 3)
    assert fps(x, random_start=False)[0] == geometry.canonical_order(x, SetLayout.of(x))[0]


@every_search
def test_results_ignore_the_order_of_rows_and_the_other_sets(search):
    def as_points(result, names):
        return names[result].tolist() if result.dim() == 1 else pairs(names[result])

    x = torch.cartesian_prod(*[torch.arange(5) / 4] * 3)  # Full of ties.
    expected = as_points(search(x), torch.arange(125))
    for order in torch.arange(125), torch.randperm(125), x[:, 2].argsort():
        assert as_points(search(x[order]), order) == expected
    others = torch.rand(5000, 3)  # Large enough to change the kernel.
    result = search(torch.cat([x, others]), (torch.arange(5125) >= 125).long())
    assert as_points(result[..., : len(expected)], torch.arange(125)) == expected


def test_a_full_ball_is_sampled_fairly():
    batch = SetLayout.from_sizes(range(300, 3300, 50))
    x = torch.rand(batch.num_elements, 3) * 2 - 1
    centres = torch.full((60, 3), 0.2)
    offsets = x[radius(x, centres, 0.8, batch, torch.arange(60))[1]] - 0.2
    assert len(offsets) == 60 * 32
    assert offsets.view(60, 32, 3).mean(1).abs().max() < 0.25
    assert offsets.mean(0).abs().max() < 0.03  # No corner wins,
    assert abs(offsets.norm(dim=1).mean() - 0.75 * 0.8) < 0.015  # and nor does the middle.


@every_search
def test_empty_and_single_points(search):
    assert search(torch.zeros(0, 3)).numel() == 0
    assert search(torch.zeros(0, 3), torch.zeros(0, dtype=torch.long)).numel() == 0
    assert not search(torch.ones(1, 3), torch.tensor([2])).any()


def test_empty_balls_small_sets_and_missing_sets():
    x, batch = torch.tensor([0.0, 1.0, 2.0]), torch.tensor([0, 0, 1])
    assert radius(x, x + 9, 1.0).shape == radius(x[:0], x, 1.0).shape == (2, 0)
    assert radius(x, x, 1.0).tolist() == [[0, 1, 2], [0, 1, 2]]  # The edge is outside.
    assert knn(x, x, 10**9, batch, torch.tensor([0, 1, 2])).tolist() == [[0, 0, 1], [0, 1, 2]]
    assert knn(x, x[:1], 1, batch, batch[:1], batch_size=5).tolist() == [[0], [0]]


@every_search
def test_layouts_halves_autocast_and_gradients_change_nothing(search):
    x, sets = twins.cloud("random", [30, 0, 9])
    for dtype in torch.float16, torch.bfloat16:
        expected = search(x.to(dtype).float(), sets.batch)
        with torch.autocast("cpu", dtype):
            assert torch.equal(search(x.to(dtype).requires_grad_(), sets), expected)


def test_distances_keep_their_precision():
    x = torch.tensor([0.0, 0.3, 0.1], dtype=torch.float64)
    assert knn(x + 5.6e9, x[:1] + 5.6e9, 3)[1].tolist() == [0, 2, 1]
    assert knn((x * 10).long() + 2**40, torch.tensor([2**40]), 3)[1].tolist() == [0, 2, 1]
    assert knn((x * 1e4).half(), x[:1].half(), 3)[1].tolist() == [0, 2, 1]


@every_search
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30])
def test_points_without_a_finite_distance_are_refused(search, value):
    x = torch.rand(9, 3)
    x[4, 1] = value
    with pytest.raises(ValueError, match=r"must be finite .* row 4"):
        search(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fps(x, ratio=512), ValueError, "at most 1, got 512; for a count"),
        (lambda x: fps(x, ratio=0), ValueError, "above 0"),
        (lambda x: fps(x, num_samples=2.5), TypeError, "num_samples must be an integer"),
        (lambda x: fps(x.numpy()), TypeError, "real tensor"),
        (lambda x: fps(x[:, :0]), ValueError, r"\[points, coordinates\]"),
        (lambda x: fps(x, torch.tensor([0, 1])), ValueError, "2 entries but x has 4 rows"),
        (lambda x: fps(x, torch.arange(4), batch_size=2), ValueError, "between 0 and 1"),
        (lambda x: knn(x, x, 0), ValueError, "k must be at least 1, got 0"),
        (lambda x: knn(x, x[:, :2], 1), ValueError, "3 coordinates but centres have 2"),
        (lambda x: knn(x, x, 1, torch.arange(4)), ValueError, "both batch_x and batch_y"),
        (lambda x: radius(x, x, -1.0), ValueError, "r must be 0 or more"),
        (lambda x: radius(x, x, math.nan), ValueError, "r must be 0 or more"),
        (lambda x: radius(x, x, None), TypeError, "r must be a number"),
        (lambda x: knn_graph(x, 1, flow="up"), ValueError, "flow must be"),
        (lambda x: knn_interpolate(x[:3], x, x), ValueError, "x has 3 rows"),
        (lambda x: knn_interpolate(x, x * math.nan, x), ValueError, "pos_x must be finite"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.rand(4, 3))


def test_interpolation_matches_the_formula():
    x, pos_x, pos_y = torch.randn(30, 4), torch.rand(30, 3), torch.rand(20, 3)
    batch_x, batch_y = torch.randint(2, (30,)), torch.randint(3, (20,))
    nearest, rows = distances(pos_x, pos_y, batch_x, batch_y).topk(3, largest=False)
    weights = nearest[:, :, None] ** -2
    expected = ((x[rows] * weights).sum(1) / weights.sum(1)).nan_to_num()  # The third set gets 0.
    torch.testing.assert_close(knn_interpolate(x, pos_x, pos_y, batch_x, batch_y), expected)
    arguments = x.double().requires_grad_(), pos_x, pos_y, batch_x, batch_y
    assert torch.autograd.gradcheck(knn_interpolate, arguments, fast_mode=True)


def test_interpolation_in_half_precision_and_among_equal_points():
    pos, _ = twins.cloud("grid", [400])
    x, shuffle = torch.randn(400, 2).half(), torch.randperm(400)
    with torch.autocast("cpu", torch.float16):
        result = knn_interpolate(x, pos.half(), pos.half())
    assert result.dtype == torch.float16 and result.isfinite().all()
    assert torch.equal(result, knn_interpolate(x[shuffle], pos[shuffle], pos))
