"""What kernels share: launching, distances, and boxes that let searches skip most of a set."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

NO_ROW = tl.constexpr(2**31 - 1)
INF = tl.constexpr(float("inf"))

_CELL_BITS = 12


def any_size(source: Callable[..., Any]) -> Any:
    """A kernel that is compiled once for all sizes and alignments of its lower-case arguments."""
    names = [name for name in inspect.signature(source).parameters if name.islower()]
    return triton.jit(source, do_not_specialize=names)


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run ``programs`` programs on ``device``."""
    if programs:
        elsewhere = device.index is not None and device.index != torch.cuda.current_device()
        with torch.cuda.device(device) if elsewhere else nullcontext():
            kernel[(programs,)](*args, **options)


def launch_search(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    """Run on the first argument's device. Without fused multiply-adds, sums round as on the CPU."""
    launch(kernel, programs, args[0].device, *args, enable_fp_fusion=False, **options)


def owners(ptr: Tensor, total: int) -> Tensor:
    """The set of each of ``total`` grouped rows."""
    return torch.searchsorted(ptr[1:], torch.arange(total, device=ptr.device), right=True)


class Boxes(NamedTuple):
    """The corners, ``[boxes, coordinates]``, and the lowest row of what each box holds."""

    low: Tensor
    high: Tensor
    rows: Tensor

    def merged(self, count: int) -> "Boxes":
        """A box around each ``count`` of these. Where sets meet, it spans them both."""

        def runs(values: Tensor, fill: float) -> Tensor:
            padding = (0, 0) * (values.dim() - 1) + (0, -len(values) % count)
            return torch.nn.functional.pad(values, padding, value=fill).unflatten(0, (-1, count))

        inf = torch.inf
        return Boxes(
            runs(self.low, inf).nan_to_num(inf, inf, -inf).amin(1),
            runs(self.high, -inf).nan_to_num(-inf, inf, -inf).amax(1),
            runs(self.rows, NO_ROW.value).amin(1),
        )


def along_curve(pos: Tensor, ptr: Tensor) -> Boxes:
    """The points of each set in Morton order, with their rows in the set.

    Cells are cut at quantiles, so outliers do not stretch them.
    """
    columns, owner = pos[:, :3].T.nan_to_num().contiguous(), owners(ptr, len(pos))
    cells = (torch.searchsorted(columns.sort().values, columns) << _CELL_BITS) // len(pos)
    for shift, mask in (16, 0xFF0000FF), (8, 0x0F00F00F), (4, 0xC30C30C3), (2, 0x249249249):
        cells = (cells | cells << shift) & mask  # Bit i moves to bit 3i.
    order = (owner << 3 * _CELL_BITS | cells[0] << 2 | cells[1] << 1 | cells[2]).argsort()
    points = pos[order]
    return Boxes(points, points, (order - ptr[owner]).int())


@triton.jit
def distances(
    pos: tl.tensor, rows: tl.tensor, valid: tl.tensor, centre: tl.tensor, DIM: tl.constexpr
) -> Any:
    """Squared distances from the point at ``centre`` to ``rows`` (int64). NaN becomes infinite."""
    total = tl.zeros(rows.shape, pos.dtype.element_ty)
    for axis in range(DIM):
        offset = tl.load(pos + rows * DIM + axis, valid, 0.0) - tl.load(centre + axis)
        total += offset * offset
    return tl.where(total < INF, total, INF)


@triton.jit
def box_distances(
    low: tl.tensor,
    high: tl.tensor,
    boxes: tl.tensor,
    valid: tl.tensor,
    centre: tl.tensor,
    DIM: tl.constexpr,
) -> Any:
    """Squared distances to boxes. Rounding keeps each at most that to a point inside."""
    total = tl.zeros(boxes.shape, low.dtype.element_ty)
    for axis in range(DIM):
        at = tl.load(centre + axis)
        below = tl.load(low + boxes * DIM + axis, valid, 0.0) - at
        above = at - tl.load(high + boxes * DIM + axis, valid, 0.0)
        offset = tl.where(below > 0, below, tl.where(above > 0, above, 0.0))
        total += offset * offset
    return total


@triton.jit
def lowest_pair(scores: tl.tensor, rows: tl.tensor) -> Any:
    """The lowest score, and the lowest row that has it."""
    score = tl.min(scores)
    return score, tl.min(tl.where(scores == score, rows, NO_ROW))


@triton.jit
def highest_score(scores: tl.tensor, rows: tl.tensor) -> Any:
    """The highest score, and the lowest row that has it."""
    if scores.dtype == tl.float32:  # A warp reduces integers in one step. Only -1 is negative.
        score = tl.max(scores.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    else:
        score = tl.max(scores)
    return score, tl.min(tl.where(scores == score, rows, NO_ROW))
