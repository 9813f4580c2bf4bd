"""What the pictures share: panels, plain text, colours and the view of a cloud."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from torch import Tensor

TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Keywords for every text that holds a user's name: ``$5 to $10`` is no formula."""

GREY, ACCENT, BLUE = "#b8bec6", "#d1342f", "#2a6fb0"
_MOST_POINTS = 20_000
_TURN, _TILT = np.radians(35), np.radians(22)


def panels(
    count: int, columns: int = 4, size: tuple[float, float] = (2.4, 2.4)
) -> tuple[Figure, list[Axes]]:
    """A figure with ``count`` axes, in rows of up to ``columns``."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(columns * size[0], rows * size[1]), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def label(name: object, longest: int = 28) -> str:
    """``name`` on one line, with the middle of a long one left out."""
    text = "".join(c if c.isprintable() else "?" for c in str(name))
    half = (longest - 1) // 2
    return text if len(text) <= longest else f"{text[:half]}…{text[-half:]}"


def class_colours(count: int) -> np.ndarray:
    """``[count, 4]`` colours, the first ten of them far apart."""
    if count <= 20:
        return colormaps["tab20"](np.r_[0:20:2, 1:20:2][:count])
    return colormaps["turbo"](np.arange(count) * 0.618034 % 1)


def array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    return np.asarray(values)


def project(pos: np.ndarray, up_axis: int) -> np.ndarray:
    """Columns right, up and towards the viewer. Lengths are kept, so a ball is a circle."""
    if up_axis not in (0, 1, 2):
        raise ValueError(f"up_axis must be 0, 1 or 2, got {up_axis!r}")
    if pos.shape[1] < 3:
        return np.pad(pos, [(0, 0), (0, 3 - pos.shape[1])])
    a, b, up = np.roll(pos[:, :3], 2 - up_axis, axis=1).T
    right = a * np.cos(_TURN) + b * np.sin(_TURN)
    near = a * np.sin(_TURN) - b * np.cos(_TURN)
    cos, sin = np.cos(_TILT), np.sin(_TILT)
    return np.column_stack([right, up * cos - near * sin, near * cos + up * sin])


def draw_cloud(ax: Axes, seen: np.ndarray, colours: Any = GREY) -> None:
    """Projected points, far ones first and darker. ``colours`` is one, or a row for each point."""
    ax.set_axis_off()
    ax.set_aspect("equal")
    if len(seen) == 0:
        return
    rgba = np.array(np.broadcast_to(to_rgba_array(colours), (len(seen), 4)))
    depth = seen[:, 2].max() - seen[:, 2]
    rgba[:, :3] *= 1 - 0.35 * depth[:, None] / (depth.max() or 1)
    order = np.random.default_rng(0).permutation(len(seen))[:_MOST_POINTS]
    order = order[np.argsort(seen[order, 2])]
    area = np.clip(6000 / len(order), 0.6, 14)
    ax.scatter(seen[order, 0], seen[order, 1], c=rgba[order], s=area, linewidths=0)
    low, high = seen[:, :2].min(0), seen[:, :2].max(0)
    middle, reach = (low + high) / 2, 0.54 * (high - low).max() or 1
    ax.set(xlim=middle[0] + np.array([-reach, reach]), ylim=middle[1] + np.array([-reach, reach]))
