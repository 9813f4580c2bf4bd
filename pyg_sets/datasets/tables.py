"""Tables with one row per element: CSV, TSV, Parquet or a DataFrame."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyg_sets.datasets import limits
from pyg_sets.datasets.cloud import LABEL, fixed_subset
from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.names import match, number_name, spellings, split_name
from pyg_sets.datasets.options import Reading
from pyg_sets.datasets.readers.columns import damaged, optional
from pyg_sets.datasets.readers.numbers import MISSING, is_number
from pyg_sets.datasets.readers.sheet import Sheet, name_columns, parse_sheet
from pyg_sets.datasets.readers.text import decode
from pyg_sets.datasets.schema import Task
from pyg_sets.datasets.writer import Writer

_LABEL_NAMES = ("label", "class", "target")


def load_sheet(source: Path | bytes | Any, reading: Reading) -> Sheet:
    """The table in a file, in the bytes of a text file, or in a DataFrame or dict of columns."""
    if isinstance(source, Path) and source.suffix.lower() in (".parquet", ".pq"):
        parquet = optional("pyarrow.parquet", "Parquet files")
        with damaged("a Parquet file"):
            rows = parquet.read_metadata(source).num_rows
        limits.check(rows, limits.MAX_ELEMENTS, "rows")
        with damaged("a Parquet file"):
            source = parquet.ParquetFile(source).read().to_pandas()
    if not isinstance(source, Path | bytes):
        return _from_frame(pd.DataFrame(dict(source)) if isinstance(source, Mapping) else source)

    def as_text(names: list[str]) -> list[str]:
        wanted = [reading.set_column, *reading.categorical]
        return [name for key in wanted if key and (name := find(key, names))]

    def unnamed(width: int) -> Sequence[str]:
        known = reading.header_names
        unlabelled = [name for name in known if name not in reading.label_columns]
        if known and width == len(unlabelled) and not reading.labelled:
            return unlabelled
        if width < len(known) or (known and width > len(known) and reading.features is not None):
            raise ValueError(f"has no header and {width} columns, but the model's had {len(known)}")
        return [f"column{i + 1}" for i in range(width)]

    return parse_sheet(
        decode(source.read_bytes() if isinstance(source, Path) else source),
        header=reading.header,
        expected=reading.set_column,
        decimal=reading.decimal,
        unnamed=unnamed,
        as_text=as_text,
    )


def _from_frame(frame: pd.DataFrame) -> Sheet:
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    limits.check(len(frame), limits.MAX_ELEMENTS, "rows")
    frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1)).dropna(how="all")
    if frame.empty:
        raise ValueError("has no rows")
    sheet = Sheet(frame, decimal=None, row_word="row")
    name_columns(sheet, [" ".join(str(name).split()) for name in frame.columns])
    return sheet


def find(key: str, names: list[str]) -> str | None:
    """The column with this name or, failing that, this number: 1 is the first, -1 the last."""
    if (place := match([key], names)[0]) >= 0:
        return names[place]
    if re.fullmatch(r"-?[1-9][0-9]*", key) and abs(int(key)) <= len(names):
        return names[int(key) - (int(key) > 0)]
    return None


def require(key: str, sheet: Sheet) -> str:
    if (name := find(key, sheet.names)) is None:
        found = f"its columns are {listed(sheet.names)}"
        if not sheet.has_header:
            found = f"it has no header, so give a number from 1 to {len(sheet.names)}"
        raise ValueError(f"has no column {key!r}: {found}")
    return name


def label_columns(sheet: Sheet, reading: Reading) -> list[str]:
    if reading.label_columns:
        return [require(key, sheet) for key in reading.label_columns]
    found = [name for key in _LABEL_NAMES if (name := find(key, sheet.names))]
    if len(found) != 1:
        raise ValueError(
            f"needs --label-column (label_column=), a name or number among {listed(sheet.names)}"
        )
    return found


def infer_task(sheet: Sheet, columns: list[str], num_sets: int) -> Task:
    """Text and a few whole numbers are classes; fractions and several columns are targets."""
    if len(columns) > 1:
        return "regression"
    if sheet.is_text(columns[0]) or not all(map(_is_numeric, sheet.codes(columns[0])[1])):
        return "classification"
    values = sheet.numbers(columns[0])
    distinct = np.unique(values[~np.isnan(values)])
    if (distinct != distinct.round()).any():
        return "regression"
    if len(distinct) > max(10, num_sets / 4):
        raise ValueError(
            f"column {columns[0]!r} has {len(distinct):,} different whole numbers for {num_sets:,} "
            "sets: give --task (task=) as regression or classification"
        )
    return "classification"


def _is_numeric(word: str) -> bool:
    return is_number(word) or word.lower() in MISSING


def class_codes(sheet: Sheet, name: str) -> tuple[np.ndarray, list[str]]:
    """A label column as in ``Sheet.codes``. Numbers count by value, so 1.0 is the class 1."""
    codes, words = sheet.codes(name)
    if sheet.frame[name].dtype.kind in "iu" or not all(map(_is_numeric, words)):
        chosen = spellings(words)
        merged, distinct = pd.factorize(pd.Series([chosen[word] for word in words], dtype=object))
        return np.append(merged, -1)[codes], list(distinct)
    codes, distinct = pd.factorize(sheet.numbers(name))
    return codes, [number_name(value) for value in distinct]


def write_table(source: Path | Any, reading: Reading, writer: Writer, prefix: str = "") -> None:
    """Add each set of a table, in the order in which they first appear."""
    sheet = load_sheet(source, reading)
    if reading.set_column is None:
        raise ValueError(
            "needs --set-column (set_column=), the name or number of the column that says which "
            f"set each row belongs to, among {listed(sheet.names)}"
        )
    set_column = require(reading.set_column, sheet)
    owner, ids = sheet.codes(set_column)
    if (owner < 0).any():
        raise ValueError(f"{sheet.place(owner.argmin())} has no set in column {set_column!r}")
    if len({name.casefold() for name in ids}) < len(ids):
        sheet.notes.append("has set ids that differ only in letter case, and are separate sets")
    groups = _Groups(sheet, owner, ids)
    labels = label_columns(sheet, reading) if reading.labelled else []
    task = reading.task or infer_task(sheet, labels, len(ids))
    if set_column in labels or (len(labels) > 1 and task != "regression"):
        raise ValueError(
            f"expected one label column (several for regression) besides the set column "
            f"{set_column!r}, got {listed(labels)}"
        )
    split_column, splits = _splits(groups, reading, [set_column, *labels])
    pos_columns = [require(key, sheet) for key in reading.pos_columns]
    ignored = _find_all(reading.ignored, sheet, reading)
    taken = {set_column, split_column, *labels, *pos_columns, *ignored}
    taken.update(find(key, sheet.names) for key in reading.label_columns)
    names = sheet.names if reading.features is None else _find_all(reading.features, sheet, reading)
    names = [name for name in dict.fromkeys(names) if name not in taken]

    per_element = task == "element" and bool(labels)
    if per_element and LABEL in names:
        raise ValueError(f"has a column {LABEL!r} besides the labels: rename or ignore it")
    x = np.empty((len(owner), len(names) + per_element), order="F")
    text = _find_all(reading.categorical, sheet, reading)
    numeric = set(_find_all(reading.numeric, sheet, reading))
    for i, name in enumerate(names):
        if name in text or (name not in numeric and sheet.is_text(name)):
            x[:, i] = writer.encode(name, *sheet.codes(name))
        else:
            x[:, i] = sheet.numbers(name)
    if per_element:
        x[:, -1] = writer.encode(LABEL, *class_codes(sheet, labels[0]))
    pos = np.column_stack([x[:, :0], *map(sheet.numbers, pos_columns)])
    targets = _set_labels(groups, labels, task)

    for i, rows in enumerate(groups.rows()):
        needed = np.column_stack([pos[rows], x[rows, len(names) :]])
        if np.isnan(needed).any():
            row, column = np.argwhere(np.isnan(needed))[0]
            cause = f"{sheet.place(rows[row])} is empty in {[*pos_columns, *labels][column]!r}"
        elif labels and not per_element and targets[i] is None:
            cause = f"its rows, from {sheet.place(rows[0])}, have no value in {listed(labels)}"
        else:
            columns = [*names, LABEL] if per_element else names
            if reading.max_points and len(rows) > reading.max_points and task != "element":
                rows = rows[fixed_subset(pos[rows], reading.max_points)]
            writer.add(prefix + ids[i], pos[rows], None, columns, x[rows], targets[i], splits[i])
            continue
        writer.meta["skipped"].append((f"set {prefix + ids[i]!r}", cause))
    writer.meta["notes"] += sheet.notes
    writer.meta["named_columns"] = text if reading.features is None else names
    writer.meta["schema"] = {
        "task": task,
        "max_points": None if task == "element" else reading.max_points,
        "set_column": set_column,
        "label_columns": labels,
        "pos_columns": pos_columns,
        "split_column": split_column,
        "ignored_columns": ignored,
        "header_names": [] if sheet.has_header else sheet.names,
    }


def _find_all(keys: Sequence[str], sheet: Sheet, reading: Reading) -> list[str]:
    names = sheet.names
    places = zip(keys, match(keys, names), strict=True)
    if reading.from_schema:
        return [names[place] for _, place in places if place >= 0]
    return [names[place] if place >= 0 else require(key, sheet) for key, place in places]


class _Groups:
    """The rows of each set."""

    def __init__(self, sheet: Sheet, owner: np.ndarray, ids: list[str]) -> None:
        self.sheet, self.ids = sheet, ids
        self.order = np.argsort(owner, kind="stable")
        self.starts = np.searchsorted(owner[self.order], np.arange(len(ids)))

    def rows(self) -> list[np.ndarray]:
        return np.split(self.order, self.starts[1:])

    def shared(self, name: str, values: np.ndarray, advice: str) -> np.ndarray:
        """The one value that each set's rows have, or NaN. Rows may leave it empty."""
        low = np.fmin.reduceat(values[self.order], self.starts)
        differing = low < np.fmax.reduceat(values[self.order], self.starts)
        if differing.any():
            rows = self.rows()[differing.argmax()]
            a, b = sorted(rows[[np.nanargmin(values[rows]), np.nanargmax(values[rows])]])
            cells = [f"'{self.sheet.frame[name].iloc[i]}' on {self.sheet.place(i)}" for i in (a, b)]
            raise ValueError(
                f"set {self.ids[differing.argmax()]!r} has different values of {name!r}, "
                f"{' and '.join(cells)}: {advice}"
            )
        return low


