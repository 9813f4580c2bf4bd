import copy

import pytest
import torch
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import to_torch_csc_tensor

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.nn import AttentionBlock, CrossAttention, InducedAttention, SeedPool, SelfAttention

SIZES, SOURCE_SIZES = (9, 0, 1, 40, 3), (4, 2, 70, 1, 0)
VARIANTS = [
    {"form": form, "norm": norm}
    for form in ("transformer", "set_transformer")
    for norm in ("pre", "post", None)
] + [{"form": "bare"}]
variants = pytest.mark.parametrize(
    "options", VARIANTS, ids=lambda o: "-".join(map(str, o.values()))
)


def moved(layer):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return layer.double()


def shuffled(sizes, channels):
    batch = SetLayout.from_sizes(sizes).batch[torch.randperm(sum(sizes))]
    return torch.randn(len(batch), channels, dtype=torch.float64, requires_grad=True), batch


def complete(source_batch, batch):
    return (source_batch[:, None] == batch).nonzero().T


def assert_same(outputs, inputs):
    grad = torch.randn_like(outputs[0])
    first, *rest = (
        [out, *torch.autograd.grad(out, inputs, grad, materialize_grads=True)] for out in outputs
    )
    for other in rest:
        torch.testing.assert_close(other, first, rtol=1e-8, atol=1e-8)


def formula(block, x, source=None):
    """A block on one set."""

    def norm(place, step, rows):
        return block.norms[step](rows) if block.norm == place else rows

    x = (block.embed or nn.Identity())(x)
    normed = norm("pre", 0, x)
    source = normed if source is None else (block.source_norm or nn.Identity())(source)
    q, k, v = block.query(normed), block.key(source), block.value(source)
    width = q.size(1) if block.form == "set_transformer" else q.size(1) // block.heads
    heads = zip(*(part.chunk(block.heads, dim=1) for part in (q, k, v)), strict=True)
    mixed = torch.cat([(a @ b.T / width**0.5).softmax(1) @ c for a, b, c in heads], dim=1)
    if block.form == "bare":
        return block.out(mixed)
    h = norm("post", 0, x + block.out(mixed) if block.form == "transformer" else q + mixed)
    return norm("post", 1, h + block.feed_forward(norm("pre", 1, h)))


def per_set(function, batch, width):
    out = torch.zeros(len(batch), width, dtype=torch.float64)
    for index in batch.unique():
        out[batch == index] = function(index)
    return out


@variants
def test_self_attention_on_sets_on_graphs_and_by_formula(options):
    layer, (x, batch) = moved(SelfAttention(3, 6, heads=2, **options)), shuffled(SIZES, 3)
    looped = per_set(lambda i: formula(layer, x[batch == i]), batch, 6)
    on_graph = layer(x, edge_index=complete(batch, batch))
    assert isinstance(layer, MessagePassing)
    assert_same([looped, layer(x, batch), on_graph], [x, *layer.parameters()])


@variants
def test_cross_attention_on_sets_on_graphs_and_by_formula(options):
    layer = moved(CrossAttention(3, 6, source_channels=6, heads=2, **options))
    (x, batch), (source, owners) = shuffled(SIZES, 3), shuffled(SOURCE_SIZES, 6)
    looped = per_set(lambda i: formula(layer, x[batch == i], source[owners == i]), batch, 6)
    on_graph = layer(x, source, edge_index=complete(owners, batch))
    outputs = [looped, layer(x, source, batch, owners), on_graph]
    assert_same(outputs, [x, source, *layer.parameters()])


