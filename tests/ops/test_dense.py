"""The fused layers against torch's own, in values, gradients and running statistics."""

import copy

import pytest
import torch
from torch import nn

from pyg_sets.data import SetLayout
from pyg_sets.ops import Lookup, linear, linear_max, pool, products, set_matmul
from pyg_sets.testing import random_sets

pytestmark = pytest.mark.usefixtures("backend")

SIZES = (300, 0, 1, 77, 9, 0)


def layer(inputs, outputs, training=True, **options):
    """A linear map and a batch norm with positive, negative and zero scales."""
    modules = nn.ModuleList([nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs, **options)])
    with torch.no_grad():
        for tensor in modules[1].parameters():
            tensor.normal_()
        if modules[1].affine:
            modules[1].weight[0] = 0
        if modules[1].track_running_stats:
            modules[1].running_mean.normal_()
            modules[1].running_var.uniform_(0.5, 2)
    return modules.train(training)


def results(function, modules, *inputs):
    modules = copy.deepcopy(modules).to(inputs[0].dtype)
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    out = function(*modules, *inputs)
    mix = torch.arange(out.numel()).view(out.shape).cos()
    gradients = torch.autograd.grad((out * mix).sum(), [*inputs, *modules.parameters()])
    return [out, *gradients, *modules.buffers()]


def assert_agree(fused, plain, modules, *inputs):
    inputs = [tensor.double() for tensor in inputs]
    torch.testing.assert_close(results(fused, modules, *inputs), results(plain, modules, *inputs))


ACTS = [None, nn.ReLU(), nn.LeakyReLU(0.2), nn.LeakyReLU(-0.5), nn.Tanh(), nn.GELU()]


