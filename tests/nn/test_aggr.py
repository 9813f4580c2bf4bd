import functools
import math

import pytest
import torch
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import GATConv, SAGEConv, aggr

from pyg_sets.data import SetLayout
from pyg_sets.nn import AttentionPool, DeepSetsPool, MultiPool, Pool, SeedPool, SharedMLP, TreePool

SIZES = (5, 0, 1, 37, 2, 0)
POOLS = {
    "Pool": lambda: Pool("mean"),
    "MultiPool": lambda: MultiPool(["max", "std", AttentionPool(4)], 4, 4),
    "DeepSetsPool": lambda: DeepSetsPool(SharedMLP([4, 8]), nn.Linear(8, 4)),
    "AttentionPool": lambda: AttentionPool(4, heads=2, gated=True),
    "SeedPool": lambda: SeedPool(4, 4, seeds=3, heads=2),
    "TreePool": lambda: TreePool(torch.logaddexp),
}
REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "std": functools.partial(torch.std, correction=0),
    "logsumexp": torch.logsumexp,
}


@pytest.fixture(params=POOLS)
def pool(request):
    return POOLS[request.param]()


@pytest.fixture
def index():
    return SetLayout.from_sizes(SIZES).batch[torch.randperm(sum(SIZES))]


def assert_formula(pool, formula, index):
    x = torch.randn(len(index), 4, dtype=torch.float64, requires_grad=True)
    actual = pool.double()(x, index, dim_size=len(SIZES))
    nothing = actual.new_zeros(actual.size(1))
    expected = torch.stack([formula(x[index == i]) if n else nothing for i, n in enumerate(SIZES)])
    grad, inputs = torch.randn_like(actual), [x, *pool.parameters()]
    found = ([out, *torch.autograd.grad(out, inputs, grad)] for out in (actual, expected))
    torch.testing.assert_close(*found)


def test_every_way_to_give_the_sets(pool):
    x, sets = torch.randn(sum(SIZES), 4), SetLayout.from_sizes(SIZES)
    expected = pool(x, sets.batch, dim_size=6)
    assert isinstance(pool, aggr.Aggregation)
    assert expected.shape == (6, 4) and not expected[[1, 5]].any()
    for given in ({"ptr": sets.ptr}, {"index": sets}, {"index": sets.batch, "ptr": sets.ptr}):
        torch.testing.assert_close(pool(x, **given), expected)
    torch.testing.assert_close(pool(x, sets.batch), expected[:5])
    torch.testing.assert_close(pool(x[:5]), expected[:1])
    assert torch.equal(pool(x[:0], sets.batch[:0], dim_size=2), torch.zeros(2, 4))
    assert pool(x[:0], sets.batch[:0]).shape == (0, 4)


def test_other_dimensions_are_pooled_apart(pool, index):
    x = torch.randn(len(index), 3, 4)
    expected = torch.stack([pool(x[:, head], index) for head in range(3)], dim=1)
    torch.testing.assert_close(pool(x, index, dim=0), expected)
    torch.testing.assert_close(pool(x.transpose(0, 1), index), expected.transpose(0, 1))


def test_bad_calls(pool):
    x = torch.ones(3, 4)
    with pytest.raises(ValueError, match="dim is 2"):
        pool(x, dim=2)
    with pytest.raises(ValueError, match="between 0 and 1, got values from 0 to 2"):
        pool(x, torch.arange(3), dim_size=2)


@pytest.mark.parametrize("conv", [SAGEConv, functools.partial(GATConv, heads=2)])
def test_trains_inside_a_convolution(pool, conv):
    layer, x = conv(4, 4, aggr=pool), torch.randn(9, 4)
    edges = torch.randint(8, (2, 30))
    out = layer(x, edges)
    in_order = EdgeIndex(edges, sparse_size=(9, 9)).sort_by("col")[0]
    torch.testing.assert_close(layer(x, in_order), out)
    out.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("conv", [SAGEConv, functools.partial(GATConv, heads=2)])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_reductions_replace_pygs(conv, reduce):
    ours, theirs = conv(4, 3, aggr=Pool(reduce)), conv(4, 3, aggr=reduce)
    theirs.load_state_dict(ours.state_dict())
    x, edges = torch.randn(9, 4), torch.randint(8, (2, 30))
    torch.testing.assert_close(ours(x, edges), theirs(x, edges))


def test_sage_sizes_itself_for_several_pools():
    conv = SAGEConv(4, 3, aggr=MultiPool(["mean", "max"]))
    assert conv.lin_l.in_channels == 8
    assert conv(torch.randn(9, 4), torch.randint(8, (2, 30))).shape == (9, 3)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_pool(index, reduce):
    assert_formula(Pool(reduce), lambda x: REDUCTIONS[reduce](x, 0), index)


def test_multi_pool(index):
    pool = MultiPool(["sum", Pool("min"), aggr.MeanAggregation()])
    assert_formula(pool, lambda x: torch.cat([x.sum(0), x.amin(0), x.mean(0)]), index)


@pytest.mark.parametrize("local", [nn.Linear, lambda *widths: SharedMLP(widths, plain_last=True)])
def test_deep_sets_pool(index, local):
    phi, rho = local(4, 6), nn.Linear(6, 3)
    assert_formula(DeepSetsPool(phi, rho), lambda x: rho(phi(x).sum(0)), index)


@pytest.mark.parametrize("options", [{}, {"hidden_channels": 3}, {"gated": True}], ids=str)
def test_attention_pool(index, options):
    pool = AttentionPool(4, heads=2, **options)

    def weights(x):
        keys = pool.hidden(x) if options else x
        if pool.gated:
            keys = keys[:, :4].tanh() * keys[:, 4:].sigmoid()
        elif options:
            keys = keys.tanh()
        return (keys @ pool.query.weight.T).softmax(0)

    assert_formula(pool, lambda x: (weights(x).repeat_interleave(2, dim=1) * x).sum(0), index)
    x = torch.randn(len(index), 4).double()
    _, found = pool(x, index, return_weights=True)
    torch.testing.assert_close(found[index == 3], weights(x[index == 3]))


def test_tree_pool(index):
    def function(a, b):
        calls.append(len(a))
        return a + b + a * b

    calls = []
    TreePool(function)(torch.ones(len(index), 1), index)
    assert len(calls) == math.ceil(math.log2(37)) and sum(calls) == 4 + 36 + 1
    assert_formula(TreePool(function), lambda x: functools.reduce(function, x), index)


def test_tree_pool_takes_integers():
    x = torch.tensor([12, 7, 18, 30])
    assert TreePool(torch.gcd)(x, torch.tensor([0, 1, 0, 0]), dim=0).tolist() == [6, 7]


def test_bad_options():
    with pytest.raises(ValueError, match="keep its arguments' shape"):
        TreePool(lambda a, b: torch.cat([a, b], dim=1))(torch.ones(2, 1))
    with pytest.raises(ValueError, match="must be a list"):
        MultiPool("max")
    with pytest.raises(ValueError, match="needs in_channels"):
        MultiPool(["max"], out_channels=3)
    with pytest.raises(ValueError, match="positive integer"):
        AttentionPool(4, hidden_channels=0)
