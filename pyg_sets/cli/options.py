"""The options that subcommands share, as arguments for ``add_argument``.

An option's name is that of the library's keyword. None has a default here: the library has them.
"""

import argparse
import json
from typing import Any

Options = dict[str, dict[str, Any]]


def value(metavar: str, text: str, kind: Any = str, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": text, "type": kind, **more}


def flag(text: str, action: Any = "store_true", **more: Any) -> dict[str, Any]:
    return {"help": text, "action": action, **more}


def choice(text: str, *choices: str) -> dict[str, Any]:
    return {"help": text, "choices": choices}


def _named_value(text: str) -> tuple[str, Any]:
    name, equals, given = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        parsed = json.loads(given)
    except ValueError:
        parsed = {"True": True, "False": False, "None": None}.get(given, given)
    return name.replace("-", "_"), parsed


_EITHER = argparse.BooleanOptionalAction

MODEL_FILE: Options = {"model": value("MODEL", "a model file, or the folder of a run")}
SOURCE: Options = {
    "data": value(
        "DATA",
        "a folder, an archive, a table, ModelNet10, ModelNet40 or ShapeNetPart "
        "(default: generated shapes)",
        nargs="?",
    )
}
INPUTS: Options = {
    "paths": value("PATH", "files, folders, archives or tables", nargs="+"),
    "--condition": value("NAME", "the inputs' category, for a model that reads one"),
}
ARCHITECTURE: Options = {
    "--model": value("NAME", "one of `pyg-sets models` (default: one that suits the data)"),
    "--option": value(
        "NAME=VALUE",
        "an option of the model, such as dropout=0.5; can be repeated",
        _named_value,
        action="append",
        dest="model_options",
    ),
}
GROWTH: Options = {
    "data": value(
        "DATA", "sets with new classes, targets or columns, in any form that train takes"
    ),
    "--old-data": value("DATA", "sets that the model knows, to train beside the new and to score"),
    "--old-samples": value("N", "train on only N sets of each class of --old-data", int),
    "--hidden": value("N", "add N units to each hidden layer of the head", int),
    "--freeze": flag("train only what is new (default: if an old class has no sample)", _EITHER),
    "--head-only": flag("encode each set once and train the head on that, which is fast"),
    "--distill": value(
        "W", "the old model's weight as a teacher (default: 1 if old samples are few)", float
    ),
}
JSON: Options = {"--json": flag("print one JSON object")}
OUTPUT: Options = {
    "--output": value("FILE", "write the CSV here, not to standard output"),
    "--overwrite": flag("replace FILE if it exists"),
}
_DEVICE = {"--device": value("NAME", "cpu, cuda, cuda:N or mps (default: cuda if there is a card)")}
INFERENCE: Options = _DEVICE | {"--batch-size": value("N", "sets per batch", int)}
RUN: Options = {
    "--out": value("DIR", "the run's folder (default: a new one under runs/)"),
    "--resume": flag("go on with the run in DIR, as it was started"),
    "--overwrite": flag("replace the run in DIR"),
    "--no-pictures": flag("write no pictures", "store_false", dest="pictures"),
    "--quiet": flag("show no progress", "store_false", dest="progress"),
    **_DEVICE,
    "--processes": value("N", "cards, or CPU processes, to train on (default: 1)", int),
    "--precision": choice("default: 32", "32", "bf16-mixed", "16-mixed"),
}
RECIPE: Options = {
    "--epochs": value("N", "passes over the training data (default: 100)", int),
    "--minutes": value("M", "a budget of training time, in place of --epochs", float),
    "--seed": value("S", "for the weights, the order and the augmentation (default: 0)", int),
    "--batch-size": value("N", "sets per step and process (default: 32)", int),
    "--whiten": flag("whiten the updates of matrices (default: for a new pointnet2_lite)", _EITHER),
    "--lr": value("RATE", "the peak learning rate (default: 0.002, or 0.006 whitened)", float),
    "--weight-decay": value("W", "default: 0.05, or 0.2 whitened", float),
    "--label-smoothing": value("E", "default: 0.2", float),
    "--subsample": value("N", "random elements per set for most of the run; 0 for all", int),
    "--no-augment": flag("do not stretch clouds", "store_false", dest="augment"),
    "--rotate": value("DEGREES", "also turn clouds about their upright axis", float),
}
READING: Options = {
    "--skip-bad": flag("go on without files and sets that cannot be used"),
    "--set-column": value("COLUMN", "the set of each row of a table: a name, or a number from 1"),
    "--header": flag("whether a table's first row names its columns", _EITHER),
    "--decimal": value("MARK", "a table's decimal mark, where its numbers leave that open"),
}
LABELLED: Options = READING | {
    "--label-column": value("COLUMN", "the labels; repeat it for several targets", action="append"),
    "--split-column": value("COLUMN", "says train, val or test"),
    "--root": value("DIR", "the folder for downloads and the cache"),
}
COLUMNS: Options = {
    "--features": value("COLUMN", "the only other columns to use", nargs="*"),
    "--ignore-columns": value("COLUMN", "columns to leave out", nargs="+"),
    "--categorical": value("COLUMN", "columns whose numbers are categories", nargs="+"),
}
NEW_NORMALS: Options = {
    "--normals": flag("whether normals become an input (default: if any file has them)", _EITHER)
}
PREPARATION: Options = LABELLED | {
    "--task": choice("default: the labels decide", "classification", "regression", "element"),
    "--kind": choice("whether unnamed columns start with coordinates", "clouds", "bags"),
    "--num-points": value("N", "points per mesh (default: 1024); also cuts larger sets", int),
    "--normals": flag("whether normals are an input (default: if all files have them)", _EITHER),
    "--normalize": choice("scale each cloud, all alike, or none", "set", "shared", "none"),
    "--pos-columns": value("COLUMN", "a table's coordinates", nargs="+"),
    **COLUMNS,
    "--test-fraction": value("F", "held out if the data has no split (default: 0.2)", float),
    "--val-fraction": value("F", "held out if the data has no val split (default: 0)", float),
    "--split-seed": value("S", "decides which sets are held out (default: 0)", int),
}
