"""What the generated tasks share: a seed, set sizes, and batches cut from packed tensors."""

import copy
from collections.abc import Callable
from numbers import Integral
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, Dataset

from pyg_sets.data import SetLayout, make_batch
from pyg_sets.datasets.dataset import Indices
from pyg_sets.datasets.limits import MAX_ELEMENTS

Arrays = dict[str, np.ndarray]
Sizes = int | tuple[int, int]
Transform = Callable[[Data], Data] | None


class GeneratedTask(Dataset):
    """Random sets, all drawn at once and kept in memory. A subclass defines :meth:`draw`.

    It is a PyG ``Dataset``: it indexes, slices, shuffles and feeds PyG's ``DataLoader``.
    :meth:`batch` is the fast way to the same batches. The order of a set's rows says nothing.

    Args:
        num_sets: The length of the dataset.
        sizes: The size of every set, or the smallest and the largest, between which it is uniform.
        seed: Equal arguments give equal sets; take another seed for held-out data. With ``None``
            it is drawn from torch.
        transform: Applied to each set when it is read.

    Attributes:
        in_channels: What a model for the task reads, as are ``level`` and ``condition_channels``.
        out_channels: What it returns.
        class_names: The meaning of ``y``, where that is a class.
    """

    in_channels: int
    out_channels: int
    condition_channels = 0
    level: ClassVar[str] = "set"
    class_names: ClassVar[tuple[str, ...]] = ()
    smallest_set: ClassVar[int] = 1

    def __init__(
        self, num_sets: int, sizes: Sizes, seed: int | None, transform: Transform = None
    ) -> None:
        super().__init__(transform=transform)
        low, high = sizes if isinstance(sizes, tuple | list) else (sizes, sizes)
        check_count("num_sets", num_sets, 1)
        check_count("the smallest size", low, self.smallest_set)
        check_count("the largest size", high, low)
        if int(num_sets) * int(high) > MAX_ELEMENTS:
            raise ValueError(
                f"a task holds at most {MAX_ELEMENTS:,} elements, got {num_sets:,} sets of up "
                f"to {high:,}: draw several smaller ones with different seeds"
            )
        self.seed = int(torch.randint(2**31, ())) if seed is None else seed
        check_count("seed", self.seed, 0)
        random = np.random.default_rng(self.seed)
        sets = SetLayout.from_sizes(random.integers(low, high, num_sets, endpoint=True))
        self._ptr, self._device = sets.host_ptr, sets.device
        self._elements, self._sets = map(_tensors, self.draw(random, sets))

    def draw(self, random: np.random.Generator, sets: SetLayout) -> tuple[Arrays, Arrays]:
        """The attributes with a row per element, and those with a row per set."""
        raise NotImplementedError

    def len(self) -> int:
        return self._ptr.size - 1

    def get(self, idx: int) -> Data:
        start, stop = self._ptr[idx : idx + 2]
        rows = {key: values[start:stop] for key, values in self._elements.items()}
        rows |= {key: values[idx : idx + 1] for key, values in self._sets.items()}
        return Data(**{key: values.clone() for key, values in rows.items()})

    def batch(self, indices: Indices | None = None) -> Batch:
        """The items at ``indices``, or all, as one ``Batch`` with no ``Data`` built for each.

        ``transform``, if the dataset has one, runs on each item, which takes the slow way.
        """
        indices = range(len(self)) if indices is None else indices
        places = np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)
        if places.ndim != 1 or places.size == 0 or places.dtype.kind not in "iu":
            raise ValueError(f"expected one or more integer indices, got {indices!r}")
        if places.min() < -len(self) or places.max() >= len(self):
            raise IndexError(f"there are {len(self)} sets, got the indices {indices!r}")
        if self.transform is not None:
            return Batch.from_data_list([self[place] for place in places.tolist()])
        ids = places.astype(np.int64) % len(self)
        if self._indices is not None:
            ids = np.array([self._indices[place] for place in ids])
        sizes = self._ptr[ids + 1] - self._ptr[ids]
        sets = SetLayout.from_sizes(sizes, self._device)
        rows = np.arange(sets.num_elements) + np.repeat(self._ptr[ids] - sets.host_ptr[:-1], sizes)
        return make_batch(sets, **self._take(self._elements, rows), **self._take(self._sets, ids))

    def to(self, device: torch.device | str) -> Self:
        """A copy held in the memory of ``device``."""
        moved = copy.copy(self)
        moved._device = torch.device(device)
        moved._elements, moved._sets = (
            {key: values.to(device) for key, values in group.items()}
            for group in (self._elements, self._sets)
        )
        return moved

    def _take(self, group: dict[str, Tensor], rows: np.ndarray) -> dict[str, Tensor]:
        index = torch.from_numpy(rows).to(self._device, non_blocking=self._device.type == "cuda")
        return {key: values.index_select(0, index) for key, values in group.items()}


def check_count(name: str, value: int, least: int) -> None:
    """Raise unless ``value`` is a whole number of ``least`` or more."""
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, got {value!r}")


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {
        key: torch.from_numpy(values.astype(np.float32 if values.dtype.kind == "f" else np.int64))
        for key, values in arrays.items()
    }
