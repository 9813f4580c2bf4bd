"""Growth of every registered model."""

import copy

import pytest
import torch
from torch import nn

import pyg_sets
from pyg_sets import extend
from pyg_sets.datasets import Schema
from pyg_sets.datasets.schema import Feature, Target
from pyg_sets.grow import frozen, growth_of, masked_classes, masked_loss, unmask
from pyg_sets.models import Simple
from tests.grow.common import (
    MODELS,
    SIZES,
    as_data,
    assert_equal,
    assert_new_blocks_learn,
    clouds,
    randn,
    small_model,
)

every_model = pytest.mark.parametrize(("name", "level"), MODELS)


def loss_of(model, data):
    logits = model(data)
    return masked_loss(logits, torch.arange(len(logits)).flip(0).add(2) % logits.size(1))


def wider(model):
    return {"hidden": 4} if len(model.head) > 1 else {}


@every_model
def test_old_logits_are_kept_for_any_new_input(name, level):
    old = small_model(name, level=level, condition_channels=2)
    before, condition = copy.deepcopy(old.state_dict()), randn(len(SIZES), 2)
    for seed, (at, kept) in enumerate([(None, [0, 1, 2, 3, 4]), ([3, 5], [0, 1, 2, 4, 6])]):
        new = extend(old, inputs=2, outputs=3, at=at, **wider(old))
        x = 100 * randn(sum(SIZES), 7)
        x[:, kept] = clouds(5, seed, tied=at is None)
        expected = old(as_data(x[:, kept], condition=condition))
        assert_equal(new(as_data(x, condition=condition))[:, :4], expected)
    torch.testing.assert_close(old.state_dict(), before, rtol=0, atol=0)
    assert (old.in_channels, old.options["out_channels"], old.metadata) == (5, 4, {})


@every_model
def test_grows_twice_from_positions_alone_and_saves(name, level, tmp_path):
    old, x = small_model(name, 3, level=level), clouds(7)
    new = extend(extend(old, inputs=1, outputs=1), inputs=3, at=3, outputs=2)
    assert_equal(new(as_data(x))[:, :4], old(as_data(x[:, :3])))
    with torch.device("meta"):
        built = pyg_sets.create_model(**old.config | {"in_channels": 7, "out_channels": 7})
    assert type(new) is type(built) and repr(new) == repr(built) and new.config == built.config
    pyg_sets.save(new, tmp_path / "grown.safetensors")
    loaded = pyg_sets.load(tmp_path / "grown.safetensors")
    assert torch.equal(loaded(as_data(x)), new(as_data(x)))
    assert growth_of(loaded) == growth_of(new)


@every_model
def test_new_classes_hold_at_most_the_mass(name, level):
    old = small_model(name, level=level).float()
    for mass, outputs in [(1e-3, 30), (0.2, 1)]:
        new = extend(old, inputs=1, outputs=outputs, mass=mass)
        for scale in (1, 1000):
            with torch.no_grad():
                shares = new(as_data(scale * clouds(6))).softmax(1)[:, 4:].sum(1)
            assert shares.max() <= mass
            assert scale > 1 or shares.max() > mass / 100  # Not simply switched off.


@every_model
def test_every_new_block_learns(name, level):
    old = small_model(name, level=level)
    new, data = extend(old, inputs=2, outputs=3, **wider(old)).train(), as_data(clouds(7))
    assert_new_blocks_learn(new, lambda: loss_of(new, data))


@every_model
def test_frozen_model_keeps_its_old_logits(name, level):
    old, x = small_model(name, level=level), clouds(6)
    new = extend(old, inputs=1, outputs=2)
    start, optimizer = new(as_data(x)), torch.optim.AdamW(new.parameters(), 0.05, weight_decay=0.5)
    with frozen(new):
        for _ in range(2):
            loss_of(new.train(), as_data(x)).backward()
            optimizer.step()
    assert not torch.allclose(new.eval()(as_data(x))[:, :4], start[:, :4])
    x[:, 5] = 0
    assert_equal(new(as_data(x))[:, :4], old(as_data(x[:, :5])))


@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        ("pointnet", {"global_channels": [3, 2, 0], "local_channels": [4, 0]}),
        ("pointnet2_ssg", {"local_channels": [[[2, 3, 0]], 0]}),
    ],
)
def test_widens_the_body_by_option(name, hidden):
    old, data = small_model(name), as_data(clouds(5))
    new = extend(old, hidden=hidden)
    assert_equal(new(data), old(data))
    assert all(new.options[key] != old.options[key] for key in hidden)
    assert_new_blocks_learn(new.train(), lambda: loss_of(new, data))


