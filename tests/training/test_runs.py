import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

import pyg_sets
from pyg_sets.datasets import DataWarning, open_data
from pyg_sets.training import embed, evaluate, fit, predict, schema_of, train
from tests.training.samples import AXES, SMALL, assert_same_weights, write_bags, write_clouds

QUICK = {"pictures": False, "progress": False}
TINY = {"model": "pointnet_vanilla", "model_options": SMALL, "epochs": 1, **QUICK}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYG_SETS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    return write_clouds(tmp_path / "scans")


@pytest.mark.parametrize(
    ("normalize", "name"), [(None, "pointnet2_lite"), ("none", "pointnet_vanilla")]
)
def test_the_default_model_has_radii_only_for_clouds_of_a_known_scale(normalize, name, folder):
    options = {} if normalize is None else {"normalize": normalize}
    assert train(folder, epochs=1, **options, **QUICK).model.name == name


@pytest.mark.parametrize(("size", "axes"), [(1100, "ab"), (10, "abcd")])
def test_the_default_model_reads_every_feature_value_and_many_coordinates(size, axes):
    columns = dict(zip("abcd", np.random.default_rng(0).normal(size=(4, 6 * size)), strict=True))
    table = {"set": np.arange(6).repeat(size), "label": np.tile([*"uv"], 3).repeat(size), **columns}
    options = {"set_column": "set", "label_column": "label", "pos_columns": [*axes]}
    assert train(table, epochs=1, **options, **QUICK).model.name == "pointnet_vanilla"


def pictures(run):
    return sorted(path.stem for path in run.folder.glob("*.png"))


def test_bags_get_attention_and_are_predicted_as_they_were_scored(tmp_path):
    table = write_bags(tmp_path / "bags.csv")
    run = train(table, set_column="bag", label_column="label", features=["a", "b"], epochs=30)
    assert run.model.name == "attention_mil"
    assert run.scores["test"]["accuracy"] == run.scores["test"]["roc_auc"] == 1
    assert json.loads((run.folder / "scores.json").read_text()) == run.scores
    assert pictures(run) == ["attention", "confusion", "curves"]
    model = pyg_sets.load(run.folder)
    assert evaluate(model, table) == {"split": "test", **run.scores["test"]}
    raw, scored = predict(model, table), predict(model, run.data.test)
    rows = [raw.names.index(name) for name in scored.names]
    torch.testing.assert_close(raw.values[rows], scored.values)


def test_regression_is_in_the_units_of_the_data(tmp_path):
    table = write_bags(tmp_path / "bags.csv")
    columns = {"set_column": "bag", "label_column": "mass", "features": ["a"]}
    run = train(table, "simple", epochs=30, progress=False, **columns)
    assert run.scores["test"]["r2"] > 0.95 and 0.1 < run.scores["test"]["rmse"] < 10
    found = predict(run.model, table)
    assert found.columns == ["mass"] and (abs(found.values - 1050) < 80).all()
    assert pictures(run) == ["curves", "regression"]


def test_labels_per_element(tmp_path):
    table = write_bags(tmp_path / "bags.csv")
    columns = {"set_column": "bag", "label_column": "peak", "pos_columns": ["a", "b"]}
    run = train(
        table, "simple", task="element", epochs=30, features=[], normalize="none", **columns
    )
    assert run.scores["test"]["miou"] > 0.9
    found = predict(run.model, table)
    assert found.sizes[:2] == [3, 4]
    assert found.classes[:7] == ["low"] * 3 + ["high"] + ["low"] * 3
    assert embed(run.model, table).values.shape == (40, 256)
    assert pictures(run) == ["clouds", "confusion", "critical_points", "curves"]


def test_no_picture_of_critical_points_where_all_are(folder):
    run = train(folder, "simple", model_options={"reduce": "mean"}, epochs=1, progress=False)
    assert pictures(run) == ["clouds", "confusion", "curves"]