@pytest.mark.parametrize("act", ACTS, ids=str)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 37), (70, 9), (130, 16)])
def test_linear_and_linear_max(act, training, inputs, outputs):
    x, batch = random_sets(SIZES, inputs)
    batch = batch[torch.randperm(len(x))]

    def plain(lin, norm, x):
        return (act or nn.Identity())(norm(lin(x)))

    modules = layer(inputs, outputs, training)
    assert_agree(lambda f, n, x: linear(x, f.weight, f.bias, norm=n, act=act), plain, modules, x)
    assert_agree(
        lambda f, n, x: linear_max(x, f.weight, f.bias, batch, norm=n, act=act, size=6),
        lambda *args: pool(plain(*args), batch, size=6),
        modules,
        x,
    )


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-6), (torch.float64, 2e-14)])
def test_tanh_keeps_its_digits_at_every_scale(dtype, error):
    x = torch.logspace(-30, 4, 5000, dtype=dtype)
    x = torch.cat([x, -x, x.new_tensor([0, torch.inf, -torch.inf, torch.nan])]).unsqueeze(1)
    out = linear(x, x.new_ones(1, 1), act=nn.Tanh())
    torch.testing.assert_close(out, x.tanh(), rtol=error, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_every_kind_of_batch_norm(options):
    assert_agree(
        lambda f, n, x: linear_max(x, f.weight, f.bias, norm=n) + linear(x, f.weight, norm=n),
        lambda f, n, x: n(f(x)).max(0).values + n(x @ f.weight.T),
        layer(4, 5, **options),
        torch.randn(200, 4),
    )


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_shared_rows(training):
    x, batch = random_sets(SIZES, 3)
    modules, table = layer(3, 40, training), torch.randn(6, 40)
    assert_agree(
        lambda f, n, x, t: linear(
            x, f.weight, f.bias, norm=n, act=nn.ReLU(), lookup=Lookup(t, batch)
        ),
        lambda f, n, x, t: n(f(x) + t[batch]).relu(),
        modules,
        x,
        table,
    )
    assert_agree(
        lambda f, n, x, t: linear_max(x, f.weight, f.bias, batch, norm=n, context=t, size=6),
        lambda f, n, x, t: pool(n(f(x) + t[batch]), batch, size=6),
        modules,
        x,
        table,
    )


@pytest.mark.parametrize("kept", [150, 2])
def test_masked_rows_stay_out_of_the_statistics(kept):
    mask = torch.arange(200) < kept
    assert_agree(
        lambda f, n, x: linear(x, f.weight, f.bias, norm=n, mask=mask)[:kept],
        lambda f, n, x: n(f(x[:kept])),
        layer(4, 5),
        torch.randn(200, 4),
    )


@pytest.mark.parametrize("mask", [None, torch.tensor([True, False, False])])
def test_a_single_row_uses_the_running_statistics_and_leaves_them(mask):
    assert_agree(
        lambda f, n, x: linear(x, f.weight, f.bias, norm=n, mask=mask)[:1],
        lambda f, n, x: n.eval()(f(x[:1])),
        layer(4, 5),
        torch.randn(1 if mask is None else 3, 4),
    )


def hard_inputs(kind, modules):
    x = torch.randn(40000, 16)
    if kind == "far from zero":
        return x + 1000
    x[:, 1] = x[:, 0] * 30 + 0.01 * x[:, 1]  # Two channels read the tiny difference.
    with torch.no_grad():
        modules[0].weight[1:3] = 0
        modules[0].weight[1:3, :2] = torch.tensor([30.0, -1.0])
    return x


@pytest.mark.parametrize("kind", ["far from zero", "cancelling"])
def test_float32_keeps_its_digits(kind):
    modules, batch = layer(16, 40, momentum=1.0), torch.arange(40000) // 10000
    x = hard_inputs(kind, modules)
    actual = results(lambda f, n, x: linear_max(x, f.weight, f.bias, batch, norm=n), modules, x)
    exact = results(lambda f, n, x: pool(n(f(x)), batch), modules, x.double())
    del actual[3], exact[3]  # The gradient for the idle bias is 0 but for rounding.
    for ours, true in zip(actual, exact, strict=True):
        assert (ours - true).abs().max() <= 2e-3 * true.abs().max()
    torch.testing.assert_close(actual[-2].double(), exact[-2], rtol=1e-3, atol=0)


def test_winners_and_tiles(monkeypatch):
    monkeypatch.setattr(products, "TILE_ENTRIES", 1000)
    x, batch = random_sets((3000, 0, 5), 24, dtype=torch.float64)
    batch, weight = batch[torch.randperm(len(x))], torch.randn(200, 24, dtype=torch.float64)
    norm = nn.BatchNorm1d(200).double()
    actual = linear_max(x, weight, None, batch, norm=norm, return_winners=True)
    torch.testing.assert_close(actual, pool(norm(x @ weight.T), batch, return_winners=True))


def test_gradcheck_and_no_silent_second_derivative():
    x, batch = random_sets((100, 40), 3, dtype=torch.float64)
    weight, norm = torch.randn(5, 3, dtype=torch.float64), nn.BatchNorm1d(5).double()

    def function(x, weight):
        return linear_max(x, weight, None, batch, norm=norm, act=nn.ReLU())

    inputs = x.requires_grad_(), weight.requires_grad_()
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(function(*inputs).sum(), x, create_graph=True)


def test_a_second_backward_pass_gives_the_same_gradient():
    x = torch.randn(200, 3, requires_grad=True)
    out = linear(x, torch.randn(4, 3), norm=nn.BatchNorm1d(4)).cos().sum()
    first, second = (torch.autograd.grad(out, x, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


def test_bad_input_never_reaches_a_kernel(backend):
    x, weight = torch.randn(200, 3), torch.randn(4, 3)
    with pytest.raises(ValueError, match=r"\[elements, 3\].*got \[200, 2\]"):
        linear_max(x[:, :2], weight)
    with pytest.raises(TypeError, match=r"x is torch\.float64"):
        linear(x.double(), weight)
    with pytest.raises((ValueError, IndexError)):
        linear(x, weight, lookup=Lookup(torch.zeros(2, 4), torch.arange(200)))


@pytest.mark.parametrize(
    "sizes", [(5, 5), (200, 0, 1, 7, 0), (500, 0, 3), (3, 4, 0), (0, 0), (1, 0, 0, 0)], ids=str
)
def test_set_matmul(sizes):
    x, batch = random_sets(sizes, 4)
    batch, matrices = batch[torch.randperm(len(x))], torch.randn(len(sizes), 4, 6)
    expected = torch.einsum("na,nab->nb", x, matrices[batch])
    torch.testing.assert_close(
        set_matmul(x, matrices, SetLayout.of(x, batch, size=len(sizes))), expected
    )