def test_exact_mode_masks_until_switched_on(tmp_path):
    old, data = small_model("simple"), as_data(clouds(5))
    pyg_sets.save(extend(old, outputs=2, exact=True), tmp_path / "model.safetensors")
    new = extend(pyg_sets.load(tmp_path / "model.safetensors"), outputs=1, exact=True)
    assert masked_classes(new) == [4, 5, 6]
    assert_equal(new(data).softmax(1), nn.functional.pad(old(data).softmax(1), (0, 3)))
    labels = torch.arange(4)
    loss = masked_loss(new(data), labels, label_smoothing=0.2)
    assert_equal(loss, nn.functional.cross_entropy(old(data), labels, label_smoothing=0.2))
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in new.parameters())
    unmask(new, [5])
    assert new(data).isfinite().all(0).tolist() == [True] * 4 + [False, True, False]
    with pytest.raises(ValueError, match=r"\[5\] are not masked"):
        unmask(new, [5])
    unmask(new)
    assert new(data).isfinite().all() and "masked" not in new.metadata


def test_masked_classes_stay_out_of_the_mean():
    old, data = extend(small_model("simple"), outputs=1, exact=True), as_data(clouds(5))
    with torch.no_grad():
        old.head[-1].linear.bias[4] = 1000
    assert extend(old, outputs=1)(data).softmax(1)[:, 5].max() <= 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_keeps_device_dtype_modes_and_random_state(device, dtype):
    old = small_model("pointnet_vanilla").to(device, dtype).train()
    old.local_mlp.eval()
    old.global_mlp.requires_grad_(False)
    state = torch.get_rng_state()
    with torch.inference_mode():
        new = extend(old, inputs=1, outputs=1)
    assert torch.equal(torch.get_rng_state(), state)
    assert [m.training for m in new.modules()] == [m.training for m in old.modules()]
    for ours, theirs in zip(new.parameters(), old.parameters(), strict=True):
        assert (ours.device.type, ours.dtype, ours.is_inference()) == (device, dtype, False)
        assert ours.requires_grad == theirs.requires_grad


def test_schema_follows_the_new_size():
    old = small_model("simple", 4, 2)
    schema = Schema(
        "clouds", "classification", ("cup", "class_2"), pos_channels=3, features=(Feature("red"),)
    )
    old.metadata = {"schema": schema.to_dict(), "note": "mine"}
    new = extend(old, inputs=4, at=[3, 4, 5, 7], outputs=1)
    grown = Schema.from_dict(new.metadata["schema"])
    assert grown.feature_names == ("x", "y", "z", "nx", "ny", "nz", "red", "input_7")
    assert grown.class_names == ("cup", "class_2", "class_3")
    assert grown.optional_columns == ("nx", "input_7") and new.metadata["note"] == "mine"
    assert Schema.from_dict(old.metadata["schema"]) == schema
    with pytest.raises(ValueError, match="first 3 inputs are positions"):
        extend(old, inputs=1, at=2)


def test_a_regression_model_gains_targets_at_their_mean():
    old = small_model("simple", 3, 1)
    schema = Schema("clouds", "regression", targets=(Target("mass", 5, 2),), pos_channels=3)
    old.metadata["schema"] = schema.to_dict()
    new = extend(old, outputs=1)
    assert not new(as_data(clouds(3)))[:, 1].any()
    assert Schema.from_dict(new.metadata["schema"]).targets == (*schema.targets, Target("target_1"))


class Forgetful(Simple):
    def input_sites(self):
        return []


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: small_model("pointnet"), {"inputs": 1, "at": 2}, "first 3 inputs are positions"),
        (lambda: small_model("simple", norm="layer"), {"hidden": 1}, "'head.layers.0.norm'"),
        (lambda: small_model("simple"), {"hidden": {"element_channels": 1}}, "'head.layers.0"),
        (lambda: small_model("simple"), {"hidden": {"reduce": 1}}, "no widths 'reduce'"),
        (lambda: small_model("simple", head_channels=[]), {"hidden": 1}, "no hidden layer"),
        (lambda: small_model("simple"), {"outputs": 1, "output_layers": "head"}, "its own layers"),
        (lambda: Forgetful(3, 2), {"inputs": 1}, "'mlp.layers.0.linear.weight'"),
    ],
)
def test_refuses_and_says_why(build, options, message):
    with pytest.raises(ValueError, match=message):
        extend(build(), **options)
