"""Pooling, the other operations on packed tensors, and conversions."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric import utils
from torch_geometric.data import Batch, Data
from torch_geometric.nn import aggr

from benchmarks.harness import Case, Inputs, close, installed
from pyg_sets import data, ops

KINDS = ("heavy-tailed", "tiny", "equal", "one small", "one of a million")
WIDTH = 64
DENSE = {
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean(1),
    "max": lambda x: x.max(1).values,
    "min": lambda x: x.min(1).values,
    "std": lambda x: x.std(1, correction=0),
    "logsumexp": lambda x: x.logsumexp(1),
}


class Packed:
    """Random features in sets of one kind of sizes. A single set has no ``batch`` for us."""

    def __init__(self, kind: str, inputs: Inputs, width: int = WIDTH) -> None:
        self.sizes = [1_000_000] if kind == "one of a million" else inputs.sizes(kind)
        sets = data.SetLayout.from_sizes(self.sizes, inputs.device)
        self.x = torch.randn(sets.num_elements, width, device=inputs.device, requires_grad=True)
        self.batch, self.ptr, self.count = sets.batch, sets.ptr, sets.num_sets
        self.ours = self.batch if self.count > 1 else None
        self.equal = sets.equal_size is not None
        self.compiled = inputs.compiled and kind == "equal"

    def dense(self) -> Tensor:
        return self.x.view(self.count, -1, self.x.size(1))

    def case(
        self, ours: Callable, peers: dict[str, Callable], *wrt: Tensor, passes: int = 0
    ) -> Case:
        """Forward and backward."""
        grad = torch.randn_like(ours())

        def both(forward: Callable[[], Tensor]) -> Tensor:
            out = forward()
            # A gradient that is only a view would leave its cost to the next operation.
            torch.autograd.grad(out, [self.x, *wrt], grad)[0].contiguous()
            return out

        if self.compiled and "dense" in peers:
            torch.compiler.reset()
            peers = peers | {"dense compiled": torch.compile(peers["dense"])}
        works = {name: partial(both, peer) for name, peer in peers.items()}
        return Case(partial(both, ours), works, traffic=passes * self.x.nbytes)


def pool(reduce: str, kind: str, inputs: Inputs) -> Case:
    p, peers = Packed(kind, inputs), {}
    if reduce in ("sum", "mean", "max", "min"):
        peers["PyG scatter"] = lambda: utils.scatter(p.x, p.batch, 0, p.count, reduce)
        peers["torch segment"] = lambda: torch.segment_reduce(p.x, reduce, offsets=p.ptr)
        if scatter := installed("torch_scatter"):
            peers["torch-scatter"] = lambda: scatter.segment_csr(p.x, p.ptr, reduce=reduce)
    elif reduce == "std":
        peers["PyG"] = partial(aggr.StdAggregation(), p.x, p.batch)
    else:
        peers["PyG"] = lambda: utils._segment.segment_logsumexp(p.x, p.ptr, 0)
    if p.equal:
        peers = {} if kind == "one of a million" else peers
        peers["dense"] = lambda: DENSE[reduce](p.dense())
    case = p.case(lambda: ops.pool(p.x, p.ours, reduce), peers, passes=2)
    if reduce == "std":  # PyG rounds deviations under 0.003 to 0.
        case.check = partial(close, tolerance=1e-2)
    return case


def softmax(kind: str, inputs: Inputs) -> Case:
    p = Packed(kind, inputs, 8)
    peers = {
        "PyG": lambda: utils.softmax(p.x, p.batch, num_nodes=p.count),
        "PyG by ptr": lambda: utils.softmax(p.x, ptr=p.ptr),
    }
    if p.equal:
        peers["dense"] = lambda: p.dense().softmax(1).flatten(0, 1)
    return p.case(lambda: ops.softmax(p.x, p.ours), peers, passes=5)


def broadcast(kind: str, inputs: Inputs) -> Case:
    p = Packed(kind, inputs)
    p.x = torch.randn(p.count, WIDTH, device=inputs.device, requires_grad=True)
    return p.case(
        lambda: ops.broadcast(p.x, p.batch), {"torch": lambda: p.x.index_select(0, p.batch)}
    )


def set_matmul(kind: str, inputs: Inputs) -> Case:
    p = Packed(kind, inputs)
    matrices = torch.randn(p.count, WIDTH, WIDTH, device=inputs.device, requires_grad=True)

    def padded() -> Tensor:
        rows, mask = utils.to_dense_batch(p.x, p.batch)
        return (rows @ matrices)[mask]

    def loop() -> Tensor:
        return torch.cat([x @ m for x, m in zip(p.x.split(p.sizes), matrices, strict=True)])

    peers = {"padded": padded, "loop": loop}
    if p.equal:
        peers["dense"] = lambda: (p.dense() @ matrices).flatten(0, 1)
    return p.case(lambda: ops.set_matmul(p.x, matrices, p.ours), peers, matrices)


def linear_max(kind: str, inputs: Inputs) -> Case:
    p = Packed(kind, inputs)
    layers = nn.Sequential(nn.Linear(WIDTH, 256, False), nn.BatchNorm1d(256), nn.ReLU(True))
    (linear, norm, act), peers = layers.to(inputs.device), {}
    if p.equal:
        peers["dense"] = lambda: layers(p.x).view(p.count, -1, 256).max(1).values
    else:
        peers["PyG scatter"] = lambda: utils.scatter(layers(p.x), p.batch, 0, p.count, "max")
        peers["torch segment"] = lambda: torch.segment_reduce(layers(p.x), "max", offsets=p.ptr)

    def ours() -> Tensor:
        return ops.linear_max(p.x, linear.weight, None, p.ours, norm=norm, act=act)

    return p.case(ours, peers, *layers.parameters())


def from_list(kind: str, inputs: Inputs) -> Case:
    sets = [torch.randn(size, 3) for size in inputs.sizes(kind)]
    peers = {"PyG": lambda: Batch.from_data_list([Data(x=x) for x in sets]).x}
    return Case(lambda: data.from_list(sets).x, peers)


def to_padded(kind: str, inputs: Inputs) -> Case:
    p = Packed(kind, inputs)
    peers = {"PyG": lambda: utils.to_dense_batch(p.x, p.batch)[0]}
    return p.case(lambda: data.to_padded(p.x, p.batch)[0], peers)


CASES = {}
for reduce in DENSE:
    for kind in KINDS if reduce in ("max", "sum") else KINDS[:3]:
        CASES[f"`pool` {reduce}, {kind}"] = partial(pool, reduce, kind)
for function in (softmax, broadcast, set_matmul, linear_max, from_list, to_padded):
    for kind in KINDS[:4]:
        CASES[f"`{function.__name__}`, {kind}"] = partial(function, kind)
