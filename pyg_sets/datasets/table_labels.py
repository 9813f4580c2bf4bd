"""What a table says about whole sets: their classes or targets, and their splits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.names import number_name, spellings, split_name
from pyg_sets.datasets.options import Reading
from pyg_sets.datasets.readers.numbers import MISSING, is_number, parse_number
from pyg_sets.datasets.readers.sheet import Sheet
from pyg_sets.datasets.readers.table import LABEL_NAMES, find, load_sheet, require
from pyg_sets.datasets.schema import Task


class Groups:
    """The rows of each set."""

    def __init__(self, sheet: Sheet, key: str) -> None:
        self.sheet, self.column = sheet, require(key, sheet)
        owner, self.ids = sheet.codes(self.column)
        if (owner < 0).any():
            raise ValueError(f"{sheet.place(owner.argmin())} has no set in column {self.column!r}")
        self.order = np.argsort(owner, kind="stable")
        self.ptr = np.searchsorted(owner[self.order], np.arange(len(self.ids) + 1))
        self.starts = self.ptr[:-1]

    def rows(self, i: int | np.integer) -> np.ndarray:
        return self.order[self.ptr[i] : self.ptr[i + 1]]

    def shared(self, name: str, values: np.ndarray, advice: str) -> np.ndarray:
        """The one value that each set's rows have, or NaN. Rows may leave it empty."""
        low = np.fmin.reduceat(values[self.order], self.starts)
        differing = low < np.fmax.reduceat(values[self.order], self.starts)
        if differing.any():
            rows = self.rows(differing.argmax())
            a, b = sorted(rows[[np.nanargmin(values[rows]), np.nanargmax(values[rows])]])
            cells = [
                f"{str(self.sheet.frame[name].iloc[i])!r} on {self.sheet.place(i)}" for i in (a, b)
            ]
            raise ValueError(
                f"set {self.ids[differing.argmax()]!r} has different values of {name!r}, "
                f"{' and '.join(cells)}: {advice}"
            )
        return low


def label_columns(sheet: Sheet, reading: Reading) -> list[str]:
    if reading.label_columns:
        return [require(key, sheet) for key in reading.label_columns]
    found = [name for key in LABEL_NAMES if (name := find(key, sheet.names))]
    if len(found) != 1:
        raise ValueError(
            f"needs --label-column (label_column=), a name or number among {listed(sheet.names)}"
        )
    return found


def infer_task(sheet: Sheet, columns: list[str], num_sets: int) -> Task:
    """Text and a few whole numbers are classes; fractions and several columns are targets."""
    if len(columns) > 1:
        return "regression"
    if sheet.is_text(columns[0]):
        return "classification"
    words = sheet.codes(columns[0])[1]
    values = [parse_number(word, sheet.decimal or ".") for word in words]
    distinct = {value for value in values if value is not None and np.isfinite(value)}
    if any(value != round(value) for value in distinct):
        return "regression"
    if len(distinct) > max(10, num_sets / 4):
        raise ValueError(
            f"column {columns[0]!r} has {len(distinct):,} different whole numbers for {num_sets:,} "
            "sets: give --task (task=) as regression or classification"
        )
    return "classification"


def class_codes(sheet: Sheet, name: str) -> tuple[np.ndarray, list[str]]:
    """A label column as in ``Sheet.codes``, with one spelling of each class."""
    codes, words = sheet.codes(name)
    gaps = [word for word in words if word.lower() in MISSING]
    if all(is_number(word) or word in gaps for word in words) and len(gaps) < len(words):
        names = [None if word in gaps else _whole(word) for word in words]
    else:
        names = list(map(spellings(words).get, words))
        if doubtful := [word for word in gaps if word.lower() not in ("-", "none")]:
            sheet.notes.append(
                f"took {listed(doubtful)} for a class: only empty labels are missing"
            )
    merged, distinct = pd.factorize(pd.Series(names, dtype=object))
    return np.append(merged, -1)[codes], list(distinct)


def _whole(word: str) -> str:
    """``1.0`` and ``1e0`` are the class 1, but the codes ``007`` and ``1.10`` stay as written."""
    value = parse_number(word, "," if "," in word else ".") or 0.0
    return number_name(value) if value.is_integer() and not word.lstrip("-").isdecimal() else word


def set_labels(groups: Groups, columns: list[str], task: Task) -> list[Any]:
    sheet, advice = groups.sheet, "for a class per row, give --task element (task='element')"
    if task == "element" or not columns:
        return [None] * len(groups.ids)
    if task == "regression":
        y = np.column_stack([groups.shared(c, sheet.numbers(c), "a set has one") for c in columns])
        return [None if np.isnan(row).any() else row.tolist() for row in y]
    codes, words = class_codes(sheet, columns[0])
    shared = groups.shared(columns[0], np.where(codes < 0, np.nan, codes), advice)
    return [None if np.isnan(code) else words[int(code)] for code in shared]


def set_splits(
    groups: Groups, reading: Reading, taken: list[str]
) -> tuple[str | None, list[str | None]]:
    sheet, unsplit = groups.sheet, [None] * len(groups.ids)
    asked = reading.split_column is not None and not reading.from_schema
    key = reading.split_column or "split"
    name = require(key, sheet) if asked else find(key, sheet.names)
    if name is None or name in taken or not reading.labelled:
        return None, list(unsplit)
    codes, words = sheet.codes(name)
    splits = [split_name(word) for word in words]
    if not asked and not any(splits):
        return None, list(unsplit)
    order = sorted(set(filter(None, splits)))
    numbers = np.array([*(order.index(split) if split else -1 for split in splits), np.nan])[codes]
    shared = groups.shared(name, numbers, "a split never cuts a set")
    if not (shared >= 0).all():
        row = groups.rows((shared >= 0).argmin())[0]
        raise ValueError(f"{sheet.place(row)} must have train, val or test in column {name!r}")
    return name, [order[int(i)] for i in shared]


def file_labels(
    raw: bytes, reading: Reading, names_file: Callable[[str], Any]
) -> tuple[dict[str, tuple[Any, str | None]], dict]:
    """From a table with a row per file: each file's label and split, and facts for the schema.

    Its files are in the first of the columns with the most different cells that ``names_file``.
    """
    sheet = load_sheet(raw, Reading(decimal=reading.decimal or reading.usual_decimal))
    found = [len(list(filter(names_file, sheet.codes(name)[1]))) for name in sheet.names]
    groups = Groups(sheet, sheet.names[found.index(max(found))])
    key, files = groups.column, groups.ids
    split_column, splits = set_splits(groups, reading, [key])
    columns = [name for name in sheet.names if name not in (key, split_column)]
    if reading.label_columns or len(columns) != 1:
        columns = label_columns(sheet, reading)
    task = reading.task or infer_task(sheet, columns, len(files))
    labels = set_labels(groups, columns, task)
    facts = {"task": task, "label_columns": columns, "split_column": split_column}
    return dict(zip(files, zip(labels, splits, strict=True), strict=True)), facts
