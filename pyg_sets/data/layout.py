"""Which rows of a packed tensor belong to which set."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pyg_sets.data.tracing import is_exporting

MAX_SETS = 100_000_000
MAX_TRACED_SIZE = 2**30


class SetLayout:
    """The checked division of packed rows into sets, with the sizes known on the host.

    Every function and layer accepts a layout in place of ``batch``. Building one from a tensor
    reads it, which waits for the device; using it never does, so build it once per batch.

    >>> sets = SetLayout.of(torch.zeros(3, 8), torch.tensor([1, 0, 1]), size=3)
    >>> sets.host_sizes.tolist()
    [1, 2, 0]

    Attributes:
        num_sets: The number of sets, empty ones included.
        num_elements: The number of rows.
        min_size: The size of the smallest set.
        max_size: The size of the largest set.
        equal_size: The size that all sets share, or ``None``.
        ptr: Set ``i`` owns rows ``ptr[i]:ptr[i + 1]`` of ``sort(x)``.
        order: The stable permutation that groups rows by set, or ``None`` if they are grouped.
    """

    def __init__(
        self,
        ptr: Tensor,
        host_ptr: np.ndarray | None,
        num_elements: int,
        min_size: int,
        max_size: int,
        batch: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        """Trusts its arguments: use :meth:`of`, :meth:`from_sizes` or :meth:`equal`."""
        self.ptr, self.device = ptr, ptr.device
        self.num_sets = ptr.size(0) - 1
        self.num_elements = num_elements
        self.min_size = min_size
        self.max_size = max_size
        self.equal_size = max_size if min_size == max_size else None
        self.order = order
        self._host_ptr = host_ptr
        self._batch = batch

    @staticmethod
    def of(
        x: Tensor, batch: "Sets" = None, ptr: Tensor | None = None, size: int | None = None
    ) -> "SetLayout":
        """The layout of the rows of ``x``, from ``batch``, ``ptr`` or neither (one set).

        ``size`` is the number of sets; it keeps empty sets at the end of ``batch``.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a tensor with one row per element, got {type(x).__name__}")
        if x.dim() == 0:
            raise ValueError("expected a tensor with one row per element, got a scalar")
        rows = x.shape[0]
        if isinstance(batch, SetLayout):
            if batch.num_elements != rows:
                raise ValueError(f"layout has {batch.num_elements} elements but x has {rows} rows")
            if size is not None and size != batch.num_sets:
                raise ValueError(f"size is {size} but the layout has {batch.num_sets} sets")
            if batch.device != x.device:
                raise ValueError(f"layout is on {batch.device} but x is on {x.device}")
            return batch
        if batch is None and ptr is None and size in (None, 1):
            return SetLayout.equal(1, rows, x.device)
        return _read(rows, x.device, batch, ptr, size)

    @staticmethod
    def from_data(data: Any, x: Tensor) -> "SetLayout":
        """The layout of a PyG ``Data`` (one set) or ``Batch`` whose elements are rows of ``x``."""
        batch, ptr = getattr(data, "batch", None), getattr(data, "ptr", None)
        known = getattr(data, "_layout", None)
        if known is not None and known.ptr is ptr and known.batch is batch and known._untouched():
            return SetLayout.of(x, known)
        if batch is None:
            return SetLayout.of(x, ptr=ptr)
        # Programs that drop rows update `batch` and leave `ptr`, which still counts the sets.
        return SetLayout.of(x, batch, size=None if ptr is None else ptr.numel() - 1)

    @staticmethod
    @torch.compiler.disable
    def from_sizes(
        sizes: Sequence[int] | np.ndarray | Tensor, device: torch.device | str = "cpu"
    ) -> "SetLayout":
        """Consecutive sets of the given sizes."""
        counts = _integers("sizes", sizes)
        if (counts < 0).any():
            raise ValueError(f"sizes must not be negative, got {_show(counts)}")
        return _from_ptr(np.concatenate([[0], np.cumsum(counts)]), torch.device(device))

    @staticmethod
    def equal(num_sets: int, size: int, device: torch.device | str = "cpu") -> "SetLayout":
        """``num_sets`` consecutive sets of ``size`` elements each."""
        if num_sets < 0 or size < 0:
            raise ValueError(f"expected counts of 0 or more, got {num_sets} sets of {size}")
        if torch.compiler.is_compiling() or size == 0:
            ptr = torch.arange(num_sets + 1, device=device) * size
        else:
            ptr = torch.arange(0, num_sets * size + 1, size, device=device)
        return SetLayout(ptr, None, num_sets * size, size, size)

    @staticmethod
    def traced(sizes: Tensor, num_elements: int | None = None) -> "SetLayout":
        """Consecutive sets in a program for ``torch.export``, where only a tensor has the sizes.

        The layout is not checked, has no sizes on the host, and allows for every size from 0 up.
        """
        if num_elements is None:
            num_elements = sizes.sum().item()  # type: ignore[assignment]
            torch._check(num_elements >= 0)  # type: ignore[operator]
        assert num_elements is not None
        ends = sizes.cumsum(0)
        marks = ends.new_zeros(num_elements + 1).scatter_add(0, ends, torch.ones_like(ends))
        ptr, batch = torch.cat([ends.new_zeros(1), ends]), marks.cumsum(0)[:-1]
        return SetLayout(ptr, None, num_elements, 0, MAX_TRACED_SIZE, batch)

    def _untouched(self) -> bool:
        """Whether nothing has written to the tensors that a ``Batch`` shares with this layout."""
        if torch.compiler.is_compiling():
            return True
        return all(t.is_inference() or t._version == 0 for t in (self.ptr, self.batch))

    @property
    def host_ptr(self) -> np.ndarray:
        """``ptr`` as a NumPy array."""
        if self._host_ptr is None:
            if self.equal_size is None:
                raise RuntimeError("this layer needs sizes on the host, so it cannot be exported")
            self._host_ptr = np.arange(self.num_sets + 1, dtype=np.int64) * self.max_size
        return self._host_ptr

    @property
    def host_sizes(self) -> np.ndarray:
        """``sizes`` as a NumPy array."""
        return np.diff(self.host_ptr)

    @property
    def sizes(self) -> Tensor:
        """The number of elements in each set."""
        return self.ptr[1:] - self.ptr[:-1]

    @property
    def batch(self) -> Tensor:
        """The set of each row, in the caller's row order."""
        if self._batch is None and self.equal_size and is_exporting():
            self._batch = torch.arange(self.num_elements, device=self.device) // self.equal_size
        if self._batch is None:
            # It is kept, and may serve a training step later.
            compiling = torch.compiler.is_compiling()
            with nullcontext() if compiling else torch.inference_mode(False):
                self._batch = torch.repeat_interleave(self.sizes, output_size=self.num_elements)
        return self._batch

    def sort(self, x: Tensor) -> Tensor:
        """The rows of ``x``, grouped by set."""
        return x if self.order is None else x.index_select(0, self.order)

    def unsort(self, x: Tensor) -> Tensor:
        """Undo :meth:`sort`."""
        return x if self.order is None else torch.empty_like(x).index_copy(0, self.order, x)

    def grouped(self) -> "SetLayout":
        """The layout of ``sort(x)``."""
        if self.order is None:
            return self
        return SetLayout(self.ptr, self._host_ptr, self.num_elements, self.min_size, self.max_size)

    def to(self, device: torch.device | str) -> "SetLayout":
        """The same layout on another device."""
        ptr, batch, order = (
            None if tensor is None else tensor.to(device)
            for tensor in (self.ptr, self._batch, self.order)
        )
        assert ptr is not None
        sizes = self.num_elements, self.min_size, self.max_size
        return SetLayout(ptr, self._host_ptr, *sizes, batch, order)

    def __repr__(self) -> str:
        return f"SetLayout(num_sets={self.num_sets}, num_elements={self.num_elements})"


