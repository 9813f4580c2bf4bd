"""The layers of the point-cloud models on their own, forward and backward."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.utils import scatter

from benchmarks import peers
from benchmarks.harness import Case, Inputs, close
from benchmarks.models import in_canonical_order
from benchmarks.operations import KINDS, WIDTH, Packed
from benchmarks.steps import passes
from pyg_sets import nn, ops
from pyg_sets.data import SetLayout


def shared_mlp(kind: str, inputs: Inputs) -> Case:
    p, mlp = Packed(kind, inputs), nn.SharedMLP([WIDTH, 64, 128], norm="batch").to(inputs.device)
    plain = torch.nn.Sequential(*(part for layer in mlp.layers for part in layer.children()))
    plain[2].inplace = plain[5].inplace = True
    return p.case(lambda: mlp(p.x), {"dense": lambda: plain(p.x)}, *mlp.parameters())


def subtract_context(kind: str, inputs: Inputs) -> Case:
    p, layer = Packed(kind, inputs), nn.SubtractContext(WIDTH, 128).to(inputs.device)

    def packed() -> Tensor:
        return layer.linear(p.x - scatter(p.x, p.batch, 0, p.count, "max").index_select(0, p.batch))

    def dense() -> Tensor:
        return layer.linear(p.dense() - p.dense().max(1, keepdim=True).values).flatten(0, 1)

    rivals = {"dense": dense} if p.equal else {"PyG scatter": packed}
    return p.case(lambda: layer(p.x, p.ours), rivals, *layer.parameters())


def feature_propagation(inputs: Inputs) -> Case:
    p, pos = Packed("equal", inputs), inputs.clouds()
    coarse = pos[:, :256] + 1e-3 * torch.randn_like(pos[:, :256])
    p.x = torch.randn(32 * 256, 128, device=inputs.device, requires_grad=True)
    layer = nn.FeaturePropagation(nn.SharedMLP([128, 128])).to(inputs.device)
    linear, batch = layer.local_nn[0].linear, p.batch[::4].contiguous()

    def ours() -> Tensor:
        return layer(p.x, coarse.flatten(0, 1), batch, None, pos.flatten(0, 1), p.batch)

    def dense() -> Tensor:
        distances, places = torch.cdist(pos, coarse).topk(3, largest=False)
        weights = 1 / distances.square().clamp(min=1e-16)
        weights = weights / weights.sum(2, keepdim=True)
        x = (peers.take(p.x.view(32, 256, -1), places) * weights.unsqueeze(3)).sum(2)
        return linear(x.flatten(0, 1)).relu_()

    def check(ours: Tensor, theirs: Tensor) -> None:
        # Distances from a matrix product round differently, which can swap a third neighbour.
        assert ((ours - theirs).abs() > 1e-2).float().mean() < 1e-2

    case = p.case(ours, {"dense": dense}, *layer.parameters())
    case.check = check
    return case


def tnet(inputs: Inputs) -> Case:
    p, layer = Packed("equal", inputs), nn.TNet(WIDTH).to(inputs.device)
    rivals = {"dense": peers.DenseTNet(layer, False), "Conv1d": peers.DenseTNet(layer, True)}
    networks = {
        "dense": (rivals["dense"], lambda module: module(p.dense())),
        "Conv1d": (rivals["Conv1d"], lambda module: module(p.dense().mT).mT),
    }
    return passes(inputs, [p.x], (layer, lambda module: module(p.x, p.batch)), networks)


def set_abstraction(inputs: Inputs) -> Case:
    """The first level of PointNet++, on its own."""
    pos, sets = in_canonical_order(inputs.clouds()), SetLayout.equal(32, 1024, inputs.device)
    mlp = nn.SharedMLP([3, 64, 64, 128], norm="batch")
    layer = nn.SetAbstraction(mlp, ratio=0.5, r=0.2).to(inputs.device)

    def peer(searches: type, scale: Module) -> Tensor:
        return scale(None, pos, peers.take(pos, searches.sample(pos, 512)), searches).flatten(0, 1)

    def ours(module: Module) -> Tensor:
        return module(None, pos.flatten(0, 1), sets.batch).x

    rivals = {"dense": peers.DenseScale(layer), "PyG": peers.PyGScale(layer)}
    for rival in rivals.values():
        close(ours(layer.eval()), peer(peers.OurSearches, rival.eval()))
    networks = {name: (m.train(), partial(peer, peers.Searches)) for name, m in rivals.items()}
    return replace(passes(inputs, [], (layer.train(), ours), networks), check=lambda *_: None)


def weighted_sum(kind: str, inputs: Inputs) -> Case:
    p = Packed(kind, inputs)
    weights = torch.rand(len(p.x), device=inputs.device, requires_grad=True)
    rivals = {"PyG scatter": lambda: scatter(p.x * weights[:, None], p.batch, 0, p.count)}
    if p.equal:
        rivals["dense"] = lambda: (weights.view(p.count, 1, -1) @ p.dense()).squeeze(1)
    return p.case(lambda: ops.weighted_sum(p.x, weights, p.ours), rivals, weights)


CASES = {"`TNet`, equal": tnet, "`SetAbstraction`, 512 balls of 32 × 1,024": set_abstraction}
CASES |= {"`FeaturePropagation`, 256 to 1,024 points": feature_propagation}
LAYERS = {
    "SharedMLP": shared_mlp,
    "SubtractContext": subtract_context,
    "weighted_sum": weighted_sum,
}
for name, function in LAYERS.items():
    for kind in KINDS[:4]:
        CASES[f"`{name}`, {kind}"] = partial(function, kind)
