"""The dataset class that every source ends in."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, Dataset

from pyg_sets.data import SetLayout, make_batch
from pyg_sets.datasets.cache import Store
from pyg_sets.datasets.encoding import Encoder, chunks
from pyg_sets.datasets.fingerprints import (
    FINGERPRINT,
    SKETCH,
    fingerprints,
    packed,
    sketches,
    unpacked,
)
from pyg_sets.datasets.schema import Schema

Indices = Sequence[int] | np.ndarray | Tensor


class SetDataset(Dataset):
    """Sets read from a memory-mapped cache and prepared as a :class:`Schema` says.

    It is a PyG ``Dataset``: it indexes, slices, shuffles and feeds PyG's ``DataLoader``.
    :meth:`batch` is the fast way to the same batches. Sets have, where they apply, ``pos``,
    ``normal`` and ``x`` (float32), ``condition`` (one-hot, a row per set) and ``y``: a class id per
    set, a class id per element, or a float32 row of scaled targets per set.

    >>> from pyg_sets.datasets import open_data
    >>> rows = {"bag": [1, 1, 2], "label": ["a", "a", "b"], "size": [0.5, 1.0, 3.0]}
    >>> open_data(rows, set_column="bag", test_fraction=0).train.batch([1, 0])
    DataBatch(x=[3, 1], y=[2], batch=[3], ptr=[3])
    """

    def __init__(
        self,
        encoder: Encoder,
        ids: np.ndarray,
        transform: Callable[[Data], Data] | None = None,
    ) -> None:
        """Use :func:`open_data` or :func:`open_inputs`. ``ids`` are sets of the encoder's store."""
        super().__init__(transform=transform)
        self.schema: Schema = encoder.schema
        self.skipped: list[tuple[str, str]] = []
        self._encoder = encoder
        self._store: Store = encoder.store
        self._ids = np.asarray(ids, np.int64)
        self._resident: _Resident | None = None

    @property
    def names(self) -> list[str]:
        """Each item's path, or its id in the table."""
        return [self._encoder.names[i] for i in self._selected()]

    @property
    def sizes(self) -> np.ndarray:
        """The number of elements in each item."""
        return self._store.sizes(self._selected())

    @property
    def labels(self) -> Tensor | None:
        """``y`` of every item, for tasks that have one row per set."""
        y = self._encoder.sets(self._selected()).get("y")
        return None if y is None else torch.from_numpy(y)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.schema.class_names

    @property
    def num_classes(self) -> int:
        return len(self.schema.class_names)

    @property
    def nbytes(self) -> int:
        """The memory that :meth:`to` needs on a device."""
        schema = self.schema
        per_element = 4 * schema.in_channels + 8 * (schema.task == "element")
        per_set = 8 + 4 * (len(schema.targets) + schema.condition_channels)
        return int(self.sizes.sum()) * per_element + len(self) * per_set

    def len(self) -> int:
        return self._ids.size

    def get(self, idx: int) -> Data:
        return Data(**self._gather(self._ids[[idx]])[1])

    def batch(self, indices: Indices) -> Batch:
        """The items at ``indices`` as one ``Batch``, with no ``Data`` built for each.

        ``transform``, if the dataset has one, runs on each item, which takes the slow way.
        """
        places = np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)
        if places.ndim != 1 or places.size == 0 or places.dtype.kind not in "iu":
            raise ValueError(f"expected one or more integer indices, got {indices!r}")
        if self.transform is not None:
            return Batch.from_data_list([self[int(i)] for i in places])
        sets, tensors = self._gather(self._selected()[places])
        return make_batch(sets, **tensors)

    def to(self, device: torch.device | str) -> "SetDataset":
        """A copy held in the memory of ``device``, whose :meth:`batch` never waits for it."""
        moved = copy.copy(self)
        moved._ids, moved._indices = self._selected(), None
        moved._resident = _Resident(self._encoder, np.unique(moved._ids), torch.device(device))
        return moved

    def fingerprints(self) -> np.ndarray:
        """A hash of each item's inputs, without ``transform``, that ignores their order."""
        return self._each(fingerprints)

    def sketches(self) -> np.ndarray:
        """As :meth:`fingerprints`, but a few numbers that rounding the inputs barely moves."""
        return self._each(sketches)

    def trained_schema(self, earlier: Schema | None = None) -> Schema:
        """The schema of a model that is trained on these sets, after those of ``earlier``."""
        rules = [schema.split for schema in (self.schema, earlier) if schema]
        split = replace(
            self.schema.split,
            trained=packed(self.fingerprints(), *(unpacked(r.trained, FINGERPRINT) for r in rules)),
            sketches=packed(self.sketches(), *(unpacked(r.sketches, SKETCH) for r in rules)),
        )
        return replace(self.schema, split=split)

    def index_select(self, idx: Any) -> "SetDataset":
        subset = super().index_select(idx)
        subset._ids, subset._indices = subset._selected(), None
        return subset

    def _each(self, summarise: Callable[[np.ndarray, dict[str, Tensor]], np.ndarray]) -> np.ndarray:
        parts = map(self._gather, chunks(self._selected(), self.sizes, self.schema.in_channels))
        return np.concatenate([summarise(sets.host_ptr[:-1], found) for sets, found in parts])

    def _selected(self) -> np.ndarray:
        return self._ids if self._indices is None else self._ids[list(self._indices)]

    def _gather(self, ids: np.ndarray) -> tuple[SetLayout, dict[str, Tensor]]:
        if self._resident is not None:
            return self._resident.gather(ids)
        arrays = self._encoder.elements(ids) | self._encoder.sets(ids)
        sets = SetLayout.from_sizes(self._store.sizes(ids))
        return sets, {key: torch.from_numpy(values) for key, values in arrays.items()}


class _Resident:
    """Prepared sets on a device, with their sizes on the host."""

    def __init__(self, encoder: Encoder, ids: np.ndarray, device: torch.device) -> None:
        self.ids, self.device = ids, device
        self.sizes = encoder.store.sizes(ids)
        self.starts = self.sizes.cumsum() - self.sizes
        self.sets = {k: torch.from_numpy(v).to(device) for k, v in encoder.sets(ids).items()}
        self.elements: dict[str, Tensor] = {}
        start = 0
        for part in encoder.chunks(ids):
            for key, values in encoder.elements(part).items():
                rows = torch.from_numpy(values)
                if key not in self.elements:
                    shape = int(self.sizes.sum()), *rows.shape[1:]
                    self.elements[key] = rows.new_empty(shape, device=device)
                self.elements[key][start : start + len(rows)] = rows
            start += len(rows)

    def gather(self, ids: np.ndarray) -> tuple[SetLayout, dict[str, Tensor]]:
        places = np.searchsorted(self.ids, ids)
        sets = SetLayout.from_sizes(self.sizes[places], self.device)
        host = torch.from_numpy(np.stack([places, self.starts[places] - sets.host_ptr[:-1]]))
        chosen, shifts = host.to(self.device, non_blocking=self.device.type == "cuda")
        rows = torch.arange(sets.num_elements, device=self.device) + shifts[sets.batch]
        tensors = {key: values.index_select(0, rows) for key, values in self.elements.items()}
        return sets, tensors | {k: v.index_select(0, chosen) for k, v in self.sets.items()}
