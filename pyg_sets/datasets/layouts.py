"""Finding the sets in a folder or archive, and what its layout says about each."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from pyg_sets.datasets.cloud import LABEL, Cloud
from pyg_sets.datasets.files import Files
from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.names import fold, split_name
from pyg_sets.datasets.options import Reading
from pyg_sets.datasets.readers import SUFFIXES, parse_cloud
from pyg_sets.datasets.readers.text import decode

LABEL_FILES = (".seg", ".labels", ".label")
LABEL_TABLES = ("labels.csv", "labels.tsv")
_PAPERS = ("readme", "license", "licence", "copying")


@dataclass
class Item:
    """One set: how to load it, and its class or targets, split and category where known."""

    name: str
    load: Callable[[], Cloud]
    label: Any = None
    split: str | None = None
    condition: str | None = None
    problem: str | None = None


@dataclass
class Layout:
    """A source's sets, the fields of the schema that it settles, and notes on what it left out."""

    items: Iterable[Item]
    schema: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    max_points: int | None = None
    classes: list[str] = field(default_factory=list)


def is_cloud(name: str) -> bool:
    stem, dot, suffix = name.rpartition("/")[2].lower().rpartition(".")
    return (
        dot + suffix in SUFFIXES and stem not in _PAPERS and f"{stem}.{suffix}" not in LABEL_TABLES
    )


def load_cloud(files: Files, name: str, reading: Reading, labels: str | None = None) -> Cloud:
    """The cloud ``name``, with per-element labels from the file ``labels``."""
    cloud = parse_cloud(files.read(name), name, reading.hints)
    if labels is not None:
        try:
            values = np.array(decode(files.read(labels)).split(), np.float64)
        except ValueError as error:
            raise ValueError(f"{labels} must hold one number per point: {error}") from None
        if len(values) != len(cloud):
            raise ValueError(f"has {len(cloud):,} points, but {labels} has {len(values):,} labels")
        cloud.columns[LABEL] = values
        return cloud.checked()
    return cloud


def folder_layout(files: Files, reading: Reading) -> Layout:
    """``class/[split]/file`` or ``split/class/file``, or files beside a table of their labels."""
    tables = [name for name in files.names if name.rpartition("/")[2].lower() in LABEL_TABLES]
    sidecars = {_stem(name): name for name in files.names if name.lower().endswith(LABEL_FILES)}
    folders = _folders([name for name in files.names if is_cloud(name)])
    task = reading.task
    if task is None and not tables:
        task = "element" if reading.label_columns or sidecars else "classification"
    used = {*tables, *sidecars.values()}
    if task != "element" or not reading.labelled:
        sidecars = {}
    if (
        any(folders.values()) and reading.labelled
    ):  # Text beside the folders is a list or a description.
        folders = {k: v for k, v in folders.items() if v or k[-4:].lower() not in (".txt", ".csv")}

    items = []
    for name, parts in folders.items():
        item = Item(name, partial(load_cloud, files, name, reading, sidecars.get(_stem(name))))
        item.split = next(filter(None, map(split_name, parts)), None)
        item.label = next((part for part in parts if not split_name(part)), None)
        items.append(item)
    if not items:
        raise ValueError(
            f"has no files of the kinds {', '.join(SUFFIXES)}"
            + (f", only {_kinds(files.names)}" if files.names else "")
        )
    layout = Layout(items, {"task": task})
    if not reading.labelled:
        pass
    elif tables and task != "element":
        layout.schema = _label_from_table(files, tables, items, reading, layout.notes)
    elif task == "regression":
        raise ValueError("needs a labels.csv for regression, with a row of targets for each file")
    elif task == "classification":
        _require(items, "label", "is in no class folder")
        if all(item.label is None for item in items):
            raise ValueError(
                "has no class folders: expected class/file or class/train/file, or a labels.csv "
                "with a row for each file"
            )
    if reading.labelled:
        _require(items, "split", "is in no train, val or test folder, as other files are")
    used.update(folders)
    if unused := [name for name in files.names if name not in used and not _is_paper(name)]:
        layout.notes.append(f"left out files that are not sets: {listed(unused, 3)}")
    return layout


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _is_paper(name: str) -> bool:
    return name.rpartition("/")[2].lower().startswith(_PAPERS)


def _kinds(names: list[str]) -> str:
    return listed(kind for kind, _ in Counter(PurePosixPath(n).suffix for n in names).most_common())


def _folders(names: list[str]) -> dict[str, list[str]]:
    """The folders above each file, without those that only wrap the whole dataset."""
    folders = {name: name.split("/")[:-1] for name in names}
    while True:
        inside = [parts for parts in folders.values() if parts]
        if len({parts[0] for parts in inside}) != 1 or split_name(inside[0][0]):
            return folders
        if all(split_name(part) for parts in inside for part in parts[1:]):
            return folders  # The one folder is a class.
        folders = {name: parts[1:] for name, parts in folders.items()}


def _require(items: list[Item], key: str, problem: str) -> None:
    """If any item has a ``key``, those that lack it have a problem."""
    if any(getattr(item, key) is not None for item in items):
        for item in items:
            if getattr(item, key) is None:
                item.problem = item.problem or problem


def _label_from_table(
    files: Files, tables: list[str], items: list[Item], reading: Reading, notes: list[str]
) -> dict[str, Any]:
    from pyg_sets.datasets.table_labels import file_labels

    if len(tables) > 1:
        raise ValueError(f"has several tables of labels, {listed(tables)}: keep one")
    # A row names a file by any ending of its path, with or without the suffix.
    endings: dict[str, list[Item]] = {}
    for item in items:
        item.label, item.problem = None, f"has no label in {tables[0]}"
        for parts in (item.name.split("/"), _stem(item.name).split("/")):
            for start in range(len(parts)):
                endings.setdefault(fold("/".join(parts[start:])), []).append(item)

    def named(name: str) -> list[Item]:
        return endings.get(fold(name.replace("\\", "/").removeprefix("./")), [])

    try:
        rows, facts = file_labels(files.read(tables[0]), reading, named)
    except ValueError as error:
        raise ValueError(f"{tables[0]}: {error}") from None
    absent = []
    for name, (label, split) in rows.items():
        found = named(name)
        if len(found) > 1:
            paths = listed(item.name for item in found)
            raise ValueError(f"{tables[0]}: {name!r} may be any of {paths}: give its folder too")
        if not found:
            absent.append(name)
        elif label is not None:
            found[0].label, found[0].split, found[0].problem = label, split or found[0].split, None
    if absent:
        notes.append(f"{tables[0]} names files that are not there: {listed(absent, 3)}")
    return facts
