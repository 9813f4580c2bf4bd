import copy
from itertools import product

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pyg_sets.data import SetLayout
from pyg_sets.nn import Relation, SharedMLP
from pyg_sets.ops import pairs
from pyg_sets.ops.backend import portable
from pyg_sets.ops.library import OPERATORS
from pyg_sets.testing import random_sets

MIXED, EQUAL = (23, 0, 1, 5, 2, 0), (7, 7, 7)
NETWORKS = {
    "one layer": lambda: SharedMLP([8, 5]),
    "linear": lambda: SharedMLP([8, 5], plain_last=True),
    "plain last": lambda: SharedMLP([8, 19, 33, 5], act="leaky_relu", plain_last=True),
    "batch norm": lambda: SharedMLP([8, 6, 5], norm="batch"),
    "layer norm": lambda: SharedMLP([8, 6, 5], norm="layer", act="gelu"),
    "own": lambda: nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 5)),
    "own batch norm": lambda: nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5)),
}
REDUCE = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
}


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(pairs, "CPU_TILE", 1000)
    monkeypatch.setattr(pairs, "_KEPT_TILES", 1)
    monkeypatch.setattr(pairs, "DEVICE_TILE", 1000)


def complete_graph(batch):
    return (batch.unsqueeze(1) == batch).nonzero().T


def shuffled_sets(sizes):
    x, batch = random_sets(sizes, 3, dtype=torch.float64)
    return x, batch[torch.randperm(len(x))], torch.randn(len(sizes), 2, dtype=torch.float64)


def by_loop(layer, x, batch, condition, edge_index=None):
    """The formula: one call on all pairs, then a loop over the sets or the elements."""
    j, i = complete_graph(batch) if edge_index is None else edge_index
    j, i = (j, i) if layer.self_pairs else (j[i != j], i[i != j])
    out = layer.pair_nn(torch.cat([x[i], x[j], condition[batch[i]]], dim=1))
    owner, count = (i, len(x)) if layer.level == "element" else (batch[i], len(condition))
    groups = [out[owner == k] for k in range(count)]
    return torch.stack([REDUCE[layer.reduce](g, 0) if len(g) else g.sum(0) for g in groups])


def results(call, layer, x, batch, condition, **options):
    """The output, all gradients and the running statistics, from a copy of the layer."""
    layer = copy.deepcopy(layer)
    x, condition = x.clone().requires_grad_(), condition.clone().requires_grad_()
    out = call(layer, x, batch, condition=condition, **options)
    mix = torch.arange(out.numel()).view(out.shape).cos()
    gradients = torch.autograd.grad((out * mix).sum(), [x, condition, *layer.parameters()])
    return [out, *gradients, *layer.buffers()]


def assert_forms_agree(layer, sizes):
    inputs = layer.double(), *shuffled_sets(sizes)
    expected = results(by_loop, *inputs)
    for other_devices, graph in product((False, True), (None, complete_graph(inputs[2]))):
        with portable(other_devices):
            actual = results(Relation.__call__, *inputs, edge_index=graph)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_sets_graph_and_loop_agree(network, reduce, self_pairs, small_tiles):
    assert_forms_agree(Relation(NETWORKS[network](), reduce=reduce, self_pairs=self_pairs), MIXED)


@pytest.mark.parametrize("reduce", REDUCE)
@pytest.mark.parametrize("sizes", [MIXED, EQUAL, (1, 1)], ids=str)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_reduces_per_set(reduce, sizes, self_pairs, small_tiles):
    options = {"reduce": reduce, "level": "set", "self_pairs": self_pairs}
    assert_forms_agree(Relation(NETWORKS["plain last"](), **options), sizes)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_batch_norm_in_eval_mode_is_folded_with_any_scale(reduce):
    layer = Relation(NETWORKS["batch norm"](), reduce=reduce).eval()
    for dense in layer.pair_nn.layers:
        dense.norm.weight.data.normal_()[0] = 0
        dense.norm.bias.data.normal_()
        dense.norm.running_mean.normal_()
        dense.norm.running_var.uniform_(0.5, 2)
    assert_forms_agree(layer, MIXED)


def test_backward_without_the_kept_signs(monkeypatch):
    monkeypatch.setattr(pairs, "SIGN_BYTES", 0)
    assert_forms_agree(Relation(NETWORKS["plain last"]()), MIXED)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_threads_may_share_a_set(reduce, monkeypatch):
    monkeypatch.setattr("pyg_sets.ops.cpu.buffers.shares", lambda work: 5)
    assert_forms_agree(Relation(NETWORKS["plain last"](), reduce=reduce, self_pairs=False), MIXED)


@pytest.mark.parametrize("level", ["element", "set"])
@pytest.mark.parametrize("network", ["plain last", "batch norm", "own"])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_any_graph(level, network, reduce, monkeypatch):
    monkeypatch.setattr("pyg_sets.ops.cpu.buffers.shares", lambda work: 3)
    layer = Relation(NETWORKS[network](), reduce=reduce, level=level, self_pairs=False).double()
    inputs = layer, *shuffled_sets(MIXED)
    edges = complete_graph(inputs[2])
    edges = edges[:, torch.randint(edges.size(1), (40,))]
    torch.testing.assert_close(
        results(Relation.__call__, *inputs, edge_index=edges),
        results(by_loop, *inputs, edge_index=edges),
    )


