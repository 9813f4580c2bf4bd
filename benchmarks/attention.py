"""Attention layers, the Set Transformer and the pools."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import SAGEConv, TransformerConv, aggr
from torch_geometric.nn.aggr.utils import (
    InducedSetAttentionBlock,
    MultiheadAttentionBlock,
    PoolingByMultiheadAttention,
)
from torch_geometric.utils import to_dense_batch

import pyg_sets
from benchmarks import steps
from benchmarks.harness import Case, Inputs
from pyg_sets import nn as layers
from pyg_sets.data import from_list

WIDTH, HEADS = 64, 4


def plain(module: nn.Module) -> nn.Module:
    """A copy in which torch's own layers, with the same weights, replace our fused ones."""
    if isinstance(module, layers.Dense):
        return copy.deepcopy(nn.Sequential(module.linear, module.act or nn.Identity()))
    if isinstance(module, layers.SharedMLP):
        return nn.Sequential(*map(plain, module.layers))
    return copy.deepcopy(module)


class DenseBlock(nn.Module):
    """An attention block without norms on ``[sets, elements, channels]``, with fused attention."""

    def __init__(self, block: layers.AttentionBlock) -> None:
        super().__init__()
        self.heads, self.scale = block.heads, block.scale
        for name in ("query", "key", "value", "out", "feed_forward"):
            setattr(self, name, plain(getattr(block, name)))

    def mix(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (q, k, v))
        out = functional.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        return out.transpose(1, 2).flatten(2)

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        query = self.query(x).expand(len(source), -1, -1)
        x = query + self.mix(query, self.key(source), self.value(source))
        return x + self.feed_forward(x)


