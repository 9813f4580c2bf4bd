"""The manual's code runs, its links lead somewhere, and its reference has every public name."""

import argparse
import importlib
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import pyg_sets
from pyg_sets import cli
from pyg_sets.datasets import download, generated
from pyg_sets.models import registry
from pyg_sets.training import train

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "datasets/README.md"]
WEDGE = "OFF\n4 2 0\n0 0 0\n1 0 0\n0 1 0\n0 0 {}\n3 0 1 2\n3 0 1 3\n"
NOT_OURS = ("pip", "pytest", "sphinx-build")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_table(path, header, rows):
    write(path, "\n".join([*header, *(",".join(map(str, row)) for row in rows)]))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A small stand-in for every file and run that the manual names."""
    home, random = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    old, new = ["scans", "old_data", "ModelNet40_points"], ["new_scans", "new_data"]
    for label, folders in {"cup": old, "vase": old, "bowl": new}.items():
        for name in "abc":
            text = "\n".join(" ".join(map(str, row)) for row in random.random((20, 3)))
            for folder in [*folders, "all_scans"]:
                write(home / folder / label / f"{name}.xyz", text)
    properties = "".join(f"property float {axis}\n" for axis in "xyz")
    header = f"ply\nformat ascii 1.0\nelement vertex 20\n{properties}end_header\n"
    write(home / "new_scan.ply", header + text)

    for label in range(40):
        for split in ("train", "test"):
            for root in ["datasets/ModelNet40/raw", *["Downloads/ModelNet10"] * (label < 10)]:
                write(home / root / f"{label}/{split}/a.off", WEDGE.format(1 + random.random()))
    shutil.make_archive(home / "Downloads/ModelNet10", "zip", home / "Downloads", "ModelNet10")
    parts = home / "datasets/ShapeNetPart"
    write(parts / "synsetoffset2category.txt", "Chair\t03001627\n")
    for split in ("train", "val", "test"):
        write(parts / f"03001627/{split}.txt", "0 0 0 0 0 1 12\n1 0 0 0 0 1 13\n")
        shapes = json.dumps([f"shape_data/03001627/{split}"])
        write(parts / f"train_test_split/shuffled_{split}_file_list.json", shapes)

    rows = [[i // 3 % 2, i // 3, i // 3 + 0.5, *random.random(3), i // 3 / 7] for i in range(24)]
    write_table(home / "musk1.csv", [], rows)
    write_table(home / "bags.csv", ["label,bag,mass,x,y"], [row[:5] for row in rows])
    write_table(home / "wider.csv", ["label,bag,mass,x,y,z,volume"], rows)
    write_table(home / "rows.csv", ["part,scan,mass,x,y,z,volume"], rows)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        quick = {"epochs": 1, "pictures": False, "progress": False}
        train("scans", out="trained/scans", **quick)
        train("bags.csv", out="trained/bags", set_column="bag", **quick)
        train("bags.csv", out="trained/mass", set_column="bag", label_column="mass", **quick)
    shutil.copytree(home / "trained/scans", home / "trained/old")
    return home


def use_trained(text, made):
    """Put a run in place if ``text`` reads it and the page has not made it."""
    for name in re.findall(r"(?<!--out )\bruns/(\w+)", text):
        if not Path("runs", name).exists() and (made / name).exists():
            shutil.copytree(made / name, Path("runs", name))


def run_command(arguments):
    """Run it for one epoch of small clouds; with several processes, only parse it."""
    given = cli._parser().parse_args(arguments)
    if getattr(given, "processes", None):
        return
    if given.command in ("train", "extend"):
        budget = "--minutes=1e-9" if given.minutes else "--epochs=1"
        arguments = [*arguments, budget, "--no-pictures", "--quiet"]
    if given.command == "train" and given.data in (None, "ModelNet40"):
        arguments = [*arguments, "--num-points=16"]
    assert cli.main(arguments) == 0, arguments


def parse_script(words, monkeypatch):
    """Run a script up to the end of its parser. The examples have tests of their own."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *args):
        parse(parser, *args)
        sys.exit(0)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.syspath_prepend(ROOT / "examples")
        if words[0] == "-m":
            patch.setattr(sys, "argv", words[1:])
            runpy.run_module(words[1], run_name="__main__")
        else:
            patch.setattr(sys, "argv", words)
            runpy.run_path(str(ROOT / words[0]), run_name="__main__")
    assert stop.value.code == 0, words


def run_shell(block, made, monkeypatch):
    for line in re.split(r"\n|&&", block.replace("\\\n", " ")):
        words = [w for w in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", w)]
        if not words or words[0] in NOT_OURS:
            continue
        if words[0] == "torchrun":
            cli._parser().parse_args(words[words.index("pyg_sets") + 1 :])
        elif words[:3] == ["python", "-m", "benchmarks.gpu"]:  # It would start the tests on a card.
            assert importlib.util.find_spec(words[2])
        elif words[0] == "python":
            parse_script(words[1:], monkeypatch)
        else:
            assert words[0] == "pyg-sets", line
            use_trained(line, made)
            run_command(words[1:])


def check_synopsis(block):
    for line in block.splitlines():
        program, command, *_ = line.split()
        known = {name for group in cli.COMMANDS[command].options.values() for name in group}
        assert program == "pyg-sets" and {*re.findall(r"--[a-z-]+", line)} <= known, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in files.iterdir():
        Path(path.name).symlink_to(path)
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))  # A page registers a model.
    monkeypatch.setattr(download, "_fetch", lambda url, _: pytest.fail(f"would download {url}"))
    monkeypatch.setattr(generated, "PER_CLASS", {"train": 3, "test": 1})
    monkeypatch.setenv("PYG_SETS_CACHE", str(files / ".cache"))
    text = page.read_text(encoding="utf-8")
    scope = {"__name__": "manual"}
    for language, block in re.findall(r"^```(.*)\n((?s:.*?))^```", text, flags=re.MULTILINE):
        if language == "python":
            use_trained(block, files / "trained")
            exec(compile(block, page.name, "exec"), scope)
        elif language == "sh":
            run_shell(block, files / "trained", monkeypatch)
        elif language == "":
            check_synopsis(block)
        else:
            assert language in ("{eval-rst}", "text"), f"nothing runs a block of {language}"
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_the_reference_has_every_public_name():
    """Building the site checks that each of them came out on the page."""
    listed = re.findall(r"automodule:: (\S+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    exporting = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in (ROOT / "pyg_sets").rglob("*.py")
        if "\n__all__ = " in path.read_text(encoding="utf-8")
    }
    reachable = {f"pyg_sets.{name}" for name in dir(pyg_sets) if name not in pyg_sets.__all__}
    assert set(listed) == exporting >= reachable
    for module in map(importlib.import_module, listed):
        for name in module.__all__:
            assert getattr(module, name).__doc__, f"{module.__name__}.{name} has no docstring"
