"""Writing sets into a store, one at a time."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pyg_sets.datasets.cache import DTYPES
from pyg_sets.datasets.cloud import LABEL
from pyg_sets.datasets.schema import NORMAL_NAMES


class Writer:
    """Appends sets to the files of a store, so that only one set is in memory at a time.

    ``meta`` has one entry per set under ``names``, ``labels`` (a class name, a list of targets or
    ``None``), ``splits``, ``conditions``, ``digests`` (of the contents) and ``layout_ids`` (an
    index into ``layouts``, the names of the columns that a set came with).
    """

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self.files = {k: stack.enter_context((folder / f"{k}.bin").open("wb")) for k in DTYPES}
        per_set = ("names", "labels", "splits", "conditions", "digests", "layout_ids")
        self.meta: dict[str, Any] = {key: [] for key in (*per_set, "skipped", "notes")}
        self.categories: dict[str, dict[str, int]] = {}
        self._label_values: set[float] = set()
        self._sizes: list[int] = []
        self._layouts: dict[tuple[int, bool, tuple[str, ...]], int] = {}

    def add(
        self,
        name: str,
        pos: np.ndarray,
        normal: np.ndarray | None,
        columns: Sequence[str],
        x: np.ndarray,
        label: str | list[float] | None = None,
        split: str | None = None,
        condition: str | None = None,
    ) -> None:
        """Append one set. ``pos`` is centred and scaled here, in float64."""
        parts = {"normal": normal, "x": x}
        parts["pos"], parts["frame"] = _normalized(pos)
        contents = hashlib.sha1(usedforsecurity=False)
        for key, values in parts.items():
            if values is not None and values.size:
                raw = np.ascontiguousarray(values, DTYPES[key]).data
                self.files[key].write(raw)
                contents.update(raw)
        if LABEL in columns:
            labels = x[:, columns.index(LABEL)]
            self._label_values.update(np.unique(labels[~np.isnan(labels)]).tolist())
        layout = pos.shape[1], normal is not None, tuple(columns)
        self._sizes.append(len(pos))
        self.meta["names"].append(name)
        self.meta["labels"].append(label)
        self.meta["splits"].append(split)
        self.meta["conditions"].append(condition)
        self.meta["digests"].append(contents.hexdigest()[:16])
        self.meta["layout_ids"].append(self._layouts.setdefault(layout, len(self._layouts)))

    def encode(self, column: str, codes: np.ndarray, words: Sequence[str]) -> np.ndarray:
        """Places in ``words`` as numbers that all sets share, with NaN for -1 and for ``""``."""
        known = self.categories.setdefault(column, {})
        numbers = [known.setdefault(word, len(known)) if word else np.nan for word in words]
        return np.array([*numbers, np.nan])[codes]

    def _finish(self) -> None:
        ptr = np.array([0, *itertools.accumulate(self._sizes)], DTYPES["ptr"])
        self.files["ptr"].write(ptr.data)
        for file in self.files.values():
            file.close()
        layouts = list(self._layouts)
        axes = [[str(axis) for axis in range(dims)] for dims, _, _ in layouts]
        names = {
            "pos": axes,
            "frame": [["radius", *own] for own in axes],
            "normal": [list(NORMAL_NAMES) if normal else [] for _, normal, _ in layouts],
            "x": [list(columns) for _, _, columns in layouts],
        }
        shapes: dict[str, list[int]] = {"ptr": [len(ptr)]}
        for key, found in names.items():
            sizes = [1] * len(self._sizes) if key == "frame" else self._sizes
            union = list(dict.fromkeys(itertools.chain(*found)))
            if any(own != union for own in found):
                self._widen(key, sizes, found, union)
            shapes[key] = [sum(sizes), len(union)]
        self.meta |= {"shapes": shapes, "columns": union, "layouts": layouts}
        self.meta["label_values"] = sorted(self._label_values)
        self.meta["categories"] = {name: list(words) for name, words in self.categories.items()}

    def _widen(self, key: str, sizes: list[int], found: list[list[str]], union: list[str]) -> None:
        """Give every set the same columns, with NaN in those that it lacks."""
        path = self.folder / f"{key}.bin"
        ragged = path.rename(path.with_suffix(".ragged"))
        place = {name: i for i, name in enumerate(union)}
        places = [[place[name] for name in own] for own in found]
        with ragged.open("rb") as source, path.open("wb") as target:
            for size, layout in zip(sizes, self.meta["layout_ids"], strict=True):
                own = places[layout]
                rows = np.full((size, len(union)), np.nan, DTYPES[key])
                raw = source.read(size * len(own) * rows.itemsize)
                rows[:, own] = np.frombuffer(raw, rows.dtype).reshape(size, len(own))
                target.write(rows.data)
        ragged.unlink()


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """A writer whose ``meta`` is complete once the block ends."""
    with ExitStack() as stack:
        writer = Writer(folder, stack)
        yield writer
        writer._finish()


def _normalized(pos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``pos`` in its unit ball, and the radius and centre that it had."""
    if pos.size == 0:
        return pos, np.zeros(1)
    axes = np.array(pos.T, np.float64, order="C")
    corner = axes.min(1, keepdims=True)  # Offsets from it are exact for identical points.
    axes -= corner
    mean = axes.mean(1, keepdims=True)
    axes -= mean
    radius = np.sqrt(np.square(axes).sum(0).max())
    return (axes / (radius or 1)).T, np.append(radius, corner + mean)
