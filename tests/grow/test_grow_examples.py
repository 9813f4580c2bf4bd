"""A quick run of the two examples. docs/growing.md has the results of the full ones."""

import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch

from tests.training.samples import write_clouds


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setenv("PYG_SETS_CACHE", str(tmp_path / "cache"))
    threads = torch.get_num_threads()
    yield lambda name, *argv: import_module(name).main([*map(str, argv)])
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:there are no samples")
def test_grow_classes(run, tmp_path, capsys):
    new = write_clouds(tmp_path / "new")
    old = shutil.copytree(new, tmp_path / "old", ignore=shutil.ignore_patterns("rod"))
    picture = tmp_path / "growth.png"
    rows = run("grow_classes", old, new, "--epochs=2", "--old-samples=2", "--plot", picture)
    printed = capsys.readouterr().out
    assert len({row["method"] for row in rows}) == 8 and picture.stat().st_size
    for row in rows:
        assert row["all"] == pytest.approx((2 * row["old"] + row["new"]) / 3)
        assert row["method"] in printed and row["seconds"] > 0


def test_grow_inputs(run, tmp_path):
    scores = run("grow_inputs", write_clouds(tmp_path / "scans"), "--epochs=15")
    assert scores["straight after growth"] == scores["without the height"] > 1 / 3
