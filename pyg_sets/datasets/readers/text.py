"""XYZ, PTS, TXT, CSV and TSV files that hold one set."""

import re

import numpy as np

from pyg_sets.datasets.cloud import Cloud
from pyg_sets.datasets.readers.columns import Hints, from_matrix, from_named

# A row that starts with a spreadsheet's error, such as #DIV/0!, is damaged and not a comment.
_COMMENT = re.compile(r"^[ \t]*(?!#N/A|#[A-Z/0]+[!?]|#+[,;])(?:#|//)+(.*)$", re.M)
_COUNT = re.compile(r"^[ \t]*([0-9]{1,30})[ \t\r]*$", re.M)
_FIRST_LINES = re.compile(r"\s*([^\r\n]*)\s*([^\r\n]*)")


def decode(raw: bytes) -> str:
    """The text of a UTF-8 file, with or without a byte-order mark."""
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 text (line {line:,}): save it as UTF-8") from None


def read_text(raw: bytes, hints: Hints) -> Cloud:
    """A row per point, with or without a header, comments, or a first line with their count."""
    text = decode(raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
    if "#" in text or "//" in text:
        text = _COMMENT.sub(_header_in_comment, text)
    first, second = _first_lines(text)
    promised = None
    wide = [bool(re.search(r"[\s,;]", line.strip())) for line in (first, second)]
    if (_COUNT.match(first) and wide[1]) or (
        first[:1] in "xX" and wide[0] and _COUNT.match(second)
    ):
        promised = sum(map(int, _COUNT.findall(text)))  # A PTS file has a count for each scan.
        text = _COUNT.sub("", text)
        first, _ = _first_lines(text)
    if not first:
        raise ValueError("has no points")
    values = _plain_numbers(text, first)
    cloud = _read_sheet(text, hints) if values is None else from_matrix(values, hints)
    if promised not in (None, len(cloud)):
        raise ValueError(f"its first line promises {promised:,} points, but {len(cloud):,} follow")
    return cloud


def _first_lines(text: str) -> tuple[str, str]:
    lines = _FIRST_LINES.match(text)
    assert lines is not None
    return lines[1], lines[2]


def _header_in_comment(comment: re.Match[str]) -> str:
    return comment[1] if re.match(r"\s*x[\s,;]+y([\s,;]|$)", comment[1], re.I) else ""


def _plain_numbers(text: str, first: str) -> np.ndarray | None:
    """The usual file, which needs none of the care that a table from a spreadsheet does."""
    if first.startswith("0,1,"):  # It may be the header that pandas gives unnamed columns.
        return None
    try:
        delimiter = "," if "," in first else None
        return np.loadtxt(text.splitlines(), delimiter=delimiter, ndmin=2, comments=None)
    except ValueError:
        return None


def _read_sheet(text: str, hints: Hints) -> Cloud:
    from pyg_sets.datasets.readers.sheet import parse_sheet

    sheet = parse_sheet(text, decimal=hints.decimal)
    names = sheet.names
    if not sheet.has_header or names == [str(i) for i in range(len(names))]:
        cloud = from_matrix(np.column_stack([sheet.numbers(name) for name in names]), hints)
    else:
        cloud = from_named({name: sheet.values(name) for name in names}, hints)
    cloud.notes += sheet.notes
    return cloud