@pytest.fixture(params=[False, True], ids=["projected", "folded"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(AttentionBlock, "_folds", lambda *_: request.param)


@variants
def test_induced_attention_on_sets_on_graphs_and_by_formula(options, either_way):
    layer = moved(InducedAttention(3, 6, inducing_points=4, heads=2, **options))
    x, batch = shuffled(SIZES, 3)

    def induced(rows):
        return formula(layer.spread, rows, formula(layer.gather, layer.points, rows))

    looped = per_set(lambda i: induced(x[batch == i]), batch, 6)
    on_graph = layer(x, edge_index=complete(batch, batch))
    assert isinstance(layer, MessagePassing)
    assert_same([looped, layer(x, batch), on_graph], [x, *layer.parameters()])


def test_an_isolated_node_finds_nothing(either_way):
    layer, x = moved(InducedAttention(4, heads=2)), torch.randn(2, 4).double()
    expected = formula(layer.spread, x[:1], formula(layer.gather, layer.points, x[:0]))
    torch.testing.assert_close(layer(x, edge_index=torch.tensor([[0], [1]]))[:1], expected)


@variants
def test_seed_pool_by_formula(options, either_way):
    pool, (x, batch) = moved(SeedPool(6, 5, seeds=3, heads=2, **options)), shuffled(SIZES, 6)
    rows = [formula(pool.block, pool.seeds, x[batch == i]).flatten() for i in range(len(SIZES))]
    looped = pool.out(torch.stack(rows)) * torch.tensor(SIZES).sign()[:, None]
    assert_same([looped, pool(x, batch)], [x, *pool.parameters()])


def lend_weights(layer, attention):
    for name in ("weight", "bias"):
        parts = [getattr(part.linear, name) for part in (layer.query, layer.key, layer.value)]
        getattr(attention, f"in_proj_{name}").data = torch.cat(parts).detach()
    attention.out_proj = layer.out.linear


def test_bare_form_is_torchs_multihead_attention():
    layer, theirs = moved(CrossAttention(8, heads=4, form="bare")), nn.MultiheadAttention(8, 4)
    lend_weights(layer, theirs)
    (x, batch), (source, owners) = shuffled((5, 40), 8), shuffled((70, 2), 8)
    looped = per_set(lambda i: theirs(x[batch == i], *[source[owners == i]] * 2)[0], batch, 8)
    assert_same([looped, layer(x, source, batch, owners)], [x, source])


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_default_form_is_torchs_encoder_layer(norm):
    layer = moved(SelfAttention(8, heads=4, norm=norm))
    theirs = nn.TransformerEncoderLayer(8, 4, 16, dropout=0, norm_first=norm == "pre")
    lend_weights(layer, theirs.self_attn)
    theirs.linear1, theirs.linear2 = (dense.linear for dense in layer.feed_forward.layers)
    theirs.norm1, theirs.norm2 = layer.norms
    x, batch = shuffled(SIZES, 8)
    assert_same([per_set(lambda i: theirs(x[batch == i]), batch, 8), layer(x, batch)], [x])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("build", [SelfAttention, InducedAttention])
def test_every_kind_of_graph(build):
    layer, x = build(4, heads=2), torch.randn(4, 4)
    edges = torch.tensor([[3, 0, 1, 0], [0, 1, 1, 2]])
    expected = layer(x, edge_index=edges)
    transposed = to_torch_csc_tensor(edges, size=4).t()
    for graph in (EdgeIndex(edges, sparse_size=(4, 4), sort_order="col"), transposed):
        torch.testing.assert_close(layer(x, edge_index=graph), expected)
    x[2] += 1  # No edge leaves it.
    torch.testing.assert_close(layer(x, edge_index=edges)[[0, 1, 3]], expected[[0, 1, 3]])
    assert layer(x, edge_index=edges[:, :0]).isfinite().all()


def test_sets_by_ptr():
    layer, x, source = CrossAttention(4), torch.randn(3, 4), torch.randn(5, 4)
    by_ptr = layer(x, source, ptr=torch.tensor([0, 1, 3]), source_ptr=torch.tensor([0, 4, 5]))
    expected = torch.cat([layer(x[:1], source[:4]), layer(x[1:], source[4:])])
    torch.testing.assert_close(by_ptr, expected)


def test_every_parameter_gets_a_gradient(either_way):
    layer = InducedAttention(3, 8)
    layer(torch.randn(5, 3)).sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())


def test_reset_and_dropout():
    layer, x = moved(InducedAttention(3, 8, dropout=0.5)), torch.randn(5, 3).double()
    before = copy.deepcopy(layer)
    layer.reset_parameters()
    assert not any(map(torch.equal, layer.parameters(), before.parameters()))
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


@pytest.mark.parametrize("norm", ["pre", None])
def test_deep_induced_stacks_train(norm):
    """The task, each element's offset from its set's mean, needs both the element and the set."""
    torch.manual_seed(0)
    blocks = [InducedAttention(16, inducing_points=2, heads=2, norm=norm) for _ in range(12)]
    network = nn.ModuleList([nn.Linear(1, 16), *blocks, nn.Linear(16, 1)])
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3, fused=True)
    sets, losses = SetLayout.equal(12, 6), []
    for _ in range(60):
        x = torch.randn(72, 1) + ops.broadcast(2 * torch.randn(12, 1), sets)
        hidden = network[0](x)
        for block in blocks:
            hidden = block(hidden, sets)
        target = x - ops.broadcast(ops.pool(x, sets, "mean"), sets)
        loss = (network[-1](hidden) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert sum(losses[-5:]) / 5 < 0.3  # From the element alone, the best is 0.69.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SelfAttention(6, heads=4), "heads must divide the 6"),
        (lambda: SelfAttention(4, norm="layer"), "'pre', 'post' or None"),
        (lambda: SelfAttention(4, form="paper"), "form must be one of"),
        (lambda: SelfAttention(4, form="bare", hidden_channels=3), "no hidden layer"),
        (lambda: InducedAttention(4, inducing_points=0), "inducing_points"),
        (lambda: SelfAttention(4)(torch.ones(2, 3, 4)), r"\[elements, 4\], got \[2, 3, 4\]"),
        (lambda: SeedPool(4)(torch.ones(2, 3)), r"\[elements, 4\], got \[2, 3\]"),
        (lambda: CrossAttention(1)(*torch.ones(2, 2, 1), torch.tensor([0, 1])), "source has none"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
