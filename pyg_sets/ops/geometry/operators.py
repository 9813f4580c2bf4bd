"""The searches as ``torch.library`` operators, each of which picks its device's kernels.

Points are float32 or float64, and ``ptr`` comes from a checked layout, whose largest set has
``largest`` points.
"""

from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from pyg_sets.data.layout import MAX_TRACED_SIZE
from pyg_sets.ops.backend import kernels
from pyg_sets.ops.library import operator


@cache
def backend(device: torch.device) -> str | None:
    """The package with the device's kernels, or ``None`` if its searches must hop to the CPU."""
    if device.type == "cpu" or (device.type == "cuda" and find_spec("triton")):
        return device.type
    return None


def _run(module: str, name: str, *args: Any) -> Any:
    device = args[0].device
    dense = [arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args]
    if package := backend(device):
        return getattr(kernels(package, module), name)(*dense)
    on_host = (arg.cpu() if isinstance(arg, Tensor) else arg for arg in dense)
    result = getattr(kernels("cpu", module), name)(*on_host)
    return result.to(device) if isinstance(result, Tensor) else tuple(t.to(device) for t in result)


def _in_space(pos: Tensor) -> Tensor:
    """Kernels unroll three coordinates. Added zeros change no distance."""
    return pos if pos.size(1) >= 3 else torch.nn.functional.pad(pos, (0, 3 - pos.size(1)))


def _largest(ptr: Tensor, largest: int) -> int:
    """An exported program passes a bound in place of the size."""
    return int(ptr.diff().max()) if largest == MAX_TRACED_SIZE else largest


@operator(lambda pos, features, ptr, size: ptr.new_empty(pos.size(0)))
def canonical_rows(pos: Tensor, features: Tensor, ptr: Tensor, size: int) -> Tensor:
    """``size`` is that of every set, or 0. A card sorts equal sets side by side."""
    hint = (size,) if backend(pos.device) == "cuda" else ()
    return _run("order", "canonical_order", pos, features, ptr, *hint)


@operator(lambda pos, ptr, sample_ptr, starts, num_samples, largest: ptr.new_empty(num_samples))
def farthest_rows(
    pos: Tensor, ptr: Tensor, sample_ptr: Tensor, starts: Tensor, num_samples: int, largest: int
) -> Tensor:
    """A set starts at its entry of ``starts``, modulo its size."""
    arguments = _in_space(pos), ptr, sample_ptr, starts, num_samples, _largest(ptr, largest)
    return _run("sample", "farthest_points", *arguments)


def _empty_table(
    pos: Tensor,
    centres: Tensor,
    ptr: Tensor,
    centre_ptr: Tensor,
    k: int,
    r: float | None,
    largest: int,
) -> tuple[Tensor, Tensor]:
    return ptr.new_empty(centres.size(0), k), ptr.new_empty(centres.size(0))


@operator(_empty_table)
def neighbour_rows(
    pos: Tensor,
    centres: Tensor,
    ptr: Tensor,
    centre_ptr: Tensor,
    k: int,
    r: float | None,
    largest: int,
) -> tuple[Tensor, Tensor]:
    """The first ``k`` rows within ``r`` of each centre or, without ``r``, the ``k`` nearest."""
    points = _in_space(pos), _in_space(centres)
    return _run("neighbours", "neighbours", *points, ptr, centre_ptr, k, r, _largest(ptr, largest))


def _empty_edges(
    index: Tensor, count: Tensor, sources: Tensor, centres: Tensor, skip_self: bool, flip: bool
) -> Tensor:
    return index.new_empty(2, torch.library.get_ctx().new_dynamic_size())


@operator(_empty_edges)
def edge_rows(
    index: Tensor, count: Tensor, sources: Tensor, centres: Tensor, skip_self: bool, flip: bool
) -> Tensor:
    """``[centres[i], sources[index[i, j]]]`` for the first ``count[i]`` unskipped slots."""
    if index.is_cpu:
        return _run("neighbours", "edges", index, count, sources, centres, skip_self, flip)
    return masked_edges(index, count, sources, centres, skip_self, flip)


def masked_edges(
    index: Tensor, count: Tensor, sources: Tensor, centres: Tensor, skip_self: bool, flip: bool
) -> Tensor:
    """:func:`edge_rows` in plain torch, for devices other than the CPU."""
    if len(sources) == 0:
        return index.new_empty(2, 0)
    index = sources[index]
    keep = index != centres[:, None] if skip_self else torch.ones_like(index, dtype=torch.bool)
    row, slot = (keep & (keep.cumsum(1) <= count[:, None])).nonzero(as_tuple=True)
    ends = [centres[row], index[row, slot]]
    return torch.stack(ends[::-1] if flip else ends)
