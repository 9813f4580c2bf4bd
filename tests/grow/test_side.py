"""Growth of opaque modules by side networks."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from pyg_sets import extend, ops
from pyg_sets.grow import frozen, masked_classes, unmask
from tests.grow.common import (
    SIZES,
    as_data,
    assert_equal,
    assert_new_blocks_learn,
    mlp,
    randn,
    small_model,
    trained,
)

BATCH = torch.repeat_interleave(torch.tensor(SIZES))


class Opaque(nn.Module):
    def __init__(self, finish=lambda y: y, dim=-1):
        super().__init__()
        self.linear, self.finish, self.dim = nn.Linear(3, 4), finish, dim

    def forward(self, x):
        x = nn.functional.normalize(x.movedim(self.dim, -1), dim=-1)
        return self.finish(self.linear(x).movedim(-1, self.dim))


class Packed(Opaque):
    def forward(self, x, scale, batch=None):
        return scale * ops.pool(super().forward(x), batch, "mean")


def alone(x):
    return (x,)


# The module, the shape of its input, the axis of the channels, and its arguments for an input.
OPAQUE = {
    "rows": (Opaque, (9, 5), -1, alone),
    "padded-sets": (lambda: Opaque(lambda y: y.sum(1)), (9, 6, 5), -1, alone),
    "images": (lambda: Opaque(lambda y: y.mean((2, 3)), 1), (9, 5, 2, 2), 1, alone),
    "pixels": (lambda: Opaque(dim=1), (9, 5, 2, 2), 1, alone),
    "packed-sets": (Packed, (len(BATCH), 5), -1, lambda x: (x, 2.0, BATCH)),
    "data": (lambda: small_model("simple", 3), (len(BATCH), 5), -1, lambda x: (as_data(x),)),
    "data-elements": (
        lambda: small_model("simple", 3, level="element"),
        (len(BATCH), 5),
        -1,
        lambda x: (as_data(x),),
    ),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_keeps_old_outputs_learns_and_ignores_zeros(name):
    build, shape, dim, arguments = OPAQUE[name]
    old, x = trained(build()), randn(*shape)
    new = extend(old, inputs=2, outputs=3, example=arguments(x.narrow(dim, 0, 3)), channel_dim=dim)
    for scaled in (1000 * x, x):
        expected, found = old(*arguments(scaled.narrow(dim, 0, 3))), new(*arguments(scaled))
        assert_equal(found[:, :4], expected)
        assert found.softmax(1)[:, 4:].sum(1).max() <= 1e-3
    labels = torch.randint(3, 7, found[:, 0].shape)
    with frozen(new):
        assert_new_blocks_learn(new, lambda: cross_entropy(new(*arguments(x)), labels))
    assert not torch.allclose(new(*arguments(x))[:, :4], expected)
    x.narrow(dim, 3, 2).zero_()
    assert_equal(new(*arguments(x))[:, :4], expected)


def test_grows_again_around_masked_classes():
    old, x = trained(Opaque()), randn(9, 4)
    first = extend(old, outputs=1, exact=True, example=x[:, 1:])
    new = extend(first, inputs=1, outputs=1, at=0, example=x[:, 1:])
    assert masked_classes(new) == [4] and new(x)[:, 4].isneginf().all()
    assert 0 < new(x).softmax(1)[:, 5].min() <= new(x).softmax(1)[:, 5].max() <= 1e-3
    unmask(new)
    assert_equal(new(x)[:, :4], old(x[:, 1:]))
    assert new(x).isfinite().all() and masked_classes(first) == [4]


def test_other_kinds_and_the_example_leaves_no_trace():
    old, x = mlp().train(), randn(9, 5)
    before = copy.deepcopy(old.state_dict())
    new = extend(old, outputs=2, kind="sigmoid", example=x)
    assert new.training and new.module.training
    torch.testing.assert_close(new.module.state_dict(), before, rtol=0, atol=0)
    assert_equal(new(x)[:, 4:].sigmoid().sum(1), torch.full((9,), 1e-3, dtype=torch.float64))
    assert not extend(old, outputs=2, kind="regression", example=x)(x)[:, 4:].any()


def test_refuses_and_says_why():
    x = torch.randn(9, 3)
    with pytest.raises(ValueError, match="for each row or each set"):
        extend(Opaque(lambda y: y[:2]), outputs=1, example=x)
    with pytest.raises(TypeError, match="one floating-point tensor as output, got tuple"):
        extend(Opaque(lambda y: (y, y)), outputs=1, example=x)
    with pytest.raises(TypeError, match="example must be"):
        extend(nn.Embedding(3, 3), outputs=1, example=torch.arange(3))
    with pytest.raises(ValueError, match="leave the module as it is"):
        extend(Opaque(), hidden=1, example=x)
    with pytest.raises(ValueError, match="expected 4 input channels, got 3"):
        extend(Opaque(), inputs=1, example=x)(x)