def test_parts_are_predicted_within_their_category(tmp_path):
    root, random = tmp_path / "parts", np.random.default_rng(0)
    (root / "train_test_split").mkdir(parents=True)
    (root / "synsetoffset2category.txt").write_text("Airplane\t02691156\nMug\t03797390\n")
    for split in ("train", "val", "test"):
        shapes = {f"02691156/{split}1": (0, 2), f"02691156/{split}2": (0, 4)}
        shapes[f"03797390/{split}"] = (36, 38)
        for shape, parts in shapes.items():
            (root / shape).parent.mkdir(exist_ok=True)
            table = np.c_[random.normal(size=(20, 6)), random.integers(*parts, size=20)]
            np.savetxt(root / f"{shape}.txt", table)
        listing = json.dumps([f"shape_data/{shape}" for shape in shapes])
        (root / f"train_test_split/shuffled_{split}_file_list.json").write_text(listing)
    run = train(root, **TINY)
    model, schema, some = run.model, run.data.schema, run.data.test
    found, ious = predict(model, some), []
    for item, rows in zip(some, found.values.argmax(1).split(found.sizes), strict=True):
        parts = schema.condition_classes[item.condition.argmax()]
        assert set(rows.tolist()) <= set(parts)
        both = [((rows == p) & (item.y == p)).sum() for p in parts]
        either = [((rows == p) | (item.y == p)).sum() for p in parts]
        ious.append(np.mean([b / e if e else 1 for b, e in zip(both, either, strict=True)]))
    scores = evaluate(model, some)
    assert scores["instance_miou"] == pytest.approx(np.mean(ious))
    assert scores["category_miou"] == pytest.approx((np.mean(ious[:2]) + ious[2]) / 2)


def test_data_prepared_in_another_way_is_refused(folder):
    model = train(folder, **TINY).model
    with pytest.raises(ValueError, match="differ in normalize"):
        evaluate(model, open_data(folder, normalize="none").test)
    with pytest.raises(ValueError, match="no val split"):
        evaluate(model, folder, split="val")


@pytest.mark.filterwarnings("error::pyg_sets.datasets.DataWarning")
@pytest.mark.parametrize(("split", "decimals"), [(True, 9), (False, 9), (False, 1)])
def test_copies_of_training_files_are_not_scored_as_new(split, decimals, folder, tmp_path):
    def copies(name, paths, inner=""):
        for i, path in enumerate(map(Path, paths)):
            label = next(part for part in path.parts if part in AXES)
            (tmp_path / name / label / inner).mkdir(parents=True, exist_ok=True)
            points = np.loadtxt(path)[::-1].round(decimals)
            np.save(tmp_path / name / label / inner / f"{name}{i}.npy", points)
        return tmp_path / name

    if not split:
        for path in [*folder.glob("*/*/*")]:
            path.rename(path.parent.with_name(path.parent.name + path.name))
    run = train(folder, **TINY)
    model, known, held = pyg_sets.load(run.folder), run.data.train.names, run.data.test.names
    with pytest.warns(DataWarning, match=f"{len(known)} of its 33 sets are copies"):
        scores = evaluate(model, copies("all", known + held))
    assert scores["confusion"] == run.scores["test"]["confusion"]
    with pytest.warns(DataWarning), pytest.raises(ValueError, match="no test or val split"):
        evaluate(model, copies("one", known[:1]))
    with pytest.warns(DataWarning, match="2 of its 3 test sets are copies.*flatters"):
        assert evaluate(model, copies("said", known[:2] + held[:1], "test"))["sets"] == 3
    assert evaluate(model, copies("held", held))["sets"] == len(held)

    fit(model, open_data(tmp_path / "held", schema=schema_of(model)).test, epochs=1, progress=False)
    with pytest.warns(DataWarning, match="33 of its 33"):
        assert open_data(tmp_path / "all", schema=schema_of(model)).test is None


