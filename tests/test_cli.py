import csv
import inspect
import io
import json
import math
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest

import pyg_sets
from pyg_sets.cli import main, options
from pyg_sets.training import Recipe, recipe, runs
from tests.training.samples import SMALL_ARGUMENTS, write_bags, write_clouds

NAMES = ("=SUM(A1)", "-1", r"$\nonsense$, é")
QUICK = ["--no-pictures", "--epochs=1", *SMALL_ARGUMENTS]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with `scans`, and the `run` that was trained on them."""
    folder = tmp_path_factory.mktemp("command")
    write_clouds(folder / "scans", NAMES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYG_SETS_CACHE", str(folder / "cache"))
        arguments = [str(folder / "scans"), f"--out={folder / 'run'}", *SMALL_ARGUMENTS]
        assert main(["train", *arguments, "--epochs=10", "--batch-size=8", "--lr=0.02"]) == 0
    return folder


@pytest.fixture
def command(home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    monkeypatch.setenv("PYG_SETS_CACHE", str(home / "cache"))

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            found = main([*map(str, arguments)])
        except SystemExit as stop:
            found = stop.code
        captured = capsys.readouterr()
        assert found == status, captured.err
        return captured

    return run


def rows(text):
    return list(csv.reader(io.StringIO(text)))


def test_a_run_writes_its_files(home):
    assert {path.name for path in (home / "run").glob("[a-z]*")} == {
        *("model.safetensors", "checkpoint.pt", "run.json", "scores.json", "history.csv"),
        *("curves.png", "confusion.png", "clouds.png", "critical_points.png"),
    }
    assert len(rows((home / "run/history.csv").read_text())) == 11


def test_predict_on_raw_files_gives_what_evaluate_scored(command, home):
    scores = json.loads(command("evaluate", "run/model.safetensors", "scans", "--json").out)
    assert scores == {"split": "test", **json.loads((home / "run/scores.json").read_text())["test"]}
    assert scores["accuracy"] > 0.8
    assert f"accuracy {scores['accuracy']:#.4g}" in command("evaluate", "run", "scans").out

    right, loss, paths = 0, 0, sorted((home / "scans").glob("*/test/*"))
    for path in paths:
        head, row = rows(command("predict", "run", path, "--all-classes").out)
        name = path.parent.parent.name
        assert head[:3] == ["path", "class", "probability"] and row[0] == str(path)
        right += row[1].removeprefix("'") == name
        loss -= math.log(float(row[head.index(f"p({name})")]))
    assert right / len(paths) == scores["accuracy"]
    assert loss / len(paths) == pytest.approx(scores["loss"], rel=1e-5)


def test_names_stay_text_in_a_spreadsheet(command, home):
    shutil.copy(home / "scans" / NAMES[0] / "train/00.xyz", home / "@cmd.xyz")
    found = rows(command("predict", "run", "@cmd.xyz", "scans").out)
    assert len(found) == 1 + 1 + 33 and found[1][0] == "'@cmd.xyz"
    assert {row[1] for row in found[1:]} == {"'=SUM(A1)", "-1", NAMES[2]}


def test_embed_writes_a_file_but_not_over_one(command, home):
    arguments = ["embed", "run", "scans/-1/test", "--output=vectors.csv"]
    assert command(*arguments).out == ""
    _, *found = rows((home / "vectors.csv").read_text())
    expected = pyg_sets.training.embed(pyg_sets.load("run"), "scans/-1/test").values
    assert [[*map(float, row[1:])] for row in found] == [
        pytest.approx(v) for v in expected.tolist()
    ]
    assert "--overwrite" in command(*arguments, status=1).err
    command(*arguments, "--overwrite")


def test_bad_files_are_all_named_and_can_be_skipped(command, tmp_path):
    folder = write_clouds(tmp_path / "scans")
    (folder / "rod/train/cut.off").write_text("OFF\n8 6 0\n0 0 0\n")
    (folder / "disc/test/empty.xyz").touch()
    shutil.copy(folder / "rod/train/01.xyz", folder / "rod/test/copy.xyz")
    arguments = ["train", folder, f"--out={tmp_path / 'run'}", *QUICK]
    error = command(*arguments, status=1).err
    assert "cut.off" in error and "empty.xyz" in error and not (tmp_path / "run").exists()
    using = tmp_path / "run", folder
    for skipping in (arguments, ["evaluate", *using], ["predict", *using]):
        assert command(*skipping, "--skip-bad").err.count("warning: skipped") == 2

    report = command("inspect", folder).out
    assert "unreadable: 2" in report and "duplicates across splits: 1" in report
    facts = json.loads(command("inspect", folder, "--json", "--radii", 0.5).out)
    assert facts["splits"]["train"]["sets"] == 24 and facts["neighbours"][0]["radius"] == 0.5


@pytest.mark.parametrize(
    ("label", "head", "count"),
    [
        ("label", ["bag", "class", "probability"], 40),
        ("mass", ["bag", "mass"], 40),
        ("peak", ["bag", "element", "class", "probability"], 180),
    ],
)
def test_each_task_from_a_table(label, head, count, command, tmp_path):
    table, out = write_bags(tmp_path / "bags.csv"), tmp_path / "run"
    columns = ["--set-column=bag", f"--label-column={label}", "--features", "a", "b"]
    columns += ["--task=element"] * ("element" in head)
    command("train", table, *columns, f"--out={out}", "--no-pictures", "--epochs=1")
    found = rows(command("predict", out, table).out)
    assert found[0] == head and len(found) == 1 + count and found[1][0] == "b0"


@pytest.mark.parametrize("name", ["musk1.csv", "elephant.csv"])
def test_real_bags(name, command, shared_data, tmp_path):
    table = shared_data / "bags" / name
    columns = ["--label-column=1", "--set-column=2"]
    command("train", table, *columns, f"--out={tmp_path}", "--no-pictures", "--epochs=10")
    assert json.loads(command("evaluate", tmp_path, table, "--json").out)["roc_auc"] > 0.7


def test_without_data_it_trains_on_generated_shapes(command, monkeypatch, tmp_path):
    monkeypatch.setattr(runs, "DEMO_MINUTES", 0.002)
    monkeypatch.setattr(pyg_sets.datasets.generated, "PER_CLASS", {"train": 3, "test": 1})
    monkeypatch.setenv("PYG_SETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    printed = command("train", "--no-pictures")
    assert printed.err.startswith("generated shapes") and "Training pointnet2_lite" in printed.err
    assert command("evaluate", "runs/generated").out.splitlines()[0] in printed.out


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "required: COMMAND"),
        (["train", "--epochs=many"], 2, "invalid int value"),
        (["train", "--option=dropout"], 2, "NAME=VALUE"),
        (["train", "absent"], 1, "absent does not exist"),
        (["train", "scans", "--model=pointnut"], 1, "unknown model 'pointnut'"),
        (["train", "scans", "--option=width=3"], 1, "no option 'width'"),
        (["train", "scans", "--option=level=element"], 1, "the data decides level"),
        (["train", "scans", "--epochs=1", "--minutes=1"], 1, "not both"),
        (["train", "scans", "--out=run"], 1, "already has a run"),
        (["train", "scans", "--out=run/run.json"], 1, "is a file"),
        (
            ["train", "scans", "--out=wild", "--lr=1e30", "--quiet", *QUICK, "--batch-size=4"],
            1,
            "diverged",
        ),
        (["evaluate", "scans", "scans"], 1, "no model file"),
        (["evaluate", "run/checkpoint.pt", "scans"], 1, "not a model file"),
        (["predict", "run", "absent.xyz"], 1, "absent.xyz"),
        (["predict", "run", "scans", "--batch-size=0"], 1, "batch_size must be"),
    ],
)
def test_an_error_is_one_line(arguments, status, cause, command):
    printed = command(*arguments, status=status)
    assert printed.out == "" and len(printed.err.splitlines()) == 1 and cause in printed.err


def test_ctrl_c_says_how_to_go_on(command, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(runs, "fit", interrupt)
    assert "--resume" in command("train", "scans", "--out=stopped", status=130).err


def test_help_states_the_defaults_that_the_library_has():
    defaults = {field.name: getattr(Recipe(), field.name) for field in fields(Recipe)}
    parameters = inspect.signature(pyg_sets.datasets.open_data).parameters
    defaults |= {name: parameter.default for name, parameter in parameters.items()}
    defaults |= {"lr": recipe.DEFAULT_LR, "weight_decay": recipe.DEFAULT_DECAY}
    helps = options.RECIPE | options.PREPARATION
    for name in ("epochs", "batch_size", "lr", "weight_decay", "label_smoothing", "test_fraction"):
        assert f"default: {defaults[name]:g}" in helps[f"--{name.replace('_', '-')}"]["help"]


def test_help_loads_no_torch():
    code = (
        "import sys, pyg_sets.cli as c\ntry: c.main(['train', '-h'])\nfinally: print(*sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "--minutes" in printed and "torch" not in printed.split()
