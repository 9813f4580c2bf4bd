"""Delimited text as people save it: any usual separator, decimal mark, title or empty rows."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pyg_sets.datasets import limits
from pyg_sets.datasets.names import fold, number_name
from pyg_sets.datasets.readers.numbers import (
    MISSING,
    AmbiguousError,
    decimal_mark,
    is_number,
    parse_number,
)

_SAMPLE_ROWS = 60
_SAMPLE_COLUMNS = 40

Row = tuple[int, list[str]]
"""The number of the line on which a row ends, and its cells."""


@dataclass
class Sheet:
    """A table whose index says where each row stands in its source."""

    frame: pd.DataFrame
    has_header: bool = True
    decimal: str | None = "."
    row_word: str = "line"
    notes: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return list(self.frame.columns)

    def place(self, row: int | np.integer) -> str:
        return f"{self.row_word} {self.frame.index[row]:,}"

    def codes(self, name: str) -> tuple[np.ndarray, list[str]]:
        """A column as text: each row's place among the distinct values, or -1 where it is empty."""
        column = self.frame[name]
        try:
            codes, distinct = pd.factorize(column)
        except (TypeError, NotImplementedError):
            raise ValueError(
                f"column {name!r} holds lists: give each value its own column, or ignore it"
            ) from None
        words = list(map(_word, distinct))
        if all(re.fullmatch(r"(-?\d+[.,]0)?", word) for word in words):
            words = [word[:-2] for word in words]  # Whole numbers that were saved as floats.
        places = {word: i for i, word in enumerate(dict.fromkeys(filter(None, words)))}
        return np.array([*(places.get(word, -1) for word in words), -1])[codes], list(places)

    def is_text(self, name: str) -> bool:
        """Whether most filled cells of a column are not numbers."""
        dtype = self.frame[name].dtype
        if dtype.kind in "fiu":
            return False
        if isinstance(dtype, pd.CategoricalDtype):
            return True
        codes, words = self.codes(name)
        votes = [0 if w.lower() in MISSING else -1 if _is_amount(w) else 1 for w in words]
        return bool(np.array([*votes, 0])[codes].sum() > 0)

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN where it is empty."""
        if self.frame[name].dtype.kind in "fiu":
            values = self.frame[name].to_numpy(np.float64, na_value=np.nan)
        else:
            codes, words = self.codes(name)
            decimal = self.decimal or decimal_mark(words)
            parsed = [self._number(name, codes, i, word, decimal) for i, word in enumerate(words)]
            values = np.array([*parsed, np.nan])[codes]
        if (huge := np.abs(values) > limits.MAX_MAGNITUDE).any():
            raise ValueError(
                f"{self.place(huge.argmax())} has {values[huge][0]} in column {name!r}: expected "
                f"finite numbers up to {limits.MAX_MAGNITUDE:g}"
            )
        return values

    def _number(self, name: str, codes: np.ndarray, i: int, word: str, mark: str | None) -> float:
        try:
            if (value := parse_number(word, mark)) is not None:
                return value
            cause = "which holds numbers: correct it, or name the column as categorical or ignored"
        except AmbiguousError:
            cause = "where the comma may mark decimals or thousands: give decimal as ',' or '.'"
        where = self.place((codes == i).argmax())
        raise ValueError(f"{where} has {word[:60]!r} in column {name!r}, {cause}")

    def values(self, name: str) -> np.ndarray:
        """A column as numbers or, if it is text, as strings."""
        if not self.is_text(name):
            return self.numbers(name)
        codes, words = self.codes(name)
        return np.array([*words, ""], object)[codes]


def _is_amount(word: str) -> bool:
    """A number, perhaps with a unit. It is not read with one, but it is no category either."""
    return is_number(word) or bool(re.fullmatch(r"-?[\d.,]+ [^\d\s]{1,4}", word))


def _word(cell: object) -> str:
    """A cell as text, without differences that cannot be seen."""
    if isinstance(cell, float) and np.isfinite(cell):
        return number_name(cell)
    text = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    return unicodedata.normalize("NFC", text).strip().strip("\u200b\ufeff")


def parse_sheet(
    text: str,
    *,
    header: bool | None = None,
    expected: str | None = None,
    decimal: str | None = None,
    usual_decimal: str | None = None,
    unnamed: Callable[[int], Sequence[str]] | None = None,
    as_text: Callable[[list[str]], Collection[str]] | None = None,
) -> Sheet:
    """Read a table.

    Args:
        header: Whether the first row names the columns; by default its cells decide.
        expected: A name that the header should have, which finds it under any title.
        decimal: The decimal mark; by default the numbers decide.
        usual_decimal: The mark to assume where they do not.
        unnamed: Names for a table of this width without a header.
        as_text: Given the names, those of the columns that must keep their spelling.
    """
    if "\0" in text:
        raise ValueError("is not UTF-8 text (it has zero bytes): save it as UTF-8")
    raw = text.encode()
    separator, width = _separator(raw)
    rows = list(itertools.islice(_rows(raw, separator), _SAMPLE_ROWS))
    start, found = _start(rows, width, expected if header is not False else None)
    titles, rows = rows[:start], rows[start:]
    if header is None:
        header = found or _is_header([cells for _, cells in rows])
    if header is None and unnamed:
        raise ValueError(
            f"line {rows[0][0]} has one word above a column of numbers: correct it, or say whether "
            "it is a header with --header or --no-header (header=)"
        )
    header = bool(header)
    if len(rows) <= header:
        raise ValueError("has no rows")
    if header:
        width = max(len(rows[0][1]), Counter(len(c) for _, c in rows[1:]).most_common(1)[0][0])
    limits.check(width, limits.MAX_COLUMNS, "columns")
    if header:
        names = [" ".join(cell.split()) for cell in rows[0][1]] + [""] * (width - len(rows[0][1]))
        names[0] = re.sub(r"^(# |//)", "", names[0])
    else:
        used = max(i + 1 for _, cells in rows for i, cell in enumerate(cells) if cell.strip())
        names = list(unnamed(used)) if unnamed else [f"column{i + 1}" for i in range(used)]
        names += [""] * (width - used)
    cells = [cell for _, row in rows[header:] for cell in row if "," in cell or "." in cell]
    decimal = decimal or decimal_mark(cells[:5000])
    if decimal is None and usual_decimal != separator:
        decimal = usual_decimal
    if decimal is None and separator == ";" and not any("." in cell for cell in cells):
        decimal = ","

    skipped = rows[0][0] if header else titles[-1][0] if titles else 0
    keep = set(as_text([name for name in names if name]) if as_text else ())
    text_places = [i for i, name in enumerate(names) if name in keep]
    frame = _frame(raw, separator, width, skipped, decimal, text_places)
    sheet = Sheet(frame, header, decimal)
    if titles and not header:
        sheet.notes.append(f"took the text above line {rows[0][0]} for a title")
    name_columns(sheet, names, short_header=header and len(rows[0][1]) < width)
    return sheet


def name_columns(sheet: Sheet, names: list[str], short_header: bool = False) -> None:
    """Give a sheet its names. Columns that have neither a name nor values are dropped."""
    kept = {}
    for i, name in enumerate(names):
        if not name and sheet.frame.iloc[:, i].isna().all():
            continue
        if not name and short_header:
            raise ValueError(f"its rows have {len(names)} cells, but its header has fewer names")
        if (not name and i == 0) or name == "Unnamed: 0":
            sheet.notes.append("left out the first column, which has no name, as a row index")
        else:
            kept[i] = name or f"column{i + 1}"
    if twice := [name for name, count in Counter(kept.values()).items() if count > 1]:
        raise ValueError(f"has more than one column named {twice[0]!r}: rename one")
    sheet.frame = sheet.frame.iloc[:, list(kept)].set_axis(list(kept.values()), axis=1)


def _lines(raw: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(raw), "utf-8", newline="")


def _rows(raw: bytes, separator: str) -> Iterator[Row]:
    """The rows that are not empty."""
    lines: Iterator[str] = _lines(raw)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num:,} cannot be read: {error}") from None


def _separator(raw: bytes) -> tuple[str, int]:
    """The separator that gives rows of one width and the most numbers, and that width."""
    best, choice = 0.0, (",", 1)
    for separator in "\t;,| ":
        try:
            rows = [cells for _, cells in itertools.islice(_rows(raw, separator), _SAMPLE_ROWS)]
        except ValueError:
            continue
        count, width = max(((n, w) for w, n in Counter(map(len, rows)).items()), default=(0, 0))
        cells = [cell for row in rows[-20:] for cell in row[:_SAMPLE_COLUMNS] if cell.strip()]
        if width > 1 and (score := count / len(rows) + np.mean([*map(is_number, cells)])) > best:
            best, choice = float(score), (separator, width)
    return choice


def _is_word(cell: str) -> bool:
    return parse_number(cell, ".") is None


def _start(rows: list[Row], width: int, expected: str | None) -> tuple[int, bool]:
    """How many rows are titles, and whether the next has the ``expected`` name."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual = float(np.median(filled)) if rows else 0
    if expected is not None and _is_word(expected):
        for i, (_, cells) in enumerate(rows):
            if 2 * filled[i] > usual and fold(expected) in map(fold, cells):
                return i, True
    for i, (_, cells) in enumerate(rows):
        odd = 2 * filled[i] <= usual or filled[i] > width or len(cells) < width - 1
        if not (odd and _is_word(next(cell for cell in cells if cell.strip()))):
            return i, False
    return 0, False


