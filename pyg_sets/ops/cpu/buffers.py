"""Memory for kernels to write, and the division of rows among threads."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

# From this size NumPy asks Linux for huge pages. Torch does not, and the first write to its
# memory can cost more than the kernel that makes it.
_HUGE_BYTES = 1 << 22
_CACHE_LINE = 64


def _allocate(make: Callable[..., np.ndarray], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    block = make(size + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    aligned = block[start : start + size].view(str(dtype).removeprefix("torch."))
    return torch.from_numpy(aligned.reshape(shape))


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like ``torch.empty``, but faster to fill when large."""
    if math.prod(shape) * dtype.itemsize < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return _allocate(np.empty, shape, dtype)


def shares(work: float) -> int:
    """Into how many parts to cut a job of about ``work`` operations."""
    return 1 if work < 100_000 else torch.get_num_threads()


def even_cuts(count: int, parts: int) -> np.ndarray:
    """Bounds that cut ``range(count)`` into nearly equal parts."""
    return np.array([count * part // parts for part in range(parts + 1)])


def segment_cuts(ptr: np.ndarray, parts: int) -> np.ndarray:
    """Bounds that cut segments into parts with nearly equal numbers of rows."""
    if parts == 1:
        return np.array([0, len(ptr) - 1])
    cuts = np.searchsorted(ptr, even_cuts(int(ptr[-1]), parts))
    cuts[-1] = len(ptr) - 1
    return cuts


def split_long(ptr: np.ndarray, work: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Cut segments that are too long to share out.

    Returns the bounds of the pieces and the bounds of each segment's pieces, or ``None`` if the
    segments share out well as they are.
    """
    parts = shares(work)
    if parts == 1 or work < 1_000_000 or ptr[-1] < 32 * parts:  # Joining has its own cost.
        return None
    even = even_cuts(int(ptr[-1]), parts)[1:-1]
    places = np.searchsorted(ptr, even)
    inside = ptr[places] - even > ptr[-1] // (8 * parts)
    if not inside.any():
        return None
    segments = np.arange(len(ptr))
    groups = segments + np.searchsorted(places[inside], segments, side="right")
    return np.insert(ptr, places[inside], even[inside]), groups
