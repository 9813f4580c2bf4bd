import pytest
import torch

from pyg_sets.nn import (
    Dense,
    Relation,
    SelfAttention,
    SharedMLP,
    SubtractContext,
    TNet,
    orthogonality_penalty,
)
from pyg_sets.ops import Lookup, pool
from pyg_sets.ops.pooling import REDUCTIONS
from pyg_sets.ops.residual import add_residual
from pyg_sets.testing import random_sets

SIZES = (150, 0, 1, 30)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("plain_last", [False, True])
def test_pooling_an_mlp_equals_pooling_its_output(reduce, plain_last):
    x, batch = random_sets(SIZES, 3, dtype=torch.float64)
    mlp = SharedMLP([3, 8, 20], norm="batch", plain_last=plain_last).double()
    torch.testing.assert_close(mlp.pool(x, batch, reduce), pool(mlp(x), batch, reduce))


@pytest.mark.parametrize("norm", [None, "batch", "layer"])
def test_shared_columns_equal_a_concatenation(norm):
    x, batch = random_sets(SIZES, 3)
    context, layer = torch.randn(4, 5), Dense(8, 6, norm=norm)
    actual = layer(x, lookup=Lookup(layer.project(context, 3), batch))
    torch.testing.assert_close(actual, layer(torch.cat([context[batch], x], dim=1)))


def test_layer_norm_keeps_sets_apart():
    x, _ = random_sets(SIZES, 3)
    mlp = SharedMLP([3, 8], norm="layer")
    torch.testing.assert_close(mlp(x)[:5], mlp(x[:5]))


@pytest.mark.parametrize("outputs", [2, 9])
@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_subtract_context(outputs, reduce):
    x, batch = random_sets(SIZES, 4)
    layer = SubtractContext(4, outputs, reduce=reduce, act="tanh")
    centre = torch.amax if reduce == "max" else torch.mean
    parts = [part for part in x.split(SIZES) if len(part)]
    expected = torch.cat([layer.linear(part - centre(part, 0)).tanh() for part in parts])
    torch.testing.assert_close(layer(x, batch), expected)
    torch.testing.assert_close(layer.pool(x, batch), pool(expected, batch))


def test_tnet_starts_as_the_identity_and_follows_its_formula():
    x, batch = random_sets(SIZES, 6)
    tnet = TNet(6, element_channels=[8], head_channels=[8]).eval()
    assert torch.equal(tnet(x, batch), x)
    torch.nn.init.normal_(tnet.head[-1].linear.weight)
    parts = [part for part in x.split(SIZES) if len(part)]
    changes = [tnet.head(tnet.mlp(part).amax(0, keepdim=True)).view(6, 6) for part in parts]
    expected = [part + part @ change for part, change in zip(parts, changes, strict=True)]
    torch.testing.assert_close(tnet(x, batch), torch.cat(expected))
    tnet.reset_parameters()
    assert torch.equal(tnet(x, batch), x)


def test_orthogonality_penalty_by_hand():
    # I − AAᵀ is [[−4, −2], [−2, 0]] for the first, and 0 for the rotation.
    matrices = torch.tensor([[[1.0, 2.0], [0.0, 1.0]], [[0.0, -1.0], [1.0, 0.0]]])
    assert orthogonality_penalty(matrices) == (16 + 4 + 4) / 2


def test_too_many_pairs_are_refused_at_once():
    x = torch.zeros(1_000_001, 1)
    for layer, rows in (Relation(SharedMLP([2, 1])), 100_001), (SelfAttention(1), len(x)):
        with pytest.raises(ValueError, match=f"{rows**2:,} pairs, past the limit"):
            layer(x[:rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_residual_sum_leaves_its_terms(dtype):
    x, update = torch.ones(2, 1024, 1024, dtype=dtype)
    assert (add_residual(x, update) == 2).all() and (update == 1).all()


def test_a_weight_that_a_hook_makes_is_refused_and_a_parametrised_one_trains():
    hooked, parametrised, x = Dense(3, 4), Dense(3, 4), torch.randn(200, 3)
    torch.nn.utils.spectral_norm(hooked.linear)
    with pytest.raises(RuntimeError, match="parametrizations"):
        hooked(x)
    torch.nn.utils.parametrizations.spectral_norm(parametrised.linear)
    parametrised(x).sum().backward()
    assert all(p.grad.any() for p in parametrised.parameters())


def test_forward_mode_derivatives_raise():
    x = torch.randn(200, 3)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(Dense(3, 4).requires_grad_(False), (x,), (x,))


def test_a_fused_relu_shuts_minus_infinity_and_passes_nan():
    layer, x = Dense(1, 1), torch.tensor([-torch.inf, torch.nan, torch.inf]).repeat(99)[:, None]
    torch.nn.init.ones_(layer.linear.weight)
    torch.testing.assert_close(layer(x), x.relu(), equal_nan=True)
