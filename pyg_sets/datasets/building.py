"""From the items of a layout to a store."""

import sys
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from pyg_sets.datasets.cloud import LABEL, Cloud
from pyg_sets.datasets.layouts import Layout
from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.options import Reading
from pyg_sets.datasets.writer import Writer, writing

Edit = Callable[[Cloud, int], Cloud | None]
"""Given a cloud or mesh and its class id: what to sample instead, or ``None`` to leave it out."""


def write_layout(
    layout: Layout, reading: Reading, folder: Path, edit: Edit | None = None
) -> dict[str, Any]:
    """Read each item in turn into the store in ``folder``; those that fail go under ``skipped``."""
    per_element = layout.schema["task"] == "element"
    cap = reading.max_points if reading.from_schema else reading.max_points or layout.max_points
    total = len(layout.items) if isinstance(layout.items, Sized) else None
    notes: dict[str, list[str]] = {}
    with writing(folder) as writer:
        is_text: dict[str, bool] = {}
        quiet = not (sys.stderr and sys.stderr.isatty())
        for item in tqdm(layout.items, "Reading", total, False, unit="set", delay=1, disable=quiet):
            try:
                if item.problem:
                    raise ValueError(item.problem)
                cloud = item.load()
            except ValueError as error:
                writer.meta["skipped"].append((item.name, str(error)))
                continue
            edited = cloud if edit is None else edit(cloud, layout.classes.index(item.label))
            if edited is None:
                continue
            try:
                cloud = edited if per_element else _points(edited, reading, cap)
                if per_element and reading.labelled and LABEL not in cloud.columns:
                    raise ValueError(_no_labels(cloud, reading))
                x = _matrix(cloud, writer, is_text)
            except ValueError as error:
                writer.meta["skipped"].append((item.name, str(error)))
                continue
            facts = item.label, item.split, item.condition
            writer.add(item.name, cloud.pos, cloud.normal, list(cloud.columns), x, *facts)
            for note in cloud.notes:
                notes.setdefault(note, []).append(item.name)
    writer.meta["notes"] += layout.notes
    writer.meta["notes"] += [f"{note}, in {listed(names, 3)}" for note, names in notes.items()]
    writer.meta["schema"] = {"label_columns": reading.label_columns, **layout.schema}
    if layout.classes and not per_element:
        writer.meta["schema"]["class_names"] = layout.classes
    writer.meta["schema"] |= {"max_points": None if per_element else cap}
    return writer.meta


def _points(cloud: Cloud, reading: Reading, cap: int | None) -> Cloud:
    if cloud.face is not None:
        if cloud.pos.shape[1] != 3 or any(v.dtype.kind != "f" for v in cloud.columns.values()):
            raise ValueError("has faces, so its vertices must have x, y, z and only numbers")
        return cloud.sampled(reading.num_points, reading.normals)
    return cloud.thinned(cap) if cap and len(cloud) > cap else cloud


def _no_labels(cloud: Cloud, reading: Reading) -> str:
    wanted = repr(reading.label_columns[0]) if reading.label_columns else "named label"
    return (
        f"has no column {wanted} and no .seg or .labels file beside it; its other columns are "
        f"{listed(cloud.columns)}. --label-column (label_column=) takes a name or a number"
    )


def _matrix(cloud: Cloud, writer: Writer, is_text: dict[str, bool]) -> np.ndarray:
    x = np.empty((len(cloud), len(cloud.columns)))
    for i, (name, values) in enumerate(cloud.columns.items()):
        text = values.dtype.kind != "f"
        if is_text.setdefault(name, text) != text:
            raise ValueError(f"column {name!r} has text in some files and numbers in others")
        if text:
            words, codes = np.unique(values, return_inverse=True)
            values = writer.encode(name, codes, words.tolist())
        if name == LABEL and np.isnan(values).any():
            raise ValueError(f"point {np.isnan(values).argmax() + 1:,} has no label")
        x[:, i] = values
    return x