def test_sets_of_categories_are_told_apart_under_the_same_ids():
    def baskets(*items):
        return {"id": [1, 1, 2, 2, 3, 3, 4, 4], "label": [*"aabbaabb"], "item": [*"".join(items)]}

    options = {"set_column": "id", "test_fraction": 0, "epochs": 1, **QUICK}
    model = train(baskets("pq", "rs", "pr", "qs"), "simple", **options).model
    with pytest.warns(DataWarning, match="1 of its 4 sets are copies"):
        assert evaluate(model, baskets("ps", "qr", "pp", "sr"))["sets"] == 3


def test_default_folders_are_numbered_and_the_seed_fixes_the_weights(folder):
    first, second = train(folder, **TINY), train(folder, **TINY)
    name = "runs/scans-pointnet_vanilla"
    assert [run.folder.as_posix() for run in (first, second)] == [name, f"{name}-2"]
    assert_same_weights(first.model, second.model)
    assert train(folder, TINY["model"], resume=True, **QUICK).folder == second.folder


def test_a_run_is_replaced_only_when_asked_and_only_by_one_that_can_start(folder, tmp_path):
    out = train(folder, out="run", **TINY).folder
    (out / "notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(FileExistsError, match=r"--resume.*--overwrite"):
        train(folder, out=out, **TINY)
    with pytest.raises(ValueError, match="with seed 0, not 3"):
        train(out=out, resume=True, seed=3, **QUICK)
    with pytest.raises(FileNotFoundError):
        train(tmp_path / "absent", out=out, overwrite=True, **TINY)
    with pytest.raises(ValueError, match="device must be"):
        train(folder, out=out, overwrite=True, device="gpu", **TINY)
    with FileLock(out / ".lock"), pytest.raises(FileExistsError, match="another run is writing"):
        train(folder, out=out, overwrite=True, **TINY)
    assert {path.name: path.read_bytes() for path in out.iterdir()} | {".lock": b""} == before | {
        ".lock": b""
    }

    train(folder, out=out, overwrite=True, seed=3, **TINY)
    assert (out / "model.safetensors").read_bytes() != before["model.safetensors"]
    assert (out / "notes.txt").read_text() == "mine"
    (out / "checkpoint.pt").unlink()
    with pytest.raises(FileExistsError, match=r"no checkpoint\.pt to resume from"):
        train(out=out, resume=True)


def test_resuming_needs_only_the_folder_and_notices_other_data(folder, tmp_path, monkeypatch):
    run = train("scans", out="run", rotate=30, val_fraction=0.25, **TINY)
    monkeypatch.chdir(folder)
    again = train(out=tmp_path / "run", resume=True, **QUICK)
    assert_same_weights(again.model, run.model)
    assert again.scores == run.scores and again.history == run.history
    (folder / "rod/train/01.xyz").unlink()
    with pytest.raises(ValueError, match="belongs to a run with data"):
        train(out=tmp_path / "run", resume=True, **QUICK)


def test_a_table_in_memory_has_to_be_given_again():
    rows = {"bag": [1, 1, 2, 3], "label": ["a", "a", "b", "b"], "size": [0.5, 1.0, 3.0, 2.0]}
    run = train(rows, "simple", out="run", set_column="bag", test_fraction=0, epochs=1, **QUICK)
    assert list(run.scores) == ["train"]
    with pytest.raises(ValueError, match="pass that data again"):
        train(out="run", resume=True)
    with pytest.raises(ValueError, match="needs coordinates"):
        train(rows, "pointnet2_ssg", set_column="bag")
    with pytest.raises(ValueError, match="two classes to tell apart, got only 'a'"):
        train(rows | {"label": "a"}, set_column="bag")


def test_the_modelnet_example(shared_data, request, capsys):
    example = runpy.run_path(request.config.rootpath / "examples/train_modelnet.py")
    example["main"]([f"--source={shared_data / 'ModelNet10'}", "--model=simple", "--minutes=0.002"])
    model = pyg_sets.load("runs/modelnet.safetensors")
    assert schema_of(model).class_names[:2] == ("bathtub", "bed")
    assert "on 100 test clouds" in capsys.readouterr().out
