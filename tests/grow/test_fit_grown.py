"""Training a grown model of this package: what it keeps, and what it learns."""

import copy
import math

import pytest
import torch

import pyg_sets
from pyg_sets.datasets import DataWarning, open_data
from pyg_sets.grow import growth_of
from pyg_sets.grow.objective import GrownLoss
from pyg_sets.grow.recall import head_inputs
from pyg_sets.grow.record import is_new
from pyg_sets.training import (
    evaluate,
    fit,
    fit_grown,
    grow_for,
    old_and_new_scores,
    schema_of,
    task_loss,
)
from pyg_sets.training.growth import remembering
from pyg_sets.training.replay import Joined, few_samples
from tests.grow.common import MODELS, SIZES, as_data, assert_equal, clouds, randn, small_model
from tests.training.samples import assert_same_weights

QUICK = {"progress": False, "batch_size": 16, "lr": 0.02, "seed": 0}


def table(classes, columns):
    """Each class is a blob of sets of two to four rows, around its own corner."""
    generator = torch.Generator().manual_seed(len(columns))
    sets = torch.arange(40 * len(classes))
    sets = sets.repeat_interleave(2 + sets % 3)
    labels = torch.tensor(classes)[sets % len(classes)]
    x = torch.eye(6)[labels] + 0.2 * torch.randn(len(sets), 6, generator=generator)
    rows = {"set": sets.tolist(), "label": [f"class {label}" for label in labels.tolist()]}
    return rows | {f"x{column}": x[:, column].tolist() for column in columns}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A model of four classes, its data, and a way to open more data for it."""
    root = tmp_path_factory.mktemp("cache")
    data = open_data(table([0, 1, 2, 3], range(5)), set_column="set", root=root)
    torch.manual_seed(0)
    widths = {"local_channels": [16], "global_channels": [64], "head_channels": [64]}
    old = pyg_sets.create_model("pointnet_vanilla", 5, 4, **widths)
    fit(old, data.train, epochs=10, **QUICK)

    def more(classes, columns=5):
        rows = table(classes, range(columns))
        return open_data(rows, schema=schema_of(old), grow=True, root=root, features=[*rows][2:])

    return old, data, more


def scores(model, new, old):
    return old_and_new_scores(model, Joined(new.schema, [new.test, old.test]))


@pytest.mark.parametrize(("name", "level"), MODELS)
def test_the_head_turns_its_inputs_into_the_logits(name, level):
    model = small_model(name, level=level, condition_channels=2)
    data = as_data(clouds(5), condition=randn(len(SIZES), 2))
    assert_equal(model.head(head_inputs(model, data)), model(data))


def test_joined_batches_keep_their_order_and_pad_old_sets_with_zeros(world):
    _, data, more = world
    new = more([4, 5], columns=6).train
    joined, places = Joined(new.schema, [new, data.train]), [70, 1, 66, 0]
    for found, place in zip(joined.batch(places).to_data_list(), places, strict=True):
        expected = new[place] if place < len(new) else data.train[place - len(new)]
        width = expected.x.size(1)
        assert torch.equal(found.x[:, :width], expected.x) and not found.x[:, width:].any()
        assert found.y == expected.y == joined.labels[place]
    assert few_samples(data.train, 3).labels.bincount().tolist() == [3] * 4


def test_without_old_samples_it_freezes_and_recalls_the_old_classes(world):
    old, data, more = world
    new = more([4])
    model, plain = grow_for(old, new.schema), grow_for(old, new.schema)
    start = copy.deepcopy(model.state_dict())
    with pytest.warns(DataWarning, match="only what is new trains"):
        fit_grown(model, old, new.train, epochs=30, **QUICK)
    blocks = growth_of(model).blocks
    for name, values in model.state_dict().items():
        assert ((values == start[name]) | is_new(values, blocks.get(name, []))).all()
    found = scores(model, new, data)
    assert found["old"] > 0.9 and found["new"] > 0.8
    with pyg_sets.grow.frozen(plain):  # Freezing alone lets the new class win.
        fit(plain, new.train, epochs=30, **QUICK)
    assert scores(plain, new, data)["old"] < 0.7


def test_the_defaults_keep_old_classes_on_one_sample_each(world):
    old, data, more = world
    new, few = more([4, 5], columns=6), few_samples(data.train, 1)
    before, model = copy.deepcopy(old), grow_for(old, new.schema)
    fit_grown(model, old, new.train, old_data=few, epochs=15, **QUICK)
    found = scores(model, new, data)
    assert found["old"] > 0.85 and found["new"] > 0.85
    assert_same_weights(old, before)


def test_head_only_leaves_the_body_as_it_is(world):
    old, _, more = world
    new = more([0, 1, 2, 3, 4])
    model = grow_for(old, new.schema)
    history = fit_grown(model, old, new.train, new.test, head_only=True, epochs=8, **QUICK).history
    assert_same_weights(model.local_mlp, old.local_mlp)
    assert_same_weights(model.global_mlp, old.global_mlp)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert old_and_new_scores(model, new.test)["all"] == history[-1]["val_accuracy"] > 0.9


@pytest.mark.parametrize("head_only", [False, True])
@pytest.mark.parametrize("exact", [False, True])
def test_with_ample_old_samples_the_loss_is_the_usual_one(exact, head_only, world):
    old, _, more = world
    new = few_samples(more([0, 1, 2, 3, 4]).train, 20)
    model, batch = grow_for(old, new.schema, exact=exact), new.batch(range(8))
    batch.y[batch.y == 4] -= 5 * exact
    # The teacher adds nothing straight after growth.
    with remembering(model, old, new, {}, head_only=head_only, distill=3) as (train, options):
        found = options["loss"](model, train.batch(range(8)))
    torch.testing.assert_close(found, task_loss(model, batch, label_smoothing=0.2))


def test_a_rare_class_needs_a_wider_margin_by_hand(world):
    old, _, more = world
    new = more([0, 4]).train
    model, batch = grow_for(old, new.schema), new.batch([0])
    for parameter in model.head[-1].parameters():
        torch.nn.init.zeros_(parameter)
    loss = GrownLoss(model, old, 0.2, 0, torch.tensor([0.25, 0.25, 0.25, 0.25, 1]))
    assert loss(model, batch).item() == pytest.approx(0.8 * math.log(8) + 0.2 * math.log(5))


def test_scores_before_training_are_the_old_models(world):
    old, data, more = world
    new = more([4], columns=6)
    found = scores(grow_for(old, new.schema, exact=True), new, data)
    accuracy = evaluate(old, data.test)["accuracy"]
    assert found == pytest.approx({"old": accuracy, "new": 0, "all": 0.8 * accuracy})


def test_refuses_and_says_why(world):
    old, data, more = world
    new = more([0, 1, 2, 3, 4], columns=6)
    model = grow_for(old, new.schema)
    for arguments, options, message in [
        ((old, old, data.train), {}, "has not grown"),
        ((model, model, new.train), {}, "grew from one with 5 inputs and 4 outputs"),
        ((model, old, data.train), {}, "differ in class_names"),
        ((model, old, [*new.train]), {}, "expected datasets from open_data"),
        ((model, old, new.train), {"head_only": True}, "could not learn"),
        ((model, old, new.train), {"loss": task_loss}, "a loss of your own"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fit_grown(*arguments, **options)
    with pytest.raises(ValueError, match="grow=True"):
        grow_for(model, data.schema)
