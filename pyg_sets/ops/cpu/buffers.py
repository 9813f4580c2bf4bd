"""Memory for kernels to write, and the division of rows among threads."""

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# The first write to fresh memory can cost more than the kernel that makes it. So large tensors
# come from NumPy, which asks Linux for huge pages, and their blocks are used again.
_LARGE_BYTES = 1 << 20
SPARE_BYTES = 1 << 28
_CACHE_LINE = 64

# Oldest first. A block comes back from any thread at any moment, so each access is one atomic call.
_spare: dict[int, np.ndarray] = {}

# Glibc gives memory back to the system until it has seen a large block freed. After this one, which
# is never touched, torch's tensors between our kernels stay mapped from step to step too.
np.empty(31 << 20, np.uint8)


def release() -> None:
    """Free the blocks that are kept for later tensors, at most ``SPARE_BYTES``."""
    _spare.clear()


def _take(size: int) -> np.ndarray:
    for key, block in reversed(_spare.copy().items()):
        if size <= len(block) <= 1.25 * size and _spare.pop(key, None) is not None:
            return block
    return np.empty(size + size // 16, np.uint8)  # Sizes vary a little from batch to batch.


def _give_back(block: np.ndarray) -> None:
    if len(block) > SPARE_BYTES:
        return
    _spare[id(block)], total = block, 0
    for key, kept in reversed(_spare.copy().items()):
        total += len(kept)
        if total > SPARE_BYTES:
            _spare.pop(key, None)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like ``torch.empty``, but faster to fill when large."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES or dtype == torch.bfloat16:  # NumPy has no such dtype.
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = _take(size + _CACHE_LINE)
    start = -block.ctypes.data % _CACHE_LINE
    array = np.ndarray(shape, str(dtype).removeprefix("torch."), block.data, start)
    # The tensor's storage holds the array, so this runs once every view of it is gone.
    weakref.finalize(array, _give_back, block).atexit = False
    return torch.from_numpy(array)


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
