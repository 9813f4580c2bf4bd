import pytest
import torch
from torch import nn
from torch.nn import functional

import pyg_sets
from pyg_sets import ops
from pyg_sets.data import from_list
from pyg_sets.nn import ContextLinear, SetNorm, SetStandardize, Stage, StageNetwork
from pyg_sets.ops.backend import portable
from pyg_sets.ops.library import OPERATORS
from pyg_sets.testing import random_sets

SIZES = (140, 1, 37, 2)


def sets(channels=3):
    x, batch = random_sets(SIZES, channels, dtype=torch.float64)
    return x.requires_grad_(), batch, torch.randn(len(SIZES), 2, dtype=torch.float64)


def assert_same(actual, expected, *tensors):
    """In values and in gradients."""
    mix = torch.randn_like(expected)
    both = [
        [out, *torch.autograd.grad(out, tensors, mix, retain_graph=True, materialize_grads=True)]
        for out in (actual, expected)
    ]
    torch.testing.assert_close(*both)


def norm_of_one_set(norm, x):
    variance, mean = torch.var_mean(x, (0, 1) if type(norm) is SetNorm else 0, correction=0)
    out = (x - mean) / (variance + norm.eps).sqrt() * norm.weight + norm.bias
    return out if norm.act is None else norm.act(out)


def stage_of_one_set(stage, x, context):
    y = torch.cat([context.expand(len(x), -1), x], dim=1)
    for position, layer in enumerate(stage.layers):
        y = layer(y)
        y = norm_of_one_set(stage.set_norms[position], y) if position < len(stage.set_norms) else y
    y = y if stage.skip is None else y + stage.skip(x)
    return y, y.max(0).values


def test_context_linear():
    (x, batch, context), layer = sets(), ContextLinear(3, 2, 4).double()
    v, w = layer.dense.linear.weight.split([2, 3], dim=1)
    expected = x @ w.T + context.requires_grad_()[batch] @ v.T + layer.dense.linear.bias
    assert_same(layer(x, batch, context=context), expected, x, context, *layer.parameters())


@pytest.mark.parametrize("act", [None, "leaky_relu", "gelu"])
@pytest.mark.parametrize("kind", [SetNorm, SetStandardize])
def test_set_norms(kind, act):
    (x, batch, _), norm = sets(37), kind(37, act=act).double()
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    expected = torch.cat([norm_of_one_set(norm, part) for part in x.split(SIZES)])
    assert_same(norm(x, batch), expected, x, *norm.parameters())


@pytest.mark.parametrize("other_devices", [False, True])
@pytest.mark.parametrize("kind", [SetNorm, SetStandardize])
def test_set_norms_far_from_the_origin(kind, other_devices):
    x, norm = torch.randn(5000, 3) + 1000, kind(3)
    with portable(other_devices):
        assert (norm(x) - norm_of_one_set(norm, x.double())).abs().max() < 1e-4
        assert not norm(torch.full((77, 3), 1234.567)).any()


def test_set_norm_operators_pass_opcheck():
    arguments = torch.randn(5, 3), torch.randn(2, 3), torch.tensor([0, 3, 3, 5]), True
    torch.library.opcheck(OPERATORS["standardize"], (*arguments, 1e-5, 0.0))
    out, stats = OPERATORS["standardize"](*arguments, 1e-5, 0.0)
    torch.library.opcheck(OPERATORS["standardize_gradients"], (*arguments, 0.0, stats, out))


@pytest.mark.parametrize("sources", ["previous", "input", [0, 1, 0, 2]], ids=str)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("norm", [None, "set"])
def test_network_of_stages(sources, residual, norm):
    x, batch, condition = sets()
    options = {"sources": sources, "condition_channels": 2, "residual": residual, "norm": norm}
    network = StageNetwork(3, [[6, 3], [4, 3], [4, 5], [6, 6, 3]], **options).double()
    numbers = {"previous": [0, 1, 2, 3], "input": [0] * 4}.get(str(sources), sources)
    rows, contexts = [], []
    for part, question in zip(x.split(SIZES), condition, strict=True):
        elements, pooled = [part], part.new_zeros(0)
        for stage, source in zip(network.stages, numbers, strict=True):
            y, pooled = stage_of_one_set(stage, elements[source], torch.cat([pooled, question]))
            elements.append(y)
        rows.append(y)
        contexts.append(pooled)
    tensors = x, *network.parameters()
    y, context = network(x, batch, condition=condition)
    assert_same(y, torch.cat(rows), *tensors)
    assert_same(context, torch.stack(contexts), *tensors)
    assert_same(network.pool(x, batch, condition=condition), torch.stack(contexts), *tensors)


def test_thirty_residual_stages_train():
    """Each element must learn its distance from its set's mean, which needs the context."""
    options = {"stages": 30, "element_channels": [16, 16], "residual": True, "norm": "set"}
    model = pyg_sets.create_model("context", 1, 1, level="element", reduce="mean", **options)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)

    def loss(count):
        data = from_list(torch.randn(count, 6, 1) + torch.randn(count, 1, 1))
        target = (data.x - ops.pool(data.x, data.batch, "mean")[data.batch]).abs()
        return functional.mse_loss(model(data), target) / target.var()

    for _ in range(70):
        optimizer.zero_grad()
        loss(20).backward()
        optimizer.step()
    assert loss(200) < 0.3


@pytest.mark.parametrize("level", ["set", "element"])
@pytest.mark.parametrize("name", ["context", "relation"])
def test_the_condition_reaches_the_body(name, level):
    model = pyg_sets.create_model(name, 3, 2, condition_channels=2, level=level)
    x = torch.randn(4, 3)
    data = from_list([x, x, x])
    data.condition = torch.tensor([[1.0, 0], [0, 1], [1, 0]])
    first, second, third = model.embed(data)
    torch.testing.assert_close(first, third)
    assert (first - second).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("relation", {}),
        ("relation", {"element_channels": [4]}),
        ("context", {"sources": [0, 0, 1]}),
        ("context", {"sources": "input", "residual": True, "element_channels": [3, 3]}),
    ],
)
def test_input_sites_are_all_that_reads_the_input(name, options):
    model = pyg_sets.create_model(name, 3, 2, condition_channels=2, level="element", **options)
    data = from_list([torch.randn(4, 3), torch.randn(2, 3)])
    data.x.requires_grad_()
    data.condition = torch.randn(2, 2)
    for linear, start, _ in model.input_sites():
        linear.weight.data[:, start + 2] = 0
    model(data).square().sum().backward()
    assert data.x.grad.any(0).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stage([3, 4, 5], skip="identity"), "equal widths, got 3 and 5"),
        (lambda: Stage([3, 3], skip="identity"), "a hidden and an output width"),
        (lambda: Stage([3, 4], norm="group"), "'set' or None, got 'group'"),
        (lambda: Stage([3, 4], context_channels=2)(torch.zeros(1, 3)), "of 2 channels, got 0"),
        (lambda: StageNetwork(3, [4, 4]), "a list of widths for each stage"),
        (lambda: StageNetwork(3, [[4], [4]], sources=[0, 2]), r"earlier stage; got \[0, 2\]"),
        (lambda: SetNorm(3)(torch.zeros(2, 4)), r"\[elements, 3\], got shape \[2, 4\]"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
