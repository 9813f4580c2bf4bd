"""A quick run of each example. docs/examples.md has the results of the full ones."""

import json
import math
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SETS, GRAPHS = "--train-sets 64 --test-sets 20", "--train-graphs 32 --test-graphs 20"
QUICK = {
    "outlines": SETS,
    "maximum": SETS,
    "clustering": "--train-sets 16 --test-sets 4",
    "odd_one_out": SETS,
    "relational": SETS,
    "statistician": "--train-sets 16 --test-sets 8",
    "few_shot": "--test-episodes 4",
    "gnn": GRAPHS,
    "graph_as_set": GRAPHS,
}


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("PYG_SETS_CACHE", str(tmp_path / "cache"))
    return lambda name, *argv: import_module(name).main([*map(str, argv)])


@pytest.mark.parametrize("name", QUICK)
def test_learns_and_prints_its_result_beside_a_baseline(name, run, capsys):
    results = run(name, "--steps", 20, *QUICK[name].split())
    printed = capsys.readouterr().out
    losses = np.array(re.findall(r"loss (\S+)", printed), float).reshape(-1, 5)
    assert len(losses) and (losses[:, -1] < losses[:, 0]).all()
    assert any(key.startswith("baseline: ") for key in results)
    for key, value in results.items():
        assert math.isfinite(value) and re.search(rf"{key} +{value:.3f}\n", printed)


def test_musk(run, tmp_path, capsys):
    random = np.random.default_rng(0)
    bags = np.arange(12).repeat(3)
    x = random.normal(500, 20, (36, 6))
    x[::3] += 200 * (bags[::3, None] % 2)  # One instance of each positive bag stands out.
    np.savetxt(tmp_path / "bags.csv", np.column_stack([bags % 2, bags, x]), "%d", ",")
    results = run("musk", tmp_path / "bags.csv", "--folds", 2, "--repeats", 2, "--epochs", 20)
    assert results == {"attention_mil": 1, "baseline: commonest class": 0.5}
    assert "each repeat: [1. 1.]" in capsys.readouterr().out
    options = "--folds", 2, "--repeats", 1, "--epochs", 1, "--widths", 8, "--validate"
    run("musk", tmp_path / "bags.csv", *options)
    assert capsys.readouterr().out.count("on 2 bags") == 2  # A quarter of the 6 training bags.


def test_part_segmentation(run, tmp_path):
    """Mugs whose handle is a quarter of the points, to the right of the body."""
    random, mugs, lists = np.random.default_rng(0), tmp_path / "03797390", "train_test_split"
    handle = np.arange(40) < 10
    for folder in (mugs / "points", mugs / "points_label", tmp_path / lists):
        folder.mkdir(parents=True)
    (tmp_path / "synsetoffset2category.txt").write_text("Mug\t03797390\n")
    for split in ("train", "val", "test"):
        pos = random.normal(0, 0.1, (40, 3)) + np.outer(handle, [1, 0, 0])
        np.savetxt(mugs / "points" / f"{split}.pts", pos)
        np.savetxt(mugs / "points_label" / f"{split}.seg", 2 - handle, "%d")
        listing = tmp_path / lists / f"shuffled_{split}_file_list.json"
        listing.write_text(json.dumps([f"shape_data/03797390/{split}"]))
    results = run("part_segmentation", tmp_path, "--epochs", 150)
    assert results == {"pointnet2_lite": 1, "baseline: commonest part": (0.75 + 0) / 2}


def test_a_seed_repeats_a_run_and_validation_data_is_other_data(run):
    options = "maximum", "--steps", 2, *SETS.split()
    first = run(*options)
    assert run(*options) == pytest.approx(first)
    assert run(*options, "--validate") != pytest.approx(first)
    assert run(*options, "--seed", 1) != pytest.approx(first)


def test_a_count_under_one_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("outlines", "--steps", 0)
    assert "--steps: expected 1 or more, got 0" in capsys.readouterr().err
