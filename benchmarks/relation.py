"""Pairs, contexts, set norms and structured sets, against plain torch and PyG."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, HeteroData
from torch_geometric.nn import InstanceNorm, LayerNorm, MessagePassing
from torch_geometric.utils import scatter

import pyg_sets
from benchmarks.harness import Case, Inputs
from benchmarks.steps import Network, inference, passes, training
from pyg_sets.data import SetLayout, make_batch
from pyg_sets.nn import (
    ContextLinear,
    Relation,
    SetNorm,
    SetsOfSets,
    SetStandardize,
    SharedMLP,
    TypeEncoder,
)

Step = Callable[..., Case]
WIDTH = 64


def plain(mlp: nn.Module) -> nn.Sequential:
    """Copies of the layers' linear maps, with their ReLUs in place."""
    parts: list[nn.Module] = []
    for layer in mlp.layers:
        parts += [copy.deepcopy(layer.linear)] + [nn.ReLU(inplace=True)] * (layer.act is not None)
    return nn.Sequential(*parts)


def sides(linear: nn.Linear, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two terms whose sum is ``linear([a, b])``."""
    first, second = linear.weight.split([a.size(-1), b.size(-1)], dim=1)
    return nn.functional.linear(a, first, linear.bias), nn.functional.linear(b, second)


class DenseRelation(nn.Module):
    """On ``[sets, size, channels]``. ``split`` applies the first layer per element."""

    def __init__(self, model: nn.Module, split: bool) -> None:
        super().__init__()
        self.g, self.head, self.split = plain(model.relation.pair_nn), plain(model.head), split

    def forward(self, x: Tensor) -> Tensor:
        if self.split:
            own, other = sides(self.g[0], x, x)
            out = self.g[2]((own.unsqueeze(2) + other.unsqueeze(1)).relu_().flatten(0, 2)).relu_()
        else:
            pairs = torch.cat(torch.broadcast_tensors(x.unsqueeze(2), x.unsqueeze(1)), dim=3)
            out = self.g(pairs.flatten(0, 2))
        return self.head(out.unflatten(0, (len(x), -1)).mean(1))


class GraphRelation(MessagePassing):
    """On a given edge list, with the first layer applied per element."""

    def __init__(self, pair_nn: nn.Module, head: nn.Module) -> None:
        super().__init__(aggr="mean")
        self.g, self.head = plain(pair_nn), head

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        own, other = sides(self.g[0], x, x)
        out = self.propagate(edge_index, own=own, other=other)
        return self.head(out if batch is None else scatter(out, batch, reduce="mean"))

    def message(self, own_i: Tensor, other_j: Tensor) -> Tensor:
        return self.g[3](self.g[2]((own_i + other_j).relu_()))


def model_and_data(name: str, inputs: Inputs, sizes: list[int], **options) -> tuple[Network, Batch]:
    count, longest = len(sizes), max(sizes)
    if count <= 32 and longest <= 1024:
        pos = torch.cat([c[:n] for c, n in zip(inputs.clouds(count), sizes, strict=True)])
    else:
        pos = inputs.scene(sum(sizes))
    data = make_batch(SetLayout.from_sizes(sizes, inputs.device), pos=pos)
    model = pyg_sets.create_model(name, 3, 40, **options).to(inputs.device)
    return (model, lambda module: module(data)), data


def relation(step: Step, sizes: list[int], inputs: Inputs, **options) -> Case:
    ours, data = model_and_data("relation", inputs, sizes, **options)
    model, peers = ours[0], {}
    if len(set(sizes)) > 1:
        edges = (data.batch.unsqueeze(1) == data.batch).nonzero().T.flip(0)
        peer = GraphRelation(model.relation.pair_nn, plain(model.head))
        peers["PyG"] = peer, lambda module: module(data.pos, edges, data.batch)
    elif sizes[0] <= 1024:  # At 4,000, each of a dense peer's tensors takes 4 GB.
        dense = data.pos.view(len(sizes), -1, 3)
        for name, split in (("dense", False), ("dense, split first layer", True)):
            peers[name] = DenseRelation(model, split), lambda module: module(dense)
    products = sum(layer.linear.weight.numel() for layer in model.relation.pair_nn.layers[1:])
    flops = 2 * products * sum(n * n for n in sizes) * (3 if step is training else 1)
    inputs = replace(inputs, compiled=inputs.compiled and len(sizes) == 32)
    return step(inputs, ours, peers, flops=flops)


class PlainContext(nn.Module):
    """The ``context`` model, which projects each context once per set."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.stages = nn.ModuleList(plain(stage) for stage in model.network.stages)
        self.embed = copy.deepcopy(model.network.stages[0].skip.linear)
        self.head = plain(model.head)

    def forward(self, x: Tensor, batch: Tensor | None = None) -> Tensor:
        # Linear layers get matrices: on three dimensions they return views, and autograd copies
        # a view that is changed in place.
        context, count, x = None, len(x), x.flatten(0, -2)
        for first, _, second in self.stages:
            skip = self.embed(x) if context is None else x
            if context is None:
                x = first(x).relu_()
            elif batch is None:
                shared, own = sides(first, context, x)
                x = (own.unflatten(0, (count, -1)) + shared.unsqueeze(1)).relu_().flatten(0, 1)
            else:
                shared, own = sides(first, context, x)
                x = own.add_(shared.index_select(0, batch)).relu_()
            x = second(x).add_(skip)
            if batch is None:
                context = x.unflatten(0, (count, -1)).max(1).values
            else:
                context = scatter(x, batch, reduce="max")
        return self.head(context)


def context(step: Step, kind: str, inputs: Inputs) -> Case:
    sizes = inputs.sizes(kind)
    ours, data = model_and_data("context", inputs, sizes)
    if len(set(sizes)) > 1:
        peer = {"PyG": (PlainContext(ours[0]), lambda module: module(data.pos, data.batch))}
    else:
        dense = data.pos.view(len(sizes), -1, 3)
        peer = {"dense": (PlainContext(ours[0]), lambda module: module(dense))}
    return step(replace(inputs, compiled=inputs.compiled and len(sizes) == 32), ours, peer)


def elements(inputs: Inputs, kind: str) -> tuple[Tensor, Tensor, int]:
    sets = SetLayout.from_sizes(inputs.sizes(kind), inputs.device)
    x = torch.randn(sets.num_elements, WIDTH, device=inputs.device, requires_grad=True)
    return x, sets.batch, sets.num_sets


def context_linear(kind: str, inputs: Inputs) -> Case:
    x, batch, count = elements(inputs, kind)
    rows = torch.randn(count, WIDTH, device=inputs.device, requires_grad=True)
    layer = ContextLinear(WIDTH, WIDTH, WIDTH, act="relu")

    def peer(linear: nn.Module) -> Tensor:
        shared, own = sides(linear, rows, x)
        if kind == "equal":
            return (own.view(count, -1, WIDTH) + shared.unsqueeze(1)).relu_()
        return own.add_(shared.index_select(0, batch)).relu_()

    ours = layer, lambda module: module(x, batch, context=rows)
    return passes(inputs, [x, rows], ours, {"torch": (layer.dense.linear, peer)})


def set_norm(joint: bool, kind: str, inputs: Inputs) -> Case:
    x, batch, count = elements(inputs, kind)
    layer = SetNorm(WIDTH) if joint else SetStandardize(WIDTH)
    theirs = LayerNorm(WIDTH) if joint else InstanceNorm(WIDTH, affine=True)
    peers: dict[str, Network] = {"PyG": (theirs, lambda module: module(x, batch, count))}
    if kind == "equal":  # A channels-last image, which group norm reads without a copy.
        dense = nn.GroupNorm(1 if joint else WIDTH, WIDTH)
        shape = count, -1, 1, WIDTH
        peers["torch"] = dense, lambda m: m(x.view(shape).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    return passes(inputs, [x], (layer, lambda module: module(x, batch, size=count)), peers)


def relation_on_graph(inputs: Inputs) -> Case:
    x, batch, _ = elements(inputs, "equal")
    x, batch = x[:8192].detach().requires_grad_(), batch[:8192]
    edges = pyg_sets.ops.knn_graph(inputs.clouds(8).flatten(0, 1), 16, batch)
    layer = Relation(SharedMLP([2 * WIDTH, WIDTH, WIDTH]))
    peer = GraphRelation(layer.pair_nn, nn.Identity()), lambda module: module(x, edges)
    return passes(inputs, [x], (layer, lambda module: module(x, edge_index=edges)), {"PyG": peer})


def own_pair_function(inputs: Inputs) -> Case:
    x = torch.randn(8, 128, 16, device=inputs.device, requires_grad=True)
    sets = SetLayout.equal(8, 128, inputs.device)
    g = nn.Sequential(nn.Linear(32, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU())

    def peer(g: nn.Module) -> Tensor:
        return g(torch.cat(torch.broadcast_tensors(x.unsqueeze(2), x.unsqueeze(1)), dim=3)).mean(2)

    ours = Relation(g), lambda module: module(x.flatten(0, 1), sets)
    return passes(inputs, [x], ours, {"torch": (g, peer)})


def sets_of_sets(inputs: Inputs) -> Case:
    x, inner, count = elements(inputs, "tiny")
    outer = torch.arange(count, device=inputs.device) // 20
    set_sizes = [inner.bincount(), outer.bincount()]
    network = SetsOfSets([SharedMLP([WIDTH, WIDTH, WIDTH]) for _ in range(2)])

    def peer(mlps: nn.ModuleList) -> Tensor:
        return scatter(mlps[1](scatter(mlps[0](x), inner, reduce="max")), outer, reduce="max")

    peers = {"PyG": (nn.ModuleList(map(plain, network.encoders)), peer)}
    return passes(inputs, [x], (network, lambda module: module(x, set_sizes)), peers)


def element_types(inputs: Inputs) -> Case:
    widths, items = {"atom": 9, "bond": 4}, []
    for size in inputs.sizes("tiny")[:1000]:
        items.append(HeteroData({name: {"x": torch.randn(size, n)} for name, n in widths.items()}))
    data = Batch.from_data_list(items).to(inputs.device)
    layer = TypeEncoder({name: nn.Linear(width, WIDTH) for name, width in widths.items()})

    def peer(encoders: nn.ModuleList) -> Tensor:
        order = torch.cat([data[name].batch for name in widths]).argsort(stable=True)
        rows = [encoder(data[name].x) for encoder, name in zip(encoders, widths, strict=True)]
        return torch.cat(rows).index_select(0, order)

    ours = layer, lambda module: module(data).x
    return passes(inputs, [], ours, {"torch": (layer.encoders, peer)})


STEPS = {"training step": training, "inference": inference}
PAIRED = {
    "32 × 128": [128] * 32,
    "one set of 50": [50],
    "500 sets of 2 to 30": Inputs.sizes("tiny")[:500],
    "one set of 700": [700],
}
KINDS = ("one small", "tiny", "heavy-tailed", "equal")
LAYERS = {
    "ContextLinear": context_linear,
    "SetNorm": partial(set_norm, True),
    "SetStandardize": partial(set_norm, False),
}

CASES = {
    **{
        f"`relation`, {name}: {work}": partial(relation, step, sizes)
        for name, sizes in PAIRED.items()
        for work, step in STEPS.items()
    },
    "`relation`, one set of 4,000, width 64: training step": partial(
        relation, training, [4000], pair_channels=[64, 64]
    ),
    "`Relation` on a graph of 16 neighbours": relation_on_graph,
    "`Relation` with a user's module, 8 × 128": own_pair_function,
    **{
        f"`context`, {kind}: {work}": partial(context, step, kind)
        for kind in KINDS
        for work, step in STEPS.items()
    },
    **{f"`{name}`, {kind}": partial(make, kind) for name, make in LAYERS.items() for kind in KINDS},
    "`SetsOfSets`": sets_of_sets,
    "`TypeEncoder`": element_types,
}