def _is_header(rows: list[list[str]]) -> bool | None:
    """Whether the first row has words where the others have numbers, or only unrepeated words."""
    if len(rows) < 2:
        return bool(rows) and all(map(_is_word, filter(str.strip, rows[0])))
    first, *rest = rows
    counting = [cell for cell in first if cell] == [
        str(i) for i in range(len(first) - (not first[0]))
    ]
    if counting and len(first) > 2 and (not first[0] or any("." in cell for cell in rest[0])):
        return True  # What pandas writes for columns without names.
    below = list(itertools.zip_longest(*rest, fillvalue=""))
    pairs = [(cell, column) for cell, column in zip(first, below, strict=False) if cell.strip()]
    over_numbers = [
        _is_word(cell)
        for cell, column in pairs[: 10 * _SAMPLE_COLUMNS]
        if 2 * sum(map(is_number, column[:10])) > sum(map(bool, column[:10]))
    ]
    if sum(over_numbers) == 1 and len(over_numbers) > 2:
        return None  # It may as well be a damaged cell.
    if over_numbers:
        return any(over_numbers)
    return all(_is_word(cell) and cell not in column for cell, column in pairs)


def _frame(
    raw: bytes, separator: str, width: int, skipped: int, decimal: str | None, as_text: list[int]
) -> pd.DataFrame:
    """The rows after line ``skipped``, indexed by their line."""
    file = io.BytesIO(raw)
    file.seek(sum(len(line.encode()) for line in itertools.islice(_lines(raw), skipped)))
    problem = None
    try:
        frame = pd.read_csv(
            file,
            sep=r"\s+" if separator == " " else separator,
            header=None,
            names=range(width),
            dtype=dict.fromkeys(as_text, str),
            decimal="," if decimal == "," and separator != "," else ".",
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        frame, problem = pd.DataFrame(), str(error).strip()
    # pandas fills short rows and takes the start of long ones for an index, without a word.
    suspect = problem or not isinstance(frame.index, pd.RangeIndex)
    filled = frame.notna().any(axis=1).to_numpy()
    if suspect or frame.iloc[:, -1].isna().to_numpy()[filled].any():
        _check_widths(raw, separator, width, skipped)
    if suspect:
        raise ValueError(f"cannot be read as a table: {problem or 'its rows differ in length'}")
    limits.check(len(frame), limits.MAX_ELEMENTS, "rows")
    frame.index += skipped + 1
    return frame if filled.all() else frame[filled]


def _check_widths(raw: bytes, separator: str, width: int, skipped: int) -> None:
    rows = [(line, len(cells)) for line, cells in _rows(raw, separator) if line > skipped]
    usual = Counter(size for _, size in rows).most_common(1)[0][0]
    for line, size in rows:
        if size > width or size < usual:
            cause = "it is cut off or a cell is missing" if size < usual else "check its separators"
            raise ValueError(f"line {line:,} has {size} cells where others have {usual}: {cause}")
