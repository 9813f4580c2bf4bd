"""The study's command on a tiny budget, and its page against the recorded results."""

import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.study import results
from benchmarks.study.__main__ import main
from benchmarks.study.contenders import MODELS, PARAMETERS, build, parameters
from benchmarks.study.plan import RATES, TASKS, Variant
from benchmarks.study.problems import PROBLEMS
from benchmarks.study.trial import trial
from pyg_sets.data import from_list

PAGE = Path(__file__).parents[2] / "docs" / "study.md"


def test_it_resumes_with_the_missing_runs_alone_and_repeats_them(tmp_path, capsys):
    path = tmp_path / "results.csv"
    argv = ["--results", str(path), "--budget", "0.005", "--tables", "optimisers"]

    def run():
        main([*argv, "--tasks", "maximum"])
        trained, table = capsys.readouterr().out.split("optimisers\n")
        return trained.count("maximum"), table

    trained, table = run()
    assert trained == 3 * 5  # Each optimiser has three rates on one seed, and two more seeds.
    assert run() == (0, table)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-2]))
    assert run() == (2, table)


@pytest.mark.parametrize(("task", "best"), [("outlines", RATES[2]), ("maximum", RATES[1])])
def test_the_rate_is_chosen_on_validation_data(task, best, tmp_path, monkeypatch):
    scores = dict(zip(RATES, [float("nan"), 1, 2], strict=True))
    monkeypatch.setattr(
        results, "trial", lambda _, __, lr, *rest: {"validation": scores[lr], "test": -scores[lr]}
    )
    assert results.Results(tmp_path / "results.csv").rate(task, Variant("simple")) == best


@pytest.mark.parametrize(("task", "model"), list(zip(TASKS, MODELS, strict=True)))
def test_every_task_and_model_runs(task, model):
    found = trial(task, Variant(model), 1e-3, seed=0, steps=2, sets=8)
    assert found["parameters"] == pytest.approx(PARAMETERS, rel=0.11)
    assert all(0 <= found[use] < 200 for use in ("validation", "test", "larger"))


def test_the_marked_object_leads_to_the_answer():
    (data,) = PROBLEMS["questions"].batches(1, 20, seed=0)
    for scene in data.to_data_list():
        (named,) = scene.pos[scene.x[:, 4] == 1]
        order = (scene.pos - named).norm(dim=1).argsort()
        assert scene.x[order[-1 if scene.x[0, 3] else 1], 1] == scene.y


def test_the_lstm_reads_order_but_no_padding():
    model, x = build("LSTM", 3, 2, level="set"), torch.randn(4, 3)
    assert parameters(model) == pytest.approx(PARAMETERS, rel=0.05)
    out = model(from_list([x, x.flip(0), torch.randn(9, 3)]))
    torch.testing.assert_close(out[:1], model(from_list([x])))
    assert not torch.allclose(out[0], out[1], atol=1e-4)


def test_the_page_shows_the_recorded_results(tmp_path):
    page = Path(shutil.copy(PAGE, tmp_path))
    page.write_text(PAGE.read_text("utf-8").replace("| `LSTM` |", "| stale |"), "utf-8")
    main(["--write", str(page)])
    assert page.read_text("utf-8") == PAGE.read_text("utf-8")
    assert (tmp_path / "images" / "study.png").stat().st_size > 10_000


def test_writing_trains_nothing_and_another_file_is_not_overwritten(tmp_path):
    path, page = tmp_path / "results.csv", shutil.copy(PAGE, tmp_path)
    with pytest.raises(ValueError, match="lacks the run"):
        main(["--results", str(path), "--write", str(page)])
    path.write_text("name,age\n")
    with pytest.raises(ValueError, match="is no file of this study"):
        main(["--results", str(path)])
