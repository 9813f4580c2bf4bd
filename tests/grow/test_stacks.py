"""Growth of plain layers, MLPs, Sequentials and named layers."""

import copy
import math
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.functional import cross_entropy

from pyg_sets import extend
from pyg_sets.grow import growth_of, masked_classes, old_inputs, pad_inputs, unmask
from pyg_sets.nn import SharedMLP
from tests.grow.common import assert_equal, assert_new_blocks_learn, mlp, randn, trained


def deep(n, m, h):
    inner = nn.Sequential(nn.Linear(6 + h, 7 + h, bias=False), nn.BatchNorm1d(7 + h), nn.GELU())
    first = nn.BatchNorm1d(n), nn.Dropout(0.1), nn.Linear(n, 6 + h), nn.PReLU(6 + h)
    return nn.Sequential(*first, inner, nn.Linear(7 + h, m), nn.Dropout(0.1))


def convolutional(n, m, h):
    body = nn.Conv2d(n, 4 + h, 3), nn.BatchNorm2d(4 + h), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(4 * (4 + h), m))


# From (inputs, outputs, extra hidden units) to a module, and the shape after its channel axis.
STACKS = {
    "Linear": (lambda n, m, h: nn.Linear(n, m), ()),
    "PyG-Linear": (lambda n, m, h: pyg.Linear(n, m), ()),
    "PyG-MLP": (lambda n, m, h: pyg.MLP([n, 6 + h, 7 + h, m], dropout=0.1), ()),
    "PyG-MLP-GraphNorm": (lambda n, m, h: pyg.MLP([n, 6 + h, m], norm="graph_norm"), ()),
    "SharedMLP": (lambda n, m, h: SharedMLP([n, 6 + h, m], norm="batch", plain_last=True), ()),
    "Conv1d": (lambda n, m, h: nn.Conv1d(n, m, 3, padding=1), (5,)),
    "Conv3d": (lambda n, m, h: nn.Conv3d(n, m, 2), (3, 3, 3)),
    "ConvTranspose2d": (lambda n, m, h: nn.ConvTranspose2d(n, m, 2, stride=2), (2, 3)),
    "deep": (deep, ()),
    "convolutional": (convolutional, (6, 6)),
}


@pytest.fixture(params=STACKS)
def stack(request):
    build, rest = STACKS[request.param]
    old = trained(build(3, 4, 0))
    hidden = 4 if any(True for _ in old.children()) else 0
    new = extend(old, inputs=2, outputs=3, at=1, hidden=hidden)
    return old, new, randn(9, 5, *rest), build(5, 7, hidden)


def test_old_outputs_are_kept_and_the_mass_is_bounded(stack):
    old, new, x, _ = stack
    for scale in (1, 1000):
        assert_equal(new(scale * x)[:, :4], old(scale * x[:, [0, 3, 4]]))
        assert new(scale * x).softmax(1)[:, 4:].sum(1).max() <= 1e-3
    assert torch.equal(old_inputs(new, x), x[:, [0, 3, 4]])
    x[:, 1:3] = 0
    assert torch.equal(pad_inputs(new, x[:, [0, 3, 4]]), x)


def test_is_the_module_that_would_be_built_at_that_size(stack):
    _, new, x, built = stack
    assert repr(new) == repr(built)
    built.double().eval().load_state_dict(new.state_dict())
    assert torch.equal(built(x), new(x))


def test_every_new_block_learns(stack):
    _, new, x, _ = stack
    labels = torch.randint(7, new(x)[:, 0].shape)
    assert_new_blocks_learn(new, lambda: cross_entropy(new(x), labels))


@pytest.mark.parametrize("name", [name for name in STACKS if name != "deep"])
def test_exact_mode(name):
    build, rest = STACKS[name]
    old, x = trained(build(3, 4, 0)), randn(9, 3, *rest)
    first = extend(old, outputs=1, exact=True)
    new = pickle.loads(pickle.dumps(extend(extend(first, outputs=1, exact=True), outputs=1)))
    assert masked_classes(new) == [4, 5] and new(x)[:, 4:6].isneginf().all()
    assert_equal(first(x).softmax(1)[:, :4], old(x).softmax(1))
    twin = copy.deepcopy(new)
    unmask(new)
    assert new(x).isfinite().all() and twin(x)[:, 4].isneginf().all()
    twin.load_state_dict(new.state_dict())
    assert torch.equal(twin(x), new(x))


def test_new_logit_by_hand():
    old = nn.Linear(2, 2, bias=False)
    old.weight.data = torch.tensor([[1.0, 2.0], [3.0, 6.0]])
    new = extend(old, outputs=4, mass=0.01)
    delta = math.log(4 / (2 * 0.01))
    torch.testing.assert_close(new(torch.ones(2)), torch.tensor([3, 9, *[6 - delta] * 4]))
    assert old.bias is None


def test_output_kinds():
    x = 1000 * randn(9, 5)
    ends_in_sigmoid = extend(mlp().append(nn.Sigmoid()), outputs=2)
    assert growth_of(ends_in_sigmoid).kind == "sigmoid"
    assert_equal(ends_in_sigmoid(x)[:, 4:], torch.full((9, 2), 5e-4, dtype=torch.float64))
    assert not extend(mlp(), outputs=2, kind="regression")(x)[:, 4:].any()
    assert extend(mlp().append(nn.LogSoftmax(1)), outputs=2)(x)[:, 4:].exp().sum(1).max() <= 1e-3
    assert extend(nn.Linear(2, 2, bias=False), outputs=1, kind="regression").bias is None


