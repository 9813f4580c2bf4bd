"""Old samples beside new ones, as one dataset that keeps the fast way to a batch."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Dataset

from pyg_sets.data import SetLayout
from pyg_sets.datasets import Schema, SetDataset


class Joined(SetDataset):
    """Datasets one after another under ``schema``, which grew from the schema of each.

    Inputs that a part lacks are zeros, and targets that it lacks are NaN.
    """

    def __init__(self, schema: Schema, parts: Sequence[SetDataset]) -> None:
        Dataset.__init__(self)
        for part in parts:
            check_grew(schema, part.schema)
            if part.transform is not None:
                raise ValueError("set the transform on the joined dataset, not on its parts")
        self.schema, self.skipped, self._parts = schema, [], list(parts)
        self._starts = np.cumsum([0, *map(len, parts)])
        self._ids = np.arange(self._starts[-1])

    @property
    def names(self) -> list[str]:
        names = [name for part in self._parts for name in part.names]
        return [names[i] for i in self._selected()]

    @property
    def sizes(self) -> np.ndarray:
        return np.concatenate([part.sizes for part in self._parts])[self._selected()]

    @property
    def labels(self) -> Tensor | None:
        found = [self._targets(y) for part in self._parts if (y := part.labels) is not None]
        return torch.cat(found)[self._selected()] if found else None

    def to(self, device: torch.device | str) -> "Joined":
        moved = copy.copy(self)
        moved._parts = [part.to(device) for part in self._parts]
        return moved

    def _gather(self, ids: np.ndarray) -> tuple[SetLayout, dict[str, Tensor]]:
        owners = np.searchsorted(self._starts, ids, side="right") - 1
        grouped = np.argsort(owners, kind="stable")
        layouts, blocks = [], []
        for owner in np.unique(owners):
            part = self._parts[owner]
            sets, tensors = part._gather(
                part._selected()[ids[owners == owner] - self._starts[owner]]
            )
            layouts.append(sets)
            blocks.append(self._padded(sets, tensors))
        if len(blocks) == 1:
            return layouts[0], blocks[0]
        # Each part gathers its own sets at once; then all go back into the order of `ids`.
        sizes, back = np.concatenate([sets.host_sizes for sets in layouts]), np.argsort(grouped)
        sets = SetLayout.from_sizes(sizes[back], layouts[0].device)
        host = torch.from_numpy(
            np.stack([back, (sizes.cumsum() - sizes)[back] - sets.host_ptr[:-1]])
        )
        by_set, shifts = host.to(sets.device, non_blocking=sets.device.type == "cuda")
        by_element = torch.arange(sets.num_elements, device=sets.device) + shifts[sets.batch]
        per_set = ("condition",) if self.schema.task == "element" else ("condition", "y")
        return sets, {
            key: torch.cat([block[key] for block in blocks]).index_select(
                0, by_set if key in per_set else by_element
            )
            for key in blocks[0]
        }

    def _padded(self, sets: SetLayout, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        schema, none = self.schema, torch.zeros(sets.num_elements, 0, device=sets.device)
        for key, width in (("normal", 3 * schema.normals), ("x", len(schema.features))):
            if width:
                tensors[key] = _widened(tensors.get(key, none), width, 0)
        return tensors | {"y": self._targets(tensors["y"])}

    def _targets(self, y: Tensor) -> Tensor:
        return _widened(y, len(self.schema.targets), torch.nan) if self.schema.targets else y


class Encoded(Joined):
    """``dataset``, whose batches also have each set's row of ``rows``, as ``encoded``."""

    def __init__(self, dataset: SetDataset, rows: Tensor) -> None:
        super().__init__(dataset.schema, [dataset])
        self._rows = rows

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._rows.nbytes

    def to(self, device: torch.device | str) -> "Encoded":
        moved: Any = super().to(device)
        moved._rows = self._rows.to(device)
        return moved

    def _gather(self, ids: np.ndarray) -> tuple[SetLayout, dict[str, Tensor]]:
        sets, tensors = super()._gather(ids)
        places = torch.from_numpy(ids).to(sets.device, non_blocking=sets.device.type == "cuda")
        return sets, tensors | {"encoded": self._rows[places]}


def check_grew(schema: Schema, old: Schema) -> None:
    """Raise unless ``schema`` prepares what ``old`` knows in the same way and the same places."""
    fixed = ("task", "pos_channels", "condition_names", "normalize", "pos_scale")
    faults = [name for name in fixed if getattr(schema, name) != getattr(old, name)]
    for name in ("class_names", "targets", "features"):
        known: Any = getattr(old, name)
        faults += [name] * (getattr(schema, name)[: len(known)] != known)
    if faults or old.normals > schema.normals:
        raise ValueError(
            f"the new data and the old differ in {[*faults, 'normals'][0]}: open the new data "
            "with open_data(source, schema=schema_of(model), grow=True)"
        )


def few_samples(dataset: SetDataset, count: int, seed: int = 0) -> SetDataset:
    """``count`` random sets of each class; where sets have no class, ``count`` in all."""
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
        raise ValueError(f"the number of old samples must be 1 or more, got {count!r}")
    order = np.random.default_rng(seed).permutation(len(dataset))
    if dataset.schema.task != "classification":
        return dataset[np.sort(order[:count])]
    assert dataset.labels is not None
    labels = dataset.labels.numpy()[order]
    return dataset[np.sort(np.concatenate([order[labels == c][:count] for c in np.unique(labels)]))]


def _widened(values: Tensor, width: int, fill: float) -> Tensor:
    return torch.nn.functional.pad(values, (0, width - values.size(1)), value=fill)