def test_no_elements_and_no_edges():
    layer, x = Relation(SharedMLP([6, 4, 4]), level="set"), torch.randn(3, 3)
    assert torch.equal(layer(x[:0], torch.zeros(0).long(), size=2), torch.zeros(2, 4))
    assert torch.equal(layer(x, edge_index=torch.zeros(2, 0).long()), torch.zeros(1, 4))


def test_a_nan_without_partners_shows():
    x = torch.tensor([[torch.nan], [1.0], [2.0]])
    out = Relation(SharedMLP([2, 4]), self_pairs=False)(x, torch.tensor([0, 1, 1]))
    assert out.isnan().any(1).tolist() == [True, False, False]


def test_dropout_draws_per_pair_and_backward_sees_the_same_draws(small_tiles):
    layer = Relation(SharedMLP([2, 8], act=None, dropout=0.5), reduce="sum")
    linear = layer.pair_nn[0].linear
    nn.init.zeros_(linear.weight)
    nn.init.constant_(linear.bias, 0.5)
    kept = layer(torch.randn(60, 1))  # How many of each element's 60 pairs survive.
    assert 29 < kept.mean() < 31 and 12 < kept.var() < 18
    kept.sum().backward()
    torch.testing.assert_close(linear.bias.grad, 2 * kept.sum(0))


class Footprint(TorchDispatchMode):
    """Records the largest tensor that is made, and how much is saved for the backward pass."""

    largest = saved = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor):
            self.largest = max(self.largest, out.numel())
        return out

    def save(self, tensor):
        self.saved += tensor.numel()
        return tensor


@pytest.mark.parametrize("network", ["plain last", "layer norm", "own"])
def test_memory_is_far_below_a_number_per_pair(network, monkeypatch):
    monkeypatch.setattr(pairs, "CPU_TILE", 1 << 16)
    monkeypatch.setattr(pairs, "SIGN_BYTES", 1 << 16)
    layer, x = Relation(NETWORKS[network]()), torch.randn(400, 4)
    with Footprint() as seen, torch.autograd.graph.saved_tensors_hooks(seen.save, lambda t: t):
        layer(x).sum().backward()
    assert 0 < seen.largest < 400**2 / 2 and seen.saved < 400**2 / 2


@pytest.mark.parametrize("sizes", [MIXED, EQUAL], ids=str)
@pytest.mark.parametrize("self_pairs", [True, False])
def test_other_devices_are_never_read(sizes, self_pairs, small_tiles):
    layer = Relation(NETWORKS["plain last"](), self_pairs=self_pairs).to("meta")
    sets = SetLayout.from_sizes(sizes, "meta")
    with torch.no_grad():  # Saving the random state for a tile needs a real device.
        out = layer(torch.empty(sum(sizes), 4, device="meta"), sets)
    assert out.shape == (sum(sizes), 5)


@pytest.mark.parametrize("maximum", [False, True])
def test_operators_pass_opcheck(maximum):
    own, other, ptr = torch.randn(5, 6), torch.randn(5, 6), torch.tensor([0, 3, 3, 5])
    arguments = own, other, [torch.randn(7, 6)], [torch.randn(7)], [0.0, 0.1], ptr, None, True
    forward = *arguments, maximum, 0 if maximum else 13
    torch.library.opcheck(OPERATORS["pair_mlp"], forward)
    torch.library.opcheck(
        OPERATORS["pair_mlp_gradients"], (*arguments, *OPERATORS["pair_mlp"](*forward))
    )


def test_second_derivatives_raise():
    x = torch.randn(4, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(Relation(SharedMLP([6, 4]))(x).sum(), x, create_graph=True)


def test_a_sum_in_half_precision_overflows_only_if_the_result_does():
    layer = Relation(SharedMLP([2, 1, 1], plain_last=True), reduce="sum", level="set").half()
    for parameter, value in zip(layer.parameters(), (0, 1, 2**-10, 0), strict=True):
        nn.init.constant_(parameter, value)
    assert layer(torch.zeros(512, 1).half()).item() == 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "takes 8 channels, but a pair has 2 × 3 from x and 0"),
        ({"condition": torch.zeros(3, 2)}, "one row for each of 1 sets"),
        ({"condition": torch.zeros(1, 2), "edge_index": torch.zeros(3, 2).long()}, r"\[2, edges\]"),
        ({"condition": torch.zeros(1, 2), "edge_index": torch.tensor([[0], [4]])}, "edge_index"),
        ({"condition": torch.zeros(1, 2), "edge_index": torch.tensor([[-1], [0]])}, "edge_index"),
        ({"batch": torch.zeros(2, 5).long()}, "edge_index="),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        Relation(SharedMLP([8, 4]))(torch.zeros(4, 3), **options)