class DenseSetTransformer(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.points = nn.ParameterList(copy.deepcopy(block.points) for block in model.blocks)
        self.gather = nn.ModuleList(DenseBlock(block.gather) for block in model.blocks)
        self.spread = nn.ModuleList(DenseBlock(block.spread) for block in model.blocks)
        self.seeds = copy.deepcopy(model.pool.seeds)
        self.pool, self.head = DenseBlock(model.pool.block), plain(model.head)

    def forward(self, x: Tensor) -> Tensor:
        for points, gather, spread in zip(self.points, self.gather, self.spread, strict=True):
            x = spread(x, gather(points, x))
        return self.head(self.pool(self.seeds, x).flatten(1))


class PaddedAttention(DenseBlock):
    """Bare self-attention that pads only for the attention itself."""

    def forward(self, x: Tensor, batch: Tensor) -> Tensor:
        packed = torch.cat([self.query(x), self.key(x), self.value(x)], dim=1)
        padded, mask = to_dense_batch(packed, batch)
        return self.out(self.mix(*padded.chunk(3, dim=2), mask[:, None, None])[mask])


class DenseAttention(DenseBlock):
    """Bare self-attention on sets of one size."""

    def forward(self, x: Tensor, count: int) -> Tensor:
        parts = (part(x).unflatten(0, (count, -1)) for part in (self.query, self.key, self.value))
        return self.out(self.mix(*parts).flatten(0, 1))


class LoopedAttention(DenseBlock):
    """Bare self-attention that loops only for the attention itself."""

    def forward(self, x: Tensor, sizes: list[int]) -> Tensor:
        parts = (part(x)[None].split(sizes, dim=1) for part in (self.query, self.key, self.value))
        return self.out(torch.cat([self.mix(*own) for own in zip(*parts, strict=True)], dim=1)[0])


def ragged(inputs: Inputs, kind: str, width: int = WIDTH) -> tuple[Tensor, Tensor, list[int]]:
    sizes = [20_000] if kind == "one of 20,000" else inputs.sizes(kind)
    batch = torch.repeat_interleave(torch.tensor(sizes)).to(inputs.device)
    return torch.randn(len(batch), width, device=inputs.device, requires_grad=True), batch, sizes


def calling(module: nn.Module, inputs: Inputs, *args: object, **kwargs: object) -> steps.Network:
    return module.to(inputs.device), lambda module: module(*args, **kwargs)


def set_transformer(step: Callable, inputs: Inputs) -> Case:
    clouds, model = inputs.clouds(), pyg_sets.create_model("set_transformer", 3, 40)
    peer = calling(DenseSetTransformer(model), inputs, clouds)
    return step(inputs, calling(model, inputs, from_list(list(clouds), key="pos")), {"dense": peer})


def attention_mil(kind: str, step: Callable, inputs: Inputs) -> Case:
    x, batch, sizes = ragged(inputs, kind, 166)
    model, x = pyg_sets.create_model("attention_mil", 166, 2), x.detach()
    parts = [plain(model.mlp), pyg_attention(model.pool), plain(model.head)]
    peer = nn.ModuleList(parts).to(inputs.device), lambda m: m[2](m[1](m[0](x), batch))
    return step(inputs, calling(model, inputs, from_list(x.split(sizes))), {"PyG": peer})


def self_attention(kind: str, step: Callable, inputs: Inputs) -> Case:
    x, batch, sizes = ragged(inputs, kind)
    layer = layers.SelfAttention(WIDTH, heads=HEADS, form="bare")
    peers = {"loop": calling(LoopedAttention(layer), inputs, x, sizes)}
    # Padding heavy-tailed sizes makes over 10 times the pairs, so it is left out there.
    if kind == "equal":
        peers["dense"] = calling(DenseAttention(layer), inputs, x, len(sizes))
    elif kind == "tiny":
        peers["padded"] = calling(PaddedAttention(layer), inputs, x, batch)
    return step(inputs, calling(layer, inputs, x, batch), peers)


def random_graph(inputs: Inputs) -> tuple[Tensor, Tensor]:
    x = torch.randn(10_000, WIDTH, device=inputs.device, requires_grad=True)
    return x, torch.randint(len(x), (2, 10 * len(x)), device=inputs.device)


def graph_attention(step: Callable, inputs: Inputs) -> Case:
    x, edges = random_graph(inputs)
    layer = layers.SelfAttention(WIDTH, heads=HEADS, form="bare")
    conv = TransformerConv(WIDTH, WIDTH // HEADS, HEADS, root_weight=False)
    for name in ("query", "key", "value"):
        getattr(conv, f"lin_{name}").load_state_dict(getattr(layer, name).linear.state_dict())
    peer = nn.ModuleList([conv, plain(layer.out)]).to(inputs.device), lambda m: m[1](m[0](x, edges))
    return step(inputs, calling(layer, inputs, x, edge_index=edges), {"PyG": peer})


def share_weights(ours: layers.AttentionBlock, theirs: MultiheadAttentionBlock) -> None:
    """Give PyG's block our weights, and our block its feed-forward step of one layer."""
    for name in ("weight", "bias"):
        parts = [getattr(part.linear, name) for part in (ours.query, ours.key, ours.value)]
        getattr(theirs.attn, f"in_proj_{name}").data = torch.cat(parts).detach()
    theirs.attn.out_proj.load_state_dict(ours.out.linear.state_dict())
    ours.feed_forward = layers.Dense(WIDTH, WIDTH)
    theirs.lin.load_state_dict(ours.feed_forward.linear.state_dict())


def padded(module: nn.Module, x: Tensor, batch: Tensor, inputs: Inputs) -> steps.Network:
    sizes = batch.bincount()

    def unpadded(module: nn.Module) -> Tensor:
        out = module(x.unflatten(0, (len(sizes), -1)))
        return out.flatten(0, 1) if isinstance(module, InducedSetAttentionBlock) else out.flatten(1)

    def call(module: nn.Module) -> Tensor:
        rows, mask = to_dense_batch(x, batch)
        if isinstance(module, MultiheadAttentionBlock):
            return module(rows, rows, mask, mask)[mask]
        out = module(rows, mask)
        return out[mask] if isinstance(module, InducedSetAttentionBlock) else out.flatten(1)

    return module.to(inputs.device), unpadded if sizes.min() == sizes.max() else call


def cross_attention(kind: str, step: Callable, inputs: Inputs) -> Case:
    x, batch, _ = ragged(inputs, kind)
    layer = layers.CrossAttention(WIDTH, heads=HEADS, norm="post")
    peer = MultiheadAttentionBlock(WIDTH, HEADS)
    share_weights(layer, peer)
    ours = calling(layer, inputs, x, x, batch, batch)
    return step(inputs, ours, {"PyG": padded(peer, x, batch, inputs)})


def induced_attention(kind: str, step: Callable, inputs: Inputs) -> Case:
    x, batch, _ = ragged(inputs, kind)
    layer = layers.InducedAttention(WIDTH, heads=HEADS, norm="post")
    peer = InducedSetAttentionBlock(WIDTH, 16, HEADS)
    share_weights(layer.gather, peer.mab1)
    share_weights(layer.spread, peer.mab2)
    peer.ind.data = layer.points.detach().clone()[None]
    return step(inputs, calling(layer, inputs, x, batch), {"PyG": padded(peer, x, batch, inputs)})


def seed_pool(kind: str, step: Callable, inputs: Inputs) -> Case:
    x, batch, _ = ragged(inputs, kind)
    pool = layers.SeedPool(WIDTH, heads=HEADS, norm="post")
    peer = PoolingByMultiheadAttention(WIDTH, 1, HEADS)
    share_weights(pool.block, peer.mab)
    peer.seed.data = pool.seeds.detach().clone()[None]
    first = layers.Dense(WIDTH, WIDTH)  # PyG's pool starts with a layer of its own.
    peer.lin.load_state_dict(first.linear.state_dict())
    ours = nn.ModuleList([first, pool]).to(inputs.device), lambda m: m[1](m[0](x), batch)
    return step(inputs, ours, {"PyG": padded(peer, x, batch, inputs)})


class GatedScore(nn.Module):
    def __init__(self, pool: layers.AttentionPool) -> None:
        super().__init__()
        self.hidden, self.query = plain(pool.hidden), plain(pool.query)

    def forward(self, x: Tensor) -> Tensor:
        if self.hidden is None:
            return self.query(x)
        linear = self.hidden[0]  # Two products keep the activations' inputs contiguous.
        a, b = map(partial(functional.linear, x), linear.weight.chunk(2), linear.bias.chunk(2))
        return self.query(a.tanh() * b.sigmoid())


def pyg_attention(pool: layers.AttentionPool) -> nn.Module:
    return aggr.AttentionalAggregation(GatedScore(pool))


def attention_pools(gated: bool) -> tuple[nn.Module, nn.Module]:
    pool = layers.AttentionPool(WIDTH, gated=gated)
    return pool, pyg_attention(pool)


def deep_sets_pools() -> tuple[nn.Module, nn.Module]:
    networks = [layers.SharedMLP([WIDTH] * 3, plain_last=True) for _ in range(2)]
    return layers.DeepSetsPool(*networks), aggr.DeepSetsAggregation(*map(plain, networks))


POOLS = {
    "`MultiPool`": lambda: (
        layers.MultiPool(["sum", "mean", "max"]),
        aggr.MultiAggregation(["sum", "mean", "max"]),
    ),
    "`DeepSetsPool`": deep_sets_pools,
    "`AttentionPool`": partial(attention_pools, False),
    "`AttentionPool`, gated": partial(attention_pools, True),
    "`TreePool`, against a built-in product": lambda: (
        layers.TreePool(torch.mul),
        aggr.MulAggregation(),
    ),
}


def readout(name: str, kind: str, inputs: Inputs) -> Case:
    """Forward and backward."""
    x, batch, _ = ragged(inputs, kind)
    x = (1 + x.detach() / 100).requires_grad_()  # So that long products stay in range.

    def run(pool: nn.Module) -> Tensor:
        out = pool(x, batch)
        torch.autograd.grad(out, [x, *pool.parameters()], out.detach())
        return out

    ours, theirs = (partial(run, pool.to(inputs.device)) for pool in POOLS[name]())
    return Case(ours, {"PyG": theirs})


def in_sage(reduce: str, step: Callable, inputs: Inputs) -> Case:
    x, edges = random_graph(inputs)
    ours, peer = (SAGEConv(WIDTH, WIDTH, aggr=pool) for pool in (layers.Pool(reduce), reduce))
    peer.load_state_dict(ours.state_dict())
    return step(inputs, calling(ours, inputs, x, edges), {"PyG": calling(peer, inputs, x, edges)})


STEPS = {"training step": steps.training, "inference": steps.inference}
KINDS = ("one small", "tiny", "heavy-tailed", "equal")
BY_SIZES = {
    "SelfAttention": (self_attention, KINDS),
    "CrossAttention": (cross_attention, ["tiny"]),
    "InducedAttention": (induced_attention, ["tiny", "equal"]),
    "SeedPool": (seed_pool, ["tiny", "equal"]),
    "attention_mil": (attention_mil, ["one small", "heavy-tailed"]),
}
CASES = {
    **{f"`set_transformer` {name}": partial(set_transformer, step) for name, step in STEPS.items()},
    **{
        f"`{layer}`, {kind}: {name}": partial(case, kind, step)
        for layer, (case, kinds) in BY_SIZES.items()
        for kind in kinds
        for name, step in STEPS.items()
    },
    "`SelfAttention`, one of 20,000: training step": partial(
        self_attention, "one of 20,000", steps.training
    ),
    "`SelfAttention`, on a graph: training step": partial(graph_attention, steps.training),
    **{
        f"`Pool` {reduce} in `SAGEConv`: training step": partial(in_sage, reduce, steps.training)
        for reduce in ("mean", "max")
    },
    **{
        f"{name}, {kind}": partial(readout, name, kind)
        for name in POOLS
        for kind in ("tiny", "heavy-tailed")
    },
}
