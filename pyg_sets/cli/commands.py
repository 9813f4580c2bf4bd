"""The subcommands. Each imports what it needs as it runs, so that help is answered at once."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO

import pyg_sets
from pyg_sets.cli import options, reports
from pyg_sets.cli.options import Options

Arguments = dict[str, Any]
"""The options that were given, by their names in the library."""


class Command(NamedTuple):
    """A subcommand: what it does, the function that does it, and its options under headings."""

    summary: str
    run: Callable[[Arguments], None]
    options: dict[str, Options]


def _train(args: Arguments) -> None:
    if "model_options" in args:
        args["model_options"] = dict(args["model_options"])
    _run(pyg_sets.training.train, args, reports.run_lines)


def _extend(args: Arguments) -> None:
    _run(pyg_sets.training.train_grown, args, reports.growth_lines)


def _evaluate(args: Arguments) -> None:
    as_json, model = args.pop("json", False), _load(args)
    scores = pyg_sets.training.evaluate(model, **args)
    if as_json:
        print(json.dumps(scores))
        return
    print(reports.score_line(scores["split"], scores))
    for name, accuracy in scores.get("class_accuracy", {}).items():
        print(f"  {accuracy:.4f}  {name}")


def _predict(args: Arguments) -> None:
    all_classes, model, paths = args.pop("all_classes", False), _load(args), args.pop("paths")
    with _output(args) as file:
        pyg_sets.training.predict(model, paths, **args).write_csv(file, all_classes=all_classes)


def _embed(args: Arguments) -> None:
    model, paths = _load(args), args.pop("paths")
    with _output(args) as file:
        pyg_sets.training.embed(model, paths, **args).write_csv(file)


def _inspect(args: Arguments) -> None:
    as_json, source = args.pop("json", False), args.pop("data", None)
    args["seed"] = args.pop("split_seed", 0)
    facts = pyg_sets.datasets.inspect_data(source, **args)
    print(json.dumps(facts) if as_json else "\n".join(reports.fact_lines(facts)))


def _models(args: Arguments) -> None:
    print("\n".join(pyg_sets.list_models()))


COMMANDS = {
    "train": Command(
        "train a model, score it, and write it to a folder with pictures",
        _train,
        {
            "what to train": options.SOURCE | options.ARCHITECTURE,
            "the run": options.RUN,
            "the recipe": options.RECIPE,
            "the data": options.PREPARATION,
        },
    ),
    "extend": Command(
        "grow a trained model by the new classes and columns of some data, and train it",
        _extend,
        {
            "what to grow": options.MODEL_FILE | options.GROWTH,
            "the run": options.RUN,
            "the recipe": options.RECIPE,
            "the data": options.LABELLED | options.COLUMNS | options.NEW_NORMALS,
        },
    ),
    "evaluate": Command(
        "score a model on labelled data",
        _evaluate,
        {
            "what to score": {
                **options.MODEL_FILE,
                **options.SOURCE,
                "--split": options.choice("default: test, or else val", "train", "val", "test"),
                **options.JSON,
                **options.INFERENCE,
            },
            "the data": options.LABELLED,
        },
    ),
    "predict": Command(
        "write a model's answers for files or tables as CSV",
        _predict,
        {
            "what to predict": options.MODEL_FILE | options.INPUTS | options.INFERENCE,
            "the output": {
                **options.OUTPUT,
                "--all-classes": options.flag("add the probability of every class"),
            },
            "the data": options.READING,
        },
    ),
    "embed": Command(
        "write one vector for each set as CSV",
        _embed,
        {
            "what to embed": options.MODEL_FILE | options.INPUTS | options.INFERENCE,
            "the output": options.OUTPUT,
            "the data": options.READING,
        },
    ),
    "inspect": Command(
        "report counts, sizes, unreadable files and duplicates across splits",
        _inspect,
        {
            "what to inspect": {
                **options.SOURCE,
                "--radii": options.value("R", "count the points in such balls", float, nargs="+"),
                **options.JSON,
            },
            "the data": options.PREPARATION,
        },
    ),
    "models": Command("list the models", _models, {}),
}


def _run(start: Callable[..., Any], args: Arguments, lines: Callable[[Any], Iterator[str]]) -> None:
    from pyg_sets.storage import MODEL_FILE
    from pyg_sets.training.devices import is_first_process

    if "precision" in args:
        args["trainer_options"] = {"precision": args.pop("precision")}
    run = start(**args)
    if is_first_process():
        print(*lines(run), f"Saved {run.folder / MODEL_FILE}", sep="\n")


def _load(args: Arguments) -> Any:
    from pyg_sets.training.devices import pick_device

    return pyg_sets.load(args.pop("model"), device=pick_device(args.pop("device", "auto")))


@contextmanager
def _output(args: Arguments) -> Iterator[TextIO]:
    from pyg_sets.storage import atomic_write

    path, overwrite = args.pop("output", None), args.pop("overwrite", False)
    if path is None:
        yield sys.stdout
        return
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists: choose another --output, or add --overwrite")
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        yield file
