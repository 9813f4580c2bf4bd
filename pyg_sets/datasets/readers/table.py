"""A table from a file or from memory, and its columns by name or number."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pyg_sets.datasets import limits
from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.names import match
from pyg_sets.datasets.options import Reading
from pyg_sets.datasets.readers.columns import damaged, optional
from pyg_sets.datasets.readers.sheet import Sheet, name_columns, parse_sheet
from pyg_sets.datasets.readers.text import decode

LABEL_NAMES = ("label", "class", "target")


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
        wanted = [reading.set_column, *reading.categorical, *(reading.label_columns or LABEL_NAMES)]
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
        usual_decimal=reading.usual_decimal,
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


def find_all(keys: Sequence[str], sheet: Sheet, reading: Reading) -> list[str]:
    names = sheet.names
    places = zip(keys, match(keys, names), strict=True)
    if reading.from_schema:
        return [names[place] for _, place in places if place >= 0]
    return [names[place] if place >= 0 else require(key, sheet) for key, place in places]
