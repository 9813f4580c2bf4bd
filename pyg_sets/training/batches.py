"""Batches from any dataset, in an order that depends only on the seed and the step."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data

from pyg_sets.data import SetLayout
from pyg_sets.data.convert import ELEMENT_KEYS
from pyg_sets.datasets import SetDataset

INPUT_KEYS = (*ELEMENT_KEYS, "condition")


def mix(*numbers: int) -> int:
    """One seed from several numbers."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=7).digest())


def item_names(dataset: Any) -> list[str]:
    """The names of a dataset's sets, or their indices where it has none."""
    return dataset.names if isinstance(dataset, SetDataset) else [*map(str, range(len(dataset)))]


def fetch(dataset: Any, indices: Sequence[int] | np.ndarray, seed: int = 0) -> Batch:
    """The items at ``indices``. What a dataset draws at random depends on ``seed`` and the item."""
    if isinstance(dataset, SetDataset) and dataset.transform is None:
        return dataset.batch(indices)
    items = []
    with _generators_kept():
        for index in map(int, indices):
            # PyG's transforms draw from all three.
            item_seed = mix(seed, index)
            torch.default_generator.manual_seed(item_seed)
            random.seed(item_seed)
            np.random.seed(item_seed % 2**32)  # noqa: NPY002
            items.append(dataset[index])
    if not isinstance(items[0], Data):
        raise TypeError(f"expected a dataset of PyG Data objects, got {type(items[0]).__name__}")
    return Batch.from_data_list(items)


def layout_of(batch: Data) -> SetLayout:
    """Which elements of ``batch`` belong to which set."""
    for key in ELEMENT_KEYS:
        if key in batch:
            return SetLayout.from_data(batch, batch[key])
    raise ValueError(f"data needs pos, normal or x, but has only {sorted(batch.keys())}")


def move(batch: Batch, device: torch.device, dtype: torch.dtype) -> Batch:
    """``batch`` with its inputs as a model wants them, and its layout read before it leaves."""
    sets = layout_of(batch)
    if sets.device != device:
        # Only from pinned memory does a copy to a card go on while the card works.
        queued = device.type == "cuda" and sets.device.type == "cpu"
        batch = (batch.pin_memory() if queued else batch).to(device, non_blocking=queued)
        sets = (
            sets.to(device) if sets.order is not None else sets.from_sizes(sets.host_sizes, device)
        )
    batch.ptr, batch.batch, batch._layout = sets.ptr, sets.batch, sets
    for key in INPUT_KEYS:
        if key in batch and batch[key].dtype != dtype:
            batch[key] = batch[key].to(dtype)
    return batch


def resident(dataset: Any, device: torch.device) -> Any:
    """``dataset`` in the memory of a CUDA device, if it takes under a quarter of what is free."""
    plain = isinstance(dataset, SetDataset) and dataset.transform is None
    if plain and device.type == "cuda" and 4 * dataset.nbytes < torch.cuda.mem_get_info(device)[0]:
        return dataset.to(device)
    return dataset


class BatchPlan:
    """The batch of each step of one process, for as many epochs as are asked for.

    An epoch is cut into batches that differ by at most one set, so that the last is not tiny.

    >>> plan = BatchPlan(range(5), batch_size=4, seed=0)
    >>> plan.steps_per_epoch, sorted([*plan.indices(0).tolist(), *plan.indices(1).tolist()])
    (2, [0, 1, 2, 3, 4])
    """

    def __init__(
        self, dataset: Any, batch_size: int, seed: int, rank: int = 0, processes: int = 1
    ) -> None:
        self.dataset, self.seed, self.rank, self.processes = dataset, seed, rank, processes
        self.steps_per_epoch = -(-len(dataset) // (batch_size * processes))
        self._epoch = -1
        self._order = np.empty(0, np.int64)

    def indices(self, step: int, rank: int | None = None) -> np.ndarray:
        epoch, place = divmod(step, self.steps_per_epoch)
        parts = self.steps_per_epoch * self.processes
        if epoch != self._epoch:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.dataset))
            # Sets repeat only where a process would otherwise have none.
            self._epoch, self._order = epoch, np.resize(order, max(len(order), parts))
        part = place * self.processes + (self.rank if rank is None else rank)
        count = len(self._order)
        return self._order[part * count // parts : (part + 1) * count // parts]

    def fetch(self, step: int, indices: Sequence[int] | np.ndarray) -> Batch:
        return fetch(self.dataset, indices, mix(self.seed, step // self.steps_per_epoch))

    def __getitem__(self, step: int) -> Batch:
        return self.fetch(step, self.indices(step))

    def rest_of_epoch(self, step: int, workers: int = 0) -> Iterator[Batch]:
        """The batches from ``step`` to the end of its epoch."""
        steps = range(step, (step // self.steps_per_epoch + 1) * self.steps_per_epoch)
        if not workers:
            return map(self.__getitem__, steps)
        return iter(DataLoader(self, None, sampler=steps, num_workers=workers, collate_fn=_same))  # type: ignore[arg-type]


def _same(batch: Any) -> Any:
    return batch


@contextmanager
def _generators_kept() -> Iterator[None]:
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])  # noqa: NPY002
