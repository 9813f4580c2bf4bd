"""``pyg-sets extend`` on folders of clouds and on tables."""

import json
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import pyg_sets
from pyg_sets.cli import main
from pyg_sets.grow import masked_classes
from pyg_sets.training import evaluate, predict, schema_of, train_grown
from tests.training.samples import assert_same_weights, write_clouds

WIDTHS = [f"--option={part}_channels=[64]" for part in ("local", "global", "head")]
RECIPE = ["--no-pictures", "--quiet", "--batch-size=8", "--lr=0.02"]


def write_table(path, labels, columns, seed):
    """``a`` tells oak from pine. Only ``c`` shows an ash, and it alone decides the ``age``."""
    random, lines = np.random.default_rng(seed), [",".join(["plot", *columns])]
    for plot in range(24 * len(labels)):
        label, shift = labels[plot % len(labels)], random.normal()
        for a, b, c in random.normal(0, 0.2, (3, 3)):
            cells = {
                "label": label,
                "a": a + shift / 4 + 3 * (label == "pine"),
                "b": b,
                "c": c + shift / 4 + 3 * (label == "ash"),
                "soil": "clay" if label == "ash" else ("sand", "loam")[plot // 6 % 2],
                "height": 20 + shift + 12 * (label == "pine"),
                "age": 100 + 10 * shift + 120 * (label == "ash"),
            }
            lines.append(",".join([f"{path.stem}{plot}", *(str(cells[name]) for name in columns)]))
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`run` knows the discs and walls of `old`; `new` has rods, and `all` has the three."""
    folder = tmp_path_factory.mktemp("extend")
    write_clouds(folder / "all")
    for name, part in {"rod": "new", "disc": "old", "wall": "old"}.items():
        shutil.copytree(folder / "all" / name, folder / part / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYG_SETS_CACHE", str(folder / "cache"))
        arguments = [str(folder / "old"), f"--out={folder / 'run'}", *WIDTHS, *RECIPE]
        arguments.append("--model=pointnet_vanilla")
        assert main(["train", *arguments, "--epochs=20"]) == 0
        yield folder


@pytest.fixture
def command(home, monkeypatch, capsys, tmp_path):
    """Runs a subcommand whose folder is `tmp_path / out`."""
    monkeypatch.chdir(home)

    def run(name, *arguments, out="grown", status=0):
        capsys.readouterr()
        found = main([name, *RECIPE, f"--out={tmp_path / out}", *map(str, arguments)])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


def grown(folder):
    report = json.loads((folder / "grown/growth.json").read_text())
    return pyg_sets.load(folder / "grown"), report


@pytest.mark.parametrize(
    "data", ["all", "all --head-only --hidden=4", "new --old-data=old --old-samples=3"]
)
def test_clouds_gain_a_class_after_the_old_ones(data, command, home, tmp_path):
    before = (home / "run/model.safetensors").read_bytes()
    printed = command("extend", "run", *data.split(), "--epochs=20")
    model, report = grown(tmp_path)
    assert schema_of(model).class_names == ("disc", "wall", "rod") and not masked_classes(model)
    assert report["before"] == {"old": 1, "new": 0, "all": 6 / 9}
    assert report["after"]["new"] == 1 and report["after"]["old"] > 0.8
    assert "new classes: rod" in printed.out and printed.err == ""
    assert ["new", "classes", "0.000", "1.000"] in map(str.split, printed.out.splitlines())
    assert predict(model, "new/rod/test").classes == ["rod"] * 3
    assert (home / "run/model.safetensors").read_bytes() == before


def test_without_old_data_the_old_classes_are_not_forgotten(command, tmp_path):
    printed = command("extend", "run", "new", "--epochs=100")
    model, report = grown(tmp_path)
    assert "no samples of 'disc', 'wall'" in printed.err and "not scored" in printed.out
    assert report["after"] == {"old": None, "new": 1, "all": 1}
    assert evaluate(model, "old")["accuracy"] > 0.8


def test_clouds_gain_normals_and_old_files_still_read(command, home, tmp_path):
    for path in (home / "old").rglob("*.xyz"):
        target, pos = tmp_path / "normals" / path.relative_to(home / "old"), np.loadtxt(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(target, np.hstack([pos, np.tile([0, 0, 1], (len(pos), 1))]))
    command("extend", "run", tmp_path / "normals", "--freeze", "--epochs=2")
    model, report = grown(tmp_path)
    assert (report["inputs"], report["outputs"]) == (["nx", "ny", "nz"], [])
    expected = predict(pyg_sets.load("run"), "old").values
    torch.testing.assert_close(predict(model, "old").values, expected)
    assert not torch.allclose(predict(model, tmp_path / "normals").values, expected)


def test_a_table_gains_columns_categories_and_classes_by_name(command, tmp_path):
    old = write_table(tmp_path / "old.csv", ["oak", "pine"], ["label", "a", "soil", "b"], 0)
    columns = ["c", "soil", "b", "label", "a"]
    new = write_table(tmp_path / "new.csv", ["ash", "oak", "pine"], columns, 1)
    command("train", old, "--set-column=plot", "--epochs=3", "--lr=0.002", out="first")
    command("extend", tmp_path / "first", new, "--old-data", old, "--epochs=15", "--lr=0.01")
    model, report = grown(tmp_path)
    known, schema = schema_of(pyg_sets.load(tmp_path / "first")), schema_of(model)
    assert schema.class_names == ("oak", "pine", "ash")
    assert schema.features[:-2] == known.features
    assert report["inputs"] == list(schema.feature_names[-2:]) == ["c", "soil=clay"]
    assert (report["before"]["new"], report["after"]["all"]) == (0, 1)
    assert predict(model, old).classes == ["oak", "pine"] * 24

    # A column that came only with the ashes must not turn later oaks and pines into ashes.
    ashes = write_table(tmp_path / "ashes.csv", ["ash"], columns, 2)
    options = "--old-data", old, "--epochs=15", "--lr=0.01"
    printed = command("extend", tmp_path / "first", ashes, *options, out="safe")
    assert "left out column 'c'" in printed.err
    assert predict(pyg_sets.load(tmp_path / "safe"), new).classes == ["ash", "oak", "pine"] * 24


def test_a_table_gains_a_target_and_old_data_adds_no_column(command, tmp_path):
    old = write_table(tmp_path / "old.csv", ["oak", "pine"], ["height", "a", "b"], 0)
    new = write_table(tmp_path / "new.csv", ["ash", "oak"], ["age", "c", "height", "a"], 1)
    first = "--set-column=plot", "--label-column=height", "--features=a", "--task=regression"
    command("train", old, *first, "--epochs=10", "--lr=0.002", out="first")
    arguments = new, "--old-data", old, "--label-column=age", "--epochs=20", "--lr=0.01"
    assert "test rmse" in command("extend", tmp_path / "first", *arguments).out
    model, report = grown(tmp_path)
    assert (report["inputs"], report["outputs"]) == (["c"], ["age"])
    assert schema_of(model).target_names == ("height", "age")
    assert report["before"]["new"] > 50 and report["after"]["new"] < 20
    assert report["after"]["old"] < 2


def test_elements_gain_a_class(command, tmp_path):
    old = write_table(tmp_path / "old.csv", ["oak", "pine"], ["label", "a", "c"], 0)
    new = write_table(tmp_path / "new.csv", ["ash"], ["label", "a", "c"], 1)
    first = "--set-column=plot", "--task=element", "--epochs=3", "--lr=0.002"
    command("train", old, *first, out="first")
    arguments = "extend", tmp_path / "first", new, "--epochs=10"
    assert "labels elements" in command(*arguments, "--head-only", status=1).err
    command(*arguments, "--old-data", old, "--lr=0.002")
    assert grown(tmp_path)[1]["after"] == {"old": 1, "new": 1, "all": 1}


@pytest.mark.parametrize(
    "options", [{}, {"old_data": "old", "old_samples": 1}, {"old_data": "old", "head_only": True}]
)
@pytest.mark.filterwarnings("ignore:there are no samples")
def test_a_resumed_run_ends_where_an_unbroken_one_does(options, command, tmp_path):
    def stop(trainer, _):
        if trainer.current_epoch == 1:
            raise KeyboardInterrupt

    options = dict(options, epochs=3, batch_size=8, lr=0.02, pictures=False, progress=False)
    whole = train_grown("run", "new", out=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        stopper = LambdaCallback(on_train_epoch_start=stop)
        train_grown("run", "new", out=tmp_path / "grown", callbacks=[stopper], **options)
    changed = command("extend", "run", "new", "--resume", "--distill=2", status=1)
    assert "has distill None" in changed.err
    other = command("extend", tmp_path / "whole", "new", "--resume", status=1)
    assert "old_model_checksum" in other.err
    command("extend", "run", "new", "--resume")
    model, report = grown(tmp_path)
    assert_same_weights(model, whole.model)
    assert report == whole.report


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run old", "nothing to add"),
        ("run all --old-samples=2", "--old-data, which was not given"),
        ("run new --old-data=old --old-samples=0", "1 or more"),
        ("run all --distill=-1", "distill must be"),
        ("run all --hidden=-1", "hidden must be"),
        ("run all --head-only --rotate=10", "cannot rotate"),
        ("run all --out=run --overwrite", "holds the model that is to grow"),
        ("all all", "no model file"),
    ],
)
def test_an_error_names_its_cause_and_writes_nothing(arguments, cause, command, tmp_path):
    printed = command("extend", *arguments.split(), status=1)
    assert cause in printed.err and len(printed.err.splitlines()) == 1
    assert not (tmp_path / "grown").exists()
