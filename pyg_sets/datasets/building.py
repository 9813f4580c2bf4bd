"""From the items of a layout to a store."""

import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from pyg_sets.datasets.cloud import LABEL, Cloud
from pyg_sets.datasets.layouts import Item, Layout
from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.options import Reading
from pyg_sets.datasets.writer import Writer, writing

Edit = Callable[[Cloud, int], Cloud | None]
"""Given a cloud or mesh and its class id: what to sample instead, or ``None`` to leave it out."""

Outcome = Cloud | str | None
"""An item's points, the cause of its failure, or ``None`` if an edit left it out."""

TRIAL_SECONDS = 0.1
WORKER_SECONDS = 1e-3
"""An item that is read faster than this costs more to hand over than a worker saves."""


def write_layout(
    layout: Layout, reading: Reading, folder: Path, edit: Edit | None = None
) -> dict[str, Any]:
    """Read each item into the store in ``folder``; those that fail go under ``skipped``."""
    per_element = layout.schema["task"] == "element"
    cap = reading.max_points if reading.from_schema else reading.max_points or layout.max_points
    prepare = partial(_prepare, layout, reading, cap, edit)
    outcomes = tqdm(
        _outcomes(prepare, layout.items, parallel=edit is None),
        desc="Reading",
        total=len(layout.items) if isinstance(layout.items, Sized) else None,
        unit="set",
        leave=False,
        delay=1,
        disable=None,
    )
    notes: dict[str, list[str]] = {}
    is_text: dict[str, bool] = {}
    with writing(folder) as writer:
        for item, cloud in outcomes:
            if cloud is None:
                continue
            try:
                if isinstance(cloud, str):
                    raise ValueError(cloud)
                x = _matrix(cloud, writer, is_text)
            except ValueError as error:
                writer.meta["skipped"].append((item.name, str(error)))
                continue
            facts = item.label, item.split, item.condition
            writer.add(item.name, cloud.pos, cloud.normal, list(cloud.columns), x, *facts)
            for note in cloud.notes:
                notes.setdefault(note, []).append(item.name)
    meta = writer.meta
    meta["notes"] += layout.notes
    meta["notes"] += [f"{note}, in {listed(names, 3)}" for note, names in notes.items()]
    meta["schema"] = {"label_columns": reading.label_columns, "decimal": reading.decimal}
    meta["schema"] |= layout.schema
    if not per_element:
        meta["schema"] |= {"max_points": cap, "class_names": layout.classes}
    return meta


def _outcomes(
    prepare: Callable[[Item], Outcome], items: Iterable[Item], parallel: bool
) -> Iterator[tuple[Item, Outcome]]:
    """In order. Once items prove slow and many, forked workers take over, one per torch thread."""
    workers = min(torch.get_num_threads(), 16)
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    pending = items if isinstance(items, list) and parallel and can_fork and workers > 1 else []
    spent = 0.0
    for done, item in enumerate(items, 1):
        start = time.perf_counter()
        outcome = prepare(item)
        spent += time.perf_counter() - start
        yield item, outcome
        each = spent / done
        slow = spent > TRIAL_SECONDS and each > WORKER_SECONDS
        if slow and each * (len(pending) - done) > 5 * TRIAL_SECONDS:
            loader: DataLoader = DataLoader(
                pending[done:],  # type: ignore[arg-type]
                batch_size=min(64, 1 + int(0.03 / each)),
                num_workers=workers,
                collate_fn=lambda batch: [prepare(item) for item in batch],
                multiprocessing_context="fork",
                generator=torch.Generator(),  # Or it would draw from the user's seed.
            )
            yield from zip(pending[done:], itertools.chain.from_iterable(loader), strict=True)
            return


def _prepare(
    layout: Layout, reading: Reading, cap: int | None, edit: Edit | None, item: Item
) -> Outcome:
    if item.problem:
        return item.problem
    try:
        loaded = item.load()
    except ValueError as error:
        return str(error)
    cloud = loaded if edit is None else edit(loaded, layout.classes.index(item.label))
    if cloud is None:
        return None
    if layout.schema["task"] == "element":
        if LABEL in cloud.columns or not reading.labelled:
            return cloud
        wanted = repr(reading.label_columns[0]) if reading.label_columns else "named label"
        return (
            f"has no column {wanted} and no .seg or .labels file beside it; its other columns are "
            f"{listed(cloud.columns)}. --label-column (label_column=) takes a name or a number"
        )
    if cloud.face is None:
        return cloud.thinned(cap) if cap and len(cloud) > cap else cloud
    try:
        return cloud.sampled(reading.num_points, reading.normals)
    except ValueError as error:
        return str(error)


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