def test_outputs_behind_a_relu_can_learn():
    old, x = mlp().append(nn.ReLU()), randn(50, 5)
    new = extend(old, outputs=4, kind="regression")
    assert_equal(new(x)[:, :4], old(x))
    assert_new_blocks_learn(new, lambda: (new(x) - 1).square().mean())


def test_new_hidden_units_are_alive_and_differ():
    old = trained(nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 2)))
    units = extend(old, hidden=50)[:2](3 + randn(200, 64))[:, 8:]
    assert (units > 0).any(0).all() and torch.linalg.matrix_rank(units) == 50


def test_embedding_gains_tokens_at_the_mean_token():
    old = trained(nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Linear(3, 4)))
    new, ids = extend(old, inputs=2, outputs=1, hidden=2), torch.arange(7)
    assert_equal(new(ids[:5])[:, :4], old(ids[:5]))
    assert_equal(new[0](ids[5:])[:, :3], old[0].weight[1:].mean(0).expand(2, 3))
    assert (new[0].num_embeddings, new[0].embedding_dim) == (7, 5)
    assert torch.equal(pad_inputs(new, ids), ids)
    assert_new_blocks_learn(new, lambda: cross_entropy(new(ids), ids % 5))


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 6), nn.LayerNorm(6))
        self.gate, self.head = nn.Linear(3, 6), nn.Linear(6 + 3, 4, bias=False)

    def forward(self, x):
        return self.head(torch.cat([self.body(x) * self.gate(x), x], 1))


def test_named_layers_of_a_users_module():
    old, x = trained(Mine()), randn(9, 5)
    layers = {"input_layers": {"body": 0, "gate": 0, "head": 6}, "output_layers": "head"}
    new = extend(old, inputs=2, outputs=3, at=1, hidden={"body": 2}, **layers)
    assert type(new) is Mine
    assert_equal(new(x)[:, :4], old(x[:, [0, 3, 4]]))
    assert_new_blocks_learn(new, lambda: cross_entropy(new(x), torch.arange(9) % 7))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def tied():
    layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    layers[1].weight = layers[0].weight
    return layers


def around(layer):
    return nn.Sequential(layer, nn.Linear(3, 3), copy.deepcopy(layer), nn.Linear(3, 3), layer)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (around(nn.LayerNorm(3)), {"inputs": 1}, r"'0' \(LayerNorm\) works across"),
        (around(nn.LayerNorm(3)), {"hidden": 1}, r"'2' \(LayerNorm\) works across"),
        (around(nn.LayerNorm(3)), {"outputs": 1, "kind": "regression"}, "LayerNorm"),
        (around(Residual(nn.Linear(3, 3))), {"inputs": 1}, r"'0' \(Residual\) may work"),
        (around(nn.MaxPool1d(1)), {"hidden": 1}, "MaxPool1d"),
        (around(nn.BatchNorm1d(9)), {"hidden": 1}, "has 9 channels, but 3 grow"),
        (around(nn.ReLU()), {"outputs": 1}, "ReLU.*cannot be held down"),
        (around(nn.Dropout()), {"outputs": 1, "exact": True}, "Dropout.*cannot be held down"),
        (pyg.MLP([3, 4, 2], norm="layer_norm"), {"hidden": 1}, "'norms.0'"),
        (nn.Conv1d(4, 4, 1, groups=2), {"inputs": 2}, "has groups"),
        (nn.LazyLinear(3), {"outputs": 1}, "run it once"),
        (pyg.Linear(-1, 3), {"outputs": 1}, "run it once"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), {"inputs": 1}, "computes its"),
        (tied(), {"outputs": 1}, "more than one place"),
        (nn.Embedding(3, 3), {"inputs": 1, "at": 0}, "old ids"),
        (Mine(), {"inputs": 1, "input_layers": "bodies"}, "no layer 'bodies'.*'body.0'"),
        (Mine(), {"inputs": 1, "input_layers": ["body", "head"]}, "different widths"),
        (mlp(), {"hidden": [1, 2]}, "needs 1 entries"),
        (nn.Linear(3, 3), {"hidden": 1}, "no hidden layer"),
        (nn.Linear(3, 3), {"inputs": -1}, "0 or more"),
        (nn.Linear(3, 3), {"inputs": 1, "at": 4}, "places 0 to 3"),
        (nn.Linear(3, 3), {"inputs": 2, "at": [1, 1]}, "2 rising places"),
        (nn.Linear(3, 3), {"outputs": 1, "mass": 0}, "exact=True"),
        (nn.Linear(3, 3), {"outputs": 1, "kind": "linear"}, "kind must be"),
        (nn.Linear(3, 3), {"outputs": 1, "kind": "regression", "exact": True}, "masks classes"),
    ],
)
def test_refuses_and_says_why(module, options, message):
    with pytest.raises(ValueError, match=message):
        extend(module, **options)


def test_never_guesses_the_layers_of_a_users_module():
    with pytest.raises(TypeError, match=r"Mine.*output_layers=.*example="):
        extend(Mine(), outputs=1)
    with pytest.raises(TypeError, match="whole number"):
        extend(nn.Linear(3, 3), outputs=1.5)