def _set_labels(groups: _Groups, columns: list[str], task: Task) -> list[Any]:
    sheet, advice = groups.sheet, "for a class per row, give --task element (task='element')"
    if task == "element" or not columns:
        return [None] * len(groups.ids)
    if task == "regression":
        y = np.column_stack([groups.shared(c, sheet.numbers(c), "a set has one") for c in columns])
        return [None if np.isnan(row).any() else row.tolist() for row in y]
    codes, words = class_codes(sheet, columns[0])
    shared = groups.shared(columns[0], np.where(codes < 0, np.nan, codes), advice)
    return [None if np.isnan(code) else words[int(code)] for code in shared]


def _splits(
    groups: _Groups, reading: Reading, taken: list[str]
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
        row = groups.rows()[(shared >= 0).argmin()][0]
        raise ValueError(f"{sheet.place(row)} must have train, val or test in column {name!r}")
    return name, [order[int(i)] for i in shared]


def file_labels(raw: bytes, reading: Reading) -> tuple[dict[str, tuple[Any, str | None]], dict]:
    """From a table with a row per file: each file's label and split, and facts for the schema."""
    sheet = load_sheet(raw, Reading(set_column=reading.set_column or "1", decimal=reading.decimal))
    key = require(reading.set_column or "1", sheet)
    owner, files = sheet.codes(key)
    if (owner < 0).any():
        raise ValueError(f"{sheet.place(owner.argmin())} has no file name in column {key!r}")
    groups = _Groups(sheet, owner, files)
    split_column, splits = _splits(groups, reading, [key])
    columns = [name for name in sheet.names if name not in (key, split_column)]
    if reading.label_columns or len(columns) != 1:
        columns = label_columns(sheet, reading)
    task = reading.task or infer_task(sheet, columns, len(files))
    labels = _set_labels(groups, columns, task)
    facts = {"task": task, "label_columns": columns}
    return dict(zip(files, zip(labels, splits, strict=True), strict=True)), facts
