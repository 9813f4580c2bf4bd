"""Points in tiles: 16 first coordinates, then 16 second coordinates, and so on.

Points have three coordinates or more (callers pad with zeros), so that the first three are
unrolled and one compiled kernel serves every dimension.
"""

from typing import Any

import numba
import numpy as np

from pyg_sets.ops.cpu.lanes import LANES, load, splat

# For functions that kernels call. Without wrappers for Python they compile in half the time.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)


@helper
def fill_tiles(pos: Any, start: int, size: int, tiles: Any) -> None:
    """Copy ``size`` rows from ``start`` into the flat ``tiles``, padding the last with NaN."""
    dim = pos.shape[1]
    for first in range(0, size, LANES):
        for axis in range(dim):
            offset = first * dim + axis * LANES
            for lane in range(LANES):
                row = first + lane
                tiles[offset + lane] = pos[start + row, axis] if row < size else np.nan


@inlined
def leading(centres: Any, row: int) -> Any:
    """The first three coordinates of a centre, each in all lanes."""
    x, y, z = centres[row, 0], centres[row, 1], centres[row, 2]
    return splat(centres, x), splat(centres, y), splat(centres, z)


@inlined
def distances(tiles: Any, offset: int, centres: Any, row: int, centre: Any) -> Any:
    """Squared distances to a tile, summed axis by axis so that every device rounds alike."""
    x = load(tiles, offset) - centre[0]
    y = load(tiles, offset + LANES) - centre[1]
    z = load(tiles, offset + 2 * LANES) - centre[2]
    total = x * x + y * y + z * z
    for axis in range(3, centres.shape[1]):
        x = load(tiles, offset + axis * LANES) - centres[row, axis]
        total = total + x * x
    return total
