"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterable

MISSING = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "–", "?", "."))
"""Spellings of an empty cell in a column of numbers, in any letter case."""

_UNIT = re.compile(r"^([+-]?)[$€£¥]\s*|\s*[$€£¥]$")
_SPACED = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_FORMS = {
    mark: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


class AmbiguousError(ValueError):
    """The number is a thousand times larger with the other decimal mark."""


def parse_number(cell: str, decimal: str | None) -> float | None:
    """The cell's value, NaN if it is empty, or ``None`` if it is text.

    ``decimal`` settles cells such as ``1,234``; others speak for themselves.

    >>> [parse_number(cell, ",") for cell in ("1,5", "1.234", "1 234,5", "12 %", "n/a", "red")]
    [1.5, 1234.0, 1234.5, 0.12, nan, None]
    """
    cell = cell.strip()
    if cell.lower() in MISSING:
        return math.nan
    if re.fullmatch(r"[+-]?inf(inity)?", cell, re.I | re.A):
        return float(cell)
    percent, cell = cell.endswith("%"), _bare(cell)
    if either := _EITHER.fullmatch(cell):
        if decimal is None and either[1] == ",":
            raise AmbiguousError(cell)
        marks = decimal or "."
    else:
        marks = ".,"
    for mark in marks:
        if _FORMS[mark].fullmatch(cell):
            plain = cell.replace("," if mark == "." else ".", "").replace(",", ".")
            return float(plain) / 100 if percent else float(plain)
    return None


def is_number(cell: str) -> bool:
    value = parse_number(cell, ".")
    return value is not None and not math.isnan(value)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark, if some cells can be read only with it, and none only with the other."""
    found = set()
    for cell in map(_bare, cells):
        marks = [mark for mark, form in _FORMS.items() if form.fullmatch(cell)]
        if len(marks) == 1:
            found.update(marks)
    return found.pop() if len(found) == 1 else None


def _bare(cell: str) -> str:
    cell = cell.strip().removesuffix("%").rstrip().replace("−", "-")
    if cell.startswith("(") and cell.endswith(")"):  # An accountant's minus.
        cell = f"-{cell[1:-1]}"
    return _SPACED.sub("", _UNIT.sub(r"\1", cell))
