import dataclasses
import json

import numpy as np
import pytest
import torch
from torch_geometric.loader import DataLoader

from pyg_sets.datasets import Schema, generated, open_data
from pyg_sets.transforms import RandomPoints


@pytest.fixture(params=["classification", "regression", "element"])
def dataset(request):
    random = np.random.default_rng(0)
    bags = random.permutation(np.arange(8).repeat([1, 2, 600, 3, 1, 70, 5, 2]))
    columns = {name: random.normal(size=len(bags)) for name in "abc"}
    columns |= {"bag": bags, "colour": random.choice(["red", "blue"], len(bags))}
    columns["label"] = (
        random.integers(3, size=len(bags)) if request.param == "element" else bags % 3
    )
    options = {"task": request.param, "pos_columns": ["a", "b"], "test_fraction": 0}
    return open_data(columns, set_column="bag", **options).train


def assert_same(ours, theirs):
    assert sorted(ours.keys()) == sorted(theirs.keys())
    for key, value in theirs:
        assert ours[key].dtype == value.dtype and torch.equal(ours[key], value), key


@pytest.mark.parametrize("indices", [[0], [7, 2, 2, 5], [6, 7], list(range(8))])
def test_batch_is_what_pygs_loader_gives(dataset, indices):
    (expected,) = DataLoader(dataset[indices], batch_size=8)
    for source in (dataset, dataset.to("cpu")):
        batch = source.batch(torch.tensor(indices))
        assert_same(batch, expected)
        assert_same(batch[len(indices) - 1], dataset[indices[-1]])


def test_subsets_keep_names_and_sizes(dataset):
    shuffled, order = dataset.shuffle(return_perm=True)
    part = shuffled[2:6].to("cpu")[1:]
    assert part.names == [dataset.names[i] for i in order[3:6]]
    assert part.sizes.tolist() == [len(item.pos) for item in part]
    assert_same(part.batch([0, 2]), dataset.batch(order[[3, 5]]))
    assert len(dataset[:0]) == 0 and dataset[:0].names == []


def test_resident_batches_never_read_the_device(dataset):
    batch = dataset.to("meta").batch([2, 1])
    assert all(value.is_meta for _, value in batch) and len(batch.pos) == dataset.sizes[1:3].sum()


def test_changing_a_batch_leaves_the_data_alone(dataset):
    for source in (dataset, dataset.to("cpu")):
        for item in (source[0], source.batch([0])):
            item.pos += 5
        assert source[0].pos.abs().max() <= 1


def test_loader_workers_and_transforms(dataset):
    (batch,) = DataLoader(dataset, batch_size=8, num_workers=1)
    assert_same(dataset.batch(range(8)), batch)
    dataset.transform = RandomPoints(2)
    assert dataset.batch(range(8)).ptr[-1] == np.minimum(dataset.sizes, 2).sum()


def test_bad_indices(dataset):
    with pytest.raises(IndexError):
        dataset.batch([8])
    for indices in ([], [0.5], [[0]], [True]):
        with pytest.raises(ValueError, match="integer indices"):
            dataset.batch(indices)


def test_schema_survives_json(dataset):
    schema = dataset.schema
    assert Schema.from_dict(json.loads(json.dumps(schema.to_dict(), allow_nan=False))) == schema
    with pytest.raises(dataclasses.FrozenInstanceError):
        schema.kind = "bags"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "newer pyg_sets"),
        ({"kind": "graphs"}, "schema.kind must be one of"),
        ({"class_names": "ab"}, "schema.class_names must be tuple"),
        ({"class_names": ["a", "a"]}, "distinct"),
        ({"num_points": 10**12}, "num_points"),
        ({"num_points": True}, "must be int"),
        ({"pos_channels": 0}, "pos_channels"),
        ({"features": [{"column": "a", "mean": float("nan")}]}, "features.mean must be float"),
        ({"features": [{}]}, "incomplete"),
        ({"colour": 1}, "unknown entries"),
    ],
)
def test_a_damaged_schema_is_refused(change, cause):
    values = Schema("clouds", "classification", ("a", "b"), pos_channels=3).to_dict()
    with pytest.raises(ValueError, match=cause):
        Schema.from_dict(values | change)


def test_generated_shapes(monkeypatch):
    monkeypatch.setattr(generated, "PER_CLASS", {"train": 3, "test": 1})
    data = open_data()
    assert "generated" in data.name and data.train.labels.bincount().tolist() == [3] * 10
    assert set(data.train.sizes) == {generated.NUM_POINTS}
    torch.manual_seed(1)
    assert torch.equal(open_data(force_reload=True).test[0].pos, data.test[0].pos)
    assert not torch.equal(data.train[0].pos, data.test[0].pos)
    assert open_data(schema=data.schema).test.names == data.test.names


def test_fingerprints_are_the_same_in_every_release():
    rows = {
        "bag": [1, 1, 2, 2, 3, 3],
        "label": "a",
        "u": [0, 1, 1, 0, 0, 1],
        "v": [2, 4, 4, 2, 4, 2],
    }
    found = open_data(rows, set_column="bag", test_fraction=0).train.fingerprints().tolist()
    assert found == [81134687524705, 81134687524705, 61160778695446]


def bags(x):
    """A table of ``[sets, rows, columns]``."""
    columns = {f"c{i}": column.ravel() for i, column in enumerate(np.moveaxis(x, 2, 0))}
    return {"bag": np.arange(len(x)).repeat(x.shape[1]), "label": "a", **columns}


def test_sketches_are_the_same_in_every_release():
    x = np.arange(96.0).reshape(2, 16, 3) ** 2 % 11
    (size, waves), _ = open_data(bags(x), set_column="bag", test_fraction=0).train.sketches()
    assert size == 16 and waves[:4].tolist() == pytest.approx([26563, 2294, -5243, 13891], abs=1)


@pytest.mark.filterwarnings("ignore::pyg_sets.datasets.DataWarning")
@pytest.mark.parametrize(
    ("shape", "variety", "known"), [((20, 4), 1, True), ((50, 3), 0.01, True), ((1, 1), 1, False)]
)
def test_rounded_copies_are_known_and_no_new_set_is_taken_for_one(shape, variety, known):
    """Sets that differ little from one template, and sets of one number, lie close by nature."""
    random = np.random.default_rng(0)
    old, new = random.normal(size=shape) + variety * random.normal(size=(2, 200, *shape))
    schema = open_data(bags(old), set_column="bag", test_fraction=0).train.trained_schema()
    fresh = open_data(bags(new), schema=schema, set_column="bag")
    assert len(fresh.test) >= (200 if known else 180)  # Single numbers may share a fingerprint.
    if known:
        rounded = (old[::-1] / variety).round(2) * variety
        assert open_data(bags(rounded), schema=schema).test is None


@pytest.mark.filterwarnings("ignore::pyg_sets.datasets.DataWarning")
@pytest.mark.parametrize("family", ["stretched template", "shifted draws"])
def test_sets_that_vary_in_few_ways_are_not_taken_for_copies(family):
    random = np.random.default_rng(0)
    if family == "stretched template":
        factors = np.pad(
            random.uniform(0.3, 1, (2, 100, 1, 1)), [(0, 0)] * 3 + [(2, 0)], constant_values=1
        )
        old, new = random.normal(size=(200, 3)) * factors
    else:
        old, new = random.normal(random.normal(size=(2, 200, 1, 1)), 0.3, (2, 200, 100, 1))
    schema = open_data(bags(old), set_column="bag", test_fraction=0).train.trained_schema()
    assert len(open_data(bags(new), schema=schema, set_column="bag").test) >= 0.99 * len(new)
