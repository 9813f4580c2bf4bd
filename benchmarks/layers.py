"""The layers of the point-cloud models on their own, forward and backward."""

from functools import partial

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from benchmarks import peers
from benchmarks.harness import Case, Inputs
from benchmarks.operations import KINDS, WIDTH, Packed
from pyg_sets import nn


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


CASES = {"`FeaturePropagation`, 256 to 1,024 points": feature_propagation}
for name, function in {"SharedMLP": shared_mlp, "SubtractContext": subtract_context}.items():
    for kind in KINDS[:4]:
        CASES[f"`{name}`, {kind}"] = partial(function, kind)
