"""Tables with one row per element: CSV, TSV, Parquet or a DataFrame."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from pyg_sets.datasets.cloud import LABEL, fixed_subset
from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.options import Reading
from pyg_sets.datasets.readers.sheet import Sheet
from pyg_sets.datasets.readers.table import find, find_all, load_sheet, require
from pyg_sets.datasets.table_labels import (
    Groups,
    class_codes,
    infer_task,
    label_columns,
    set_labels,
    set_splits,
)
from pyg_sets.datasets.writer import Writer


def write_table(source: Path | Any, reading: Reading, writer: Writer, prefix: str = "") -> None:
    """Add each set of a table, in the order in which they first appear."""
    sheet = load_sheet(source, reading)
    groups = _groups(sheet, reading)
    labels = label_columns(sheet, reading) if reading.labelled else []
    task = reading.task or infer_task(sheet, labels, len(groups.ids))
    if groups.column in labels or (len(labels) > 1 and task != "regression"):
        raise ValueError(
            f"expected one label column (several for regression) besides the set column "
            f"{groups.column!r}, got {listed(labels)}"
        )
    targets = set_labels(groups, labels, task)
    split_column, splits = set_splits(groups, reading, [groups.column, *labels])
    pos_columns = [require(key, sheet) for key in reading.pos_columns]
    ignored = find_all(reading.ignored, sheet, reading)
    taken = {groups.column, split_column, *labels, *pos_columns, *ignored}
    taken.update(find(key, sheet.names) for key in reading.label_columns)
    names = sheet.names if reading.features is None else find_all(reading.features, sheet, reading)
    names = [name for name in dict.fromkeys(names) if name not in taken]
    element_labels = labels if task == "element" else []
    columns, x = _matrix(sheet, names, element_labels, reading, writer)
    pos = np.column_stack([x[:, :0], *map(sheet.numbers, pos_columns)])

    gaps = np.isnan(np.column_stack([pos, x[:, len(names) :]]))
    has_gap = np.logical_or.reduceat(gaps.any(1)[groups.order], groups.starts)
    cap = None if task == "element" else reading.max_points
    for i, name in enumerate(groups.ids):
        rows = groups.rows(i)
        if has_gap[i]:
            row, column = np.argwhere(gaps[rows])[0]
            cause = f"{sheet.place(rows[row])} is empty in {[*pos_columns, *labels][column]!r}"
        elif labels and not element_labels and targets[i] is None:
            cause = f"its rows, from {sheet.place(rows[0])}, have no value in {listed(labels)}"
        else:
            rows = rows[fixed_subset(pos[rows], cap)] if cap and len(rows) > cap else rows
            writer.add(prefix + name, pos[rows], None, columns, x[rows], targets[i], splits[i])
            continue
        writer.meta["skipped"].append((f"set {prefix + name!r}", cause))
    writer.meta["notes"] += sheet.notes
    writer.meta["schema"] = {
        "task": task,
        "max_points": cap,
        "set_column": groups.column,
        "label_columns": labels,
        "pos_columns": pos_columns,
        "split_column": split_column,
        "ignored_columns": ignored,
        "decimal": sheet.decimal,
        "header_names": [] if sheet.has_header else sheet.names,
    }


def _groups(sheet: Sheet, reading: Reading) -> Groups:
    if reading.set_column is None:
        raise ValueError(
            "needs --set-column (set_column=), the name or number of the column that says which "
            f"set each row belongs to, among {listed(sheet.names)}"
        )
    groups = Groups(sheet, reading.set_column)
    if len({name.casefold() for name in groups.ids}) < len(groups.ids):
        sheet.notes.append("has set ids that differ only in letter case, and are separate sets")
    if (
        re.match(r"(grand |sub)?totals?\b", groups.ids[-1], re.I)
        and groups.ptr[-1] - groups.ptr[-2] == 1
    ):
        sheet.notes.append(f"read the row {groups.ids[-1]!r} as a set: delete it if it is a sum")
    return groups


def _matrix(
    sheet: Sheet, names: list[str], labels: list[str], reading: Reading, writer: Writer
) -> tuple[list[str], np.ndarray]:
    """The columns ``names``, then any per-element ``labels``, as numbers."""
    if labels and LABEL in names:
        raise ValueError(f"has a column {LABEL!r} besides the labels: rename or ignore it")
    text = find_all(reading.categorical, sheet, reading)
    numeric = set(find_all(reading.numeric, sheet, reading))
    writer.meta["named_columns"] = text if reading.features is None else names
    x = np.empty((len(sheet.frame), len(names) + len(labels)), order="F")
    for i, name in enumerate(names):
        if name in text or (name not in numeric and sheet.is_text(name)):
            x[:, i] = writer.encode(name, *sheet.codes(name))
        else:
            x[:, i] = sheet.numbers(name)
    if labels:
        x[:, -1] = writer.encode(LABEL, *class_codes(sheet, labels[0]))
    return [*names, *[LABEL] * len(labels)], x
