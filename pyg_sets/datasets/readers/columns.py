"""Which of a file's columns are coordinates, normals, labels and features."""

import importlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyg_sets.datasets import limits
from pyg_sets.datasets.cloud import LABEL, Cloud
from pyg_sets.datasets.names import fold
from pyg_sets.datasets.schema import NORMAL_NAMES

WIDEST_CLOUD = 16
"""Unnamed columns are coordinates and extras up to this many, and a bag's features beyond."""

_ALIASES = {
    **{f"normal{gap}{axis}": f"n{axis}" for axis in "xyz" for gap in ("", "_", " ")},
    **{name[0]: name for name in ("red", "green", "blue")},
    **{f"diffuse_{name}": name for name in ("red", "green", "blue")},
}
_LABEL_NAMES = (LABEL, "labels", "class", "classification", "seg", "segment", "part")


@dataclass(frozen=True)
class Hints:
    """What the user said about the columns of their files."""

    label_column: str | None = None
    kind: str | None = None
    decimal: str | None = None


def column_name(name: str) -> str:
    """The one spelling of a column's name: ``Normal_X`` is ``nx``, and ``Z (m)`` is ``z``."""
    name = fold(name).removeprefix("scalar_")
    name = re.sub(r"^([xyz]) ?[(\[].*[)\]]$", r"\1", name)
    return _ALIASES.get(name, name)


def from_named(columns: Mapping[str, np.ndarray], hints: Hints) -> Cloud:
    """A cloud if the columns include x and y, else a bag."""
    limits.check(len(columns), limits.MAX_COLUMNS, "columns")
    names = [column_name(name) for name in columns]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"has more than one column named {twice[0]!r}")
    if not names:
        raise ValueError("has no columns")
    rest = {
        name: values if values.dtype.kind in "OU" else values.astype(np.float64)
        for name, values in zip(names, columns.values(), strict=True)
    }
    size = len(next(iter(rest.values())))
    wanted = _LABEL_NAMES if hints.label_column is None else (column_name(hints.label_column),)
    if label := next((name for name in wanted if name in rest), None):
        rest[LABEL] = rest.pop(label)
    elif wanted[0].isdecimal() and 1 <= int(wanted[0]) <= len(names):
        rest[LABEL] = rest.pop(names[int(wanted[0]) - 1])
    elif LABEL in rest:  # Not the labels that were asked for.
        rest["other labels"] = rest.pop(LABEL)
    if hints.kind == "bags" or not {"x", "y"} <= rest.keys():
        return Cloud(np.empty((size, 0)), columns=rest)

    def take(keys: list[str]) -> np.ndarray:
        if text := [key for key in keys if rest[key].dtype.kind != "f"]:
            raise ValueError(f"column {text[0]!r} must hold numbers, got {rest[text[0]][0]!r}")
        return np.column_stack([rest.pop(key) for key in keys])

    pos = take([axis for axis in "xyz" if axis in rest])
    normal = take(list(NORMAL_NAMES)) if set(NORMAL_NAMES) <= rest.keys() else None
    return Cloud(pos, None, normal, rest)


def from_matrix(values: np.ndarray, hints: Hints) -> Cloud:
    """Name columns by their place: x, y, z, unit normals, then intensity and colour."""
    if values.ndim == 3 and len(values) == 1:
        values = values[0]
    if values.ndim != 2 or values.dtype.kind not in "fiub":
        raise ValueError(
            f"expected numbers of shape [points, columns], got {values.dtype} {list(values.shape)}"
        )
    limits.check(values.shape[1], limits.MAX_COLUMNS, "columns")
    values = values.astype(np.float64)
    places, labels = list(range(values.shape[1])), {}
    if (hints.label_column or "").isdecimal() and int(hints.label_column or 0) - 1 in places:
        labels = {LABEL: values[:, places.pop(int(hints.label_column or 0) - 1)]}
    dims = min(3, len(places))
    if hints.kind == "bags" or dims < 2 or (hints.kind is None and len(places) > WIDEST_CLOUD):
        columns = {f"column{i + 1}": values[:, place] for i, place in enumerate(places)}
        return Cloud(values[:, :0], columns=columns | labels)

    pos, rest, normal = values[:, places[:dims]], places[dims:], None
    for triple in (rest[:3], rest[-3:]):
        if len(triple) == 3 and _are_normals(values[:, triple]):
            normal, rest = values[:, triple], [place for place in rest if place not in triple]
            break
    usual = {1: ["intensity"], 3: ["red", "green", "blue"]}
    names = usual.get(len(rest)) or [f"column{places.index(place) + 1}" for place in rest]
    return Cloud(pos, None, normal, dict(zip(names, values[:, rest].T, strict=True)) | labels)


def _are_normals(vectors: np.ndarray) -> bool:
    if not len(vectors) or np.abs(vectors).max() > 1.1:
        return False
    return bool(np.mean(np.abs(np.linalg.norm(vectors, axis=1) - 1) < 0.02) > 0.75)


def split_header(raw: bytes, last: bytes) -> tuple[list[bytes], bytes]:
    """The lines up to one that matches ``last``, if any does, and the bytes after it.

    >>> split_header(b"ply\\rend\\r\\n1", b"end")
    ([b'ply', b'end'], b'\\n1')
    """
    # Where lines end in CR alone, a binary body may start with LF.
    end = re.search(rb"\n[ \t]*%b[ \t]*\r?\n|\r[ \t]*%b[ \t]*\r" % (last, last), raw)
    size = end.end() if end else 0
    return [line.strip() for line in raw[:size].splitlines()], raw[size:]


def optional(module: str, purpose: str) -> Any:
    """A module of the ``formats`` extra."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(
            f"reading {purpose} needs {module}: pip install 'pyg-sets[formats]'"
        ) from None


@contextmanager
def damaged(kind: str) -> Iterator[None]:
    """Whatever another library raises on a bad file becomes a ``ValueError``."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise ValueError(f"is damaged, cut off or not {kind} ({cause})") from None