Sets: TypeAlias = Tensor | SetLayout | None
"""What a ``batch`` argument takes: the set of each row, a layout, or ``None`` for one set."""


def _show(values: np.ndarray) -> str:
    return np.array2string(values, separator=", ", threshold=12, max_line_width=200)


def _integers(name: str, values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        if values.is_floating_point():
            raise TypeError(f"{name} must hold integers, got {values.dtype}")
        values = values.numpy(force=True)
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got shape {list(array.shape)}")
    return array.astype(np.int64, copy=False)


def _from_ptr(
    ptr: np.ndarray, device: torch.device, batch: Tensor | None = None, order: Tensor | None = None
) -> SetLayout:
    sizes = ptr[1:] - ptr[:-1]
    low, high = (sizes.item(sizes.argmin()), sizes.item(sizes.argmax())) if len(sizes) else (0, 0)
    on_device = torch.from_numpy(ptr)
    if device.type != "cpu":
        on_device = on_device.to(device, non_blocking=device.type == "cuda")
    return SetLayout(on_device, ptr, ptr.item(-1), low, high, batch, order)


@torch.compiler.disable
def _read(
    rows: int, device: torch.device, batch: Tensor | None, ptr: Tensor | None, size: int | None
) -> SetLayout:
    if size is not None and not 0 <= size <= MAX_SETS:
        raise ValueError(f"size must be between 0 and {MAX_SETS:,}, got {size}")
    if ptr is None:
        if batch is None:
            raise ValueError(f"size is {size}, but without batch or ptr there is one set")
        return _read_batch(rows, device, batch, size)

    bounds = _integers("ptr", ptr).copy()  # Kernels trust it, so the caller must not share it.
    if len(bounds) == 0 or bounds[0] != 0 or bounds[-1] != rows or (np.diff(bounds) < 0).any():
        raise ValueError(f"ptr must rise from 0 to the {rows} rows of x, got {_show(bounds)}")
    if size is not None and size != len(bounds) - 1:
        raise ValueError(f"size is {size} but ptr describes {len(bounds) - 1} sets")
    if batch is None:
        return _from_ptr(bounds, device)
    sets = _read_batch(rows, device, batch, len(bounds) - 1)
    if sets.order is not None or not np.array_equal(sets.host_ptr, bounds):
        index = _show(_integers("batch", batch))
        raise ValueError(f"batch {index} and ptr {_show(bounds)} describe different sets")
    return sets


def _read_batch(rows: int, device: torch.device, batch: Tensor, size: int | None) -> SetLayout:
    if not isinstance(batch, Tensor):
        raise TypeError(f"batch must be a tensor or a SetLayout, got {type(batch).__name__}")
    index = _integers("batch", batch)
    if len(index) != rows:
        raise ValueError(f"batch has {len(index)} entries but x has {rows} rows")
    grouped = not np.count_nonzero(index[1:] < index[:-1])
    low, high = 0, -1
    if rows:
        low, high = (index.item(0), index.item(-1)) if grouped else (index.min(), index.max())
    limit = MAX_SETS if size is None else size
    if low < 0 or high >= limit:
        raise ValueError(
            f"batch must lie between 0 and {limit - 1:,}, got values from {low} to {high}: "
            f"{_show(index)}"
        )
    size = int(high) + 1 if size is None else size
    if batch.dtype != torch.int64 or batch.device != device:
        batch = batch.to(device, torch.int64)
    if grouped and size * 16 < rows:  # Few sets: a search beats a count.
        return _from_ptr(index.searchsorted(np.arange(size + 1)), device, batch)
    ptr = np.zeros(size + 1, np.int64)
    np.cumsum(np.bincount(index, minlength=size), out=ptr[1:])
    if grouped:
        return _from_ptr(ptr, device, batch)
    if batch.is_cpu and size <= 1 << 16:  # NumPy sorts 16-bit keys in linear time.
        order = torch.from_numpy(index.astype(np.uint16).argsort(kind="stable"))
    else:
        order = batch.argsort(stable=True)
    return _from_ptr(ptr, device, batch, order)
