"""The facts about a dataset that are worth knowing before training on it."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pyg_sets.datasets.dataset import SetDataset
from pyg_sets.datasets.encoding import rows_of
from pyg_sets.datasets.messages import DataWarning
from pyg_sets.datasets.names import SPLITS
from pyg_sets.datasets.opening import open_data

_SAMPLED_SETS = 64
_SAMPLED_CENTRES = 32


def inspect_data(
    source: Any = None, *, radii: Sequence[float] = (0.1, 0.2, 0.4), **options: Any
) -> dict[str, Any]:
    """Facts about ``source`` as plain JSON values. ``options`` go to :func:`open_data`.

    A *spread* below is ``{"min", "median", "max"}``. The keys are:

    - ``name``, ``kind``, ``task``, and the names of ``features``, ``classes`` and ``targets``.
    - ``splits``: for each, its ``sets``, ``elements``, ``sizes`` (a spread) and ``classes`` (sets,
      or elements, of each class).
    - ``extents``: for each axis, the spread of the clouds' widths, in the files' own units.
    - ``neighbours``: for each of ``radii`` on the prepared clouds, its ``radius``, the spread of
      points in a ball, and the share of balls that are ``alone``, with only their centre.
    - ``empty_cells``: their count in each column that has any.
    - ``unreadable``: the ``name`` and ``cause`` of each file or set that cannot be used.
    - ``duplicates``: groups of identical sets that lie in several splits, as ``names`` and
      ``splits``.
    - ``notes``: what was left out or assumed, and what looks wrong.

    >>> rows = {"bag": [1, 1, 2], "label": ["a", "a", "b"], "size": [0.5, 1.0, 3.0]}
    >>> inspect_data(rows, set_column="bag")["splits"]["train"]["sizes"]
    {'min': 1, 'median': 1.5, 'max': 2}
    """
    options["skip_bad"] = True
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        data = open_data(source, **options)
    schema, notes = data.schema, list(data.notes)
    parts = {name: part for name in SPLITS if (part := getattr(data, name)) is not None}
    first = next(iter(parts.values()))
    neighbours = _neighbours(first, radii) if schema.pos_channels else []
    if lonely := [f"{ball['radius']:g}" for ball in neighbours if ball["alone"] > 0.5]:
        notes.append(f"most balls of radius {', '.join(lonely)} hold only their centre")
    return {
        "name": data.name,
        "kind": schema.kind,
        "task": schema.task,
        "features": list(schema.feature_names),
        "classes": list(schema.class_names),
        "targets": list(schema.target_names),
        "splits": {name: _counts(part) for name, part in parts.items()},
        "extents": _extents(list(parts.values())) if schema.pos_channels else {},
        "neighbours": neighbours,
        "empty_cells": _empty_cells(list(parts.values())),
        "unreadable": [{"name": name, "cause": cause} for name, cause in data.skipped],
        "duplicates": _duplicates(parts),
        "notes": notes,
    }


def _spread(values: np.ndarray) -> dict[str, float]:
    low, high = values.min().item(), values.max().item()
    return {"min": low, "median": float(np.median(values)), "max": high}


def _counts(part: SetDataset) -> dict[str, Any]:
    encoder, classes = part._encoder, np.zeros(part.num_classes, np.int64)
    if part.schema.task != "regression":
        read = encoder.elements if part.schema.task == "element" else encoder.sets
        for ids in encoder.chunks(part._ids):
            classes += np.bincount(read(ids)["y"], minlength=len(classes))
    return {
        "sets": len(part),
        "elements": int(part.sizes.sum()),
        "sizes": _spread(part.sizes),
        "classes": dict(zip(part.class_names, classes.tolist(), strict=True)),
    }


def _extents(parts: list[SetDataset]) -> dict[str, dict[str, float]]:
    store, schema, widths = parts[0]._store, parts[0].schema, []
    for part in parts:
        for ids in part._encoder.chunks(part._ids):
            pos, sizes = rows_of(store, "pos", ids), store.sizes(ids)
            starts = sizes.cumsum() - sizes
            unit = np.maximum.reduceat(pos, starts) - np.minimum.reduceat(pos, starts)
            widths.append(unit * store.arrays["frame"][ids, :1])
    axes = np.concatenate(widths).T[: schema.pos_channels]
    return {name: _spread(axis) for name, axis in zip(schema.feature_names, axes, strict=False)}


def _neighbours(part: SetDataset, radii: Sequence[float]) -> list[dict[str, float]]:
    counts = []
    for i in np.unique(np.linspace(0, len(part) - 1, _SAMPLED_SETS).astype(int)):
        pos = part.get(i).pos.double()
        for centre in pos[:: max(1, len(pos) // _SAMPLED_CENTRES)]:
            distances = torch.linalg.vector_norm(pos - centre, dim=1)
            counts.append([int((distances <= radius).sum()) for radius in radii])
    return [
        {"radius": float(radius), **_spread(found), "alone": float(np.mean(found == 1))}
        for radius, found in zip(radii, np.array(counts).T, strict=True)
    ]


def _empty_cells(parts: list[SetDataset]) -> dict[str, int]:
    store, empty = parts[0]._store, Counter[str]()
    for part in parts:
        for ids in part._encoder.chunks(part._ids):
            counts = np.isnan(rows_of(store, "x", ids)).sum(0).tolist()
            empty.update(dict(zip(store.meta["columns"], counts, strict=True)))
    return dict(+empty)


def _duplicates(parts: dict[str, SetDataset]) -> list[dict[str, list[str]]]:
    groups: dict[str, list[tuple[str, str]]] = {}
    for split, part in parts.items():
        for name, i in zip(part.names, part._ids, strict=True):
            groups.setdefault(part._store.meta["digests"][i], []).append((name, split))
    return [
        {"names": [name for name, _ in group], "splits": [split for _, split in group]}
        for group in groups.values()
        if len({split for _, split in group}) > 1
    ]
