"""Pictures of sets, and of the elements that a model looks at."""

import copy
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Patch
from matplotlib.ticker import MaxNLocator
from torch_geometric.data import Data

from pyg_sets.data import SetLayout, element_features
from pyg_sets.models import HierarchicalModel, SetModel
from pyg_sets.ops import fps
from pyg_sets.viz.drawing import (
    ACCENT,
    BLUE,
    GREY,
    TEXT,
    array,
    class_colours,
    draw_cloud,
    label,
    panels,
    project,
)

Model = TypeVar("Model", bound=SetModel)

MAX_PANELS = 64
_MOST_IN_LEGEND = 24
_MOST_BARS = 200


def clouds(
    data: Data,
    values: Any = None,
    *,
    class_names: Sequence[str] | None = None,
    titles: Sequence[str] | None = None,
    up_axis: int = 2,
    columns: int = 4,
) -> Figure:
    """A panel for each cloud of a ``Data`` or ``Batch``.

    Args:
        data: Up to 64 clouds. Beyond three dimensions, the first three are drawn.
        values: One per point or one per cloud. Integers are classes (negative for none) and get a
            legend; other numbers get a colour bar. By default ``data.y``, if it holds classes.
        class_names: The name of each class.
        titles: One for each cloud.
        up_axis: The axis of ``pos`` that points up.
        columns: Panels in a row.
    """
    groups = _groups(data)
    figure, axes = _titled(len(groups), titles, columns)
    if values is None and data.y is not None and not data.y.is_floating_point():
        values = data.y
    colours = np.repeat(to_rgba_array(BLUE), sum(map(len, groups)), axis=0)
    if values is not None:
        values = _per_element(array(values), groups)
        if values.dtype.kind == "f":
            colours = _shade(figure, axes, values, "")
        else:
            colours = _classify(figure, values.astype(int), class_names)
    seen = _seen(data, up_axis)
    for ax, rows in zip(axes, groups, strict=True):
        draw_cloud(ax, seen[rows], colours[rows])
    return figure


def attention(
    model: SetModel, data: Data, *, titles: Sequence[str] | None = None, up_axis: int = 2
) -> Figure:
    """Each element's attention weight, averaged over heads: colours on clouds, bars for bags."""
    groups = _groups(data)
    with torch.no_grad():
        scores = _still(model).encode_data(_on_host(data)).scores
    if scores is None:
        raise ValueError(f"{type(model).__name__} has no attention weights: try critical_points")
    weights = array(scores).reshape(len(scores), -1).mean(1)
    if data.pos is None:
        figure, axes = _titled(len(groups), titles, 4, (2.6, 1.9))
        for ax, rows in zip(axes, groups, strict=True):
            _bars(ax, weights[rows])
        figure.supxlabel("element", size=10)
        figure.supylabel("attention weight", size=10)
        return figure
    figure, axes = _titled(len(groups), titles, 4)
    for rows in filter(len, groups):
        weights[rows] /= weights[rows].max() or 1
    colours = _shade(figure, axes, weights, "attention, as a share of the cloud's largest")
    seen = _seen(data, up_axis)
    for ax, rows in zip(axes, groups, strict=True):
        draw_cloud(ax, seen[rows], colours[rows])
    return figure


def critical_points(
    model: SetModel, data: Data, *, titles: Sequence[str] | None = None, up_axis: int = 2
) -> Figure:
    """In red, the points that each cloud's pooled vector depends on: under a max, the winners."""
    groups, seen = _groups(data), _seen(data, up_axis)
    critical = array(_still(model).critical_points(_on_host(data)))
    figure, axes = _titled(len(groups), titles, 4)
    colours = to_rgba_array([GREY, ACCENT])[critical.astype(int)]
    for ax, rows in zip(axes, groups, strict=True):
        draw_cloud(ax, seen[rows], colours[rows])
        note = f"{critical[rows].sum():,} of {len(rows):,} points"
        ax.text(0.5, 0, note, transform=ax.transAxes, ha="center", va="top", size=8, c=ACCENT)
    return figure


def balls(model: SetModel, data: Data, *, shown: int = 4, up_axis: int = 2) -> Figure:
    """For one cloud, a panel for each level and scale: its centres, and ``shown`` of its balls."""
    if not isinstance(model, HierarchicalModel):
        raise ValueError(f"{type(model).__name__} has no levels of balls: try critical_points")
    if (count := len(_groups(data))) != 1:
        raise ValueError(f"expected one cloud, got {count}: index the batch")
    with torch.no_grad():
        partitions = _still(model).partitions(_on_host(data))
    seen = _seen(data, up_axis)
    figure, axes = panels(len(partitions), 3 if len(partitions) % 3 == 0 else 4, (3.2, 3.4))
    for ax, part in zip(axes, partitions, strict=True):
        centres, neighbours, counts = map(array, (part.centres, part.neighbours, part.counts))
        draw_cloud(ax, seen, "#e3e6ea")
        ax.scatter(seen[centres, 0], seen[centres, 1], c="#30343a", s=3, linewidths=0)
        usual = np.flatnonzero(counts >= np.median(counts))  # Stray points lie farthest apart.
        chosen = usual[_far_apart(seen[centres[usual], :2], shown)]
        for i, colour in zip(chosen, class_colours(shown), strict=False):
            (x, y, _), members = seen[centres[i]], seen[neighbours[i, : counts[i]]]
            ax.scatter(members[:, 0], members[:, 1], color=colour, s=12, linewidths=0)
            ax.scatter(x, y, color=colour, s=40, edgecolors="black", zorder=3)
            if part.r is not None:
                ax.add_patch(Circle((x, y), part.r, fill=False, color=colour, linewidth=1.2))
        ax.autoscale()
        scale = "nearest" if part.r is None else f"radius {part.r:.3g}"
        facts = f"{len(centres):,} centres, {np.median(counts):.0f} neighbours (median)"
        ax.set_title(f"level {part.level + 1}, {scale}\n{facts}", size=9)
    for ax in axes[1:]:  # One scale for all, wide enough for the largest ball.
        ax.sharex(axes[0])
        ax.sharey(axes[0])
    axes[0].autoscale()
    return figure


def _still(model: Model) -> Model:
    """A copy on the CPU in eval mode, so that a picture made during training changes nothing."""
    return copy.deepcopy(model).cpu().eval()


def _on_host(data: Data) -> Data:
    return copy.copy(data).cpu()


def _groups(data: Data) -> list[np.ndarray]:
    """The rows of each set."""
    sets = SetLayout.from_data(data, element_features(data))
    if not 1 <= sets.num_sets <= MAX_PANELS:
        raise ValueError(f"a picture takes 1 to {MAX_PANELS} sets, got {sets.num_sets}")
    return np.split(np.argsort(array(sets.batch), kind="stable"), sets.host_ptr[1:-1])


def _seen(data: Data, up_axis: int) -> np.ndarray:
    if data.pos is None:
        raise ValueError(f"this picture needs pos, but data has only {sorted(data.keys())}")
    pos = array(data.pos).reshape(len(data.pos), math.prod(data.pos.shape[1:]))
    if not np.isfinite(pos).all():
        raise ValueError("cannot draw a cloud whose pos has NaN or infinity")
    return project(pos, up_axis)


def _titled(
    count: int, titles: Sequence[str] | None, columns: int, size: tuple[float, float] = (2.4, 2.4)
) -> tuple[Figure, list[Axes]]:
    if titles is not None and len(titles) != count:
        raise ValueError(f"expected a title for each of {count} sets, got {len(titles)}")
    figure, axes = panels(count, columns, size)
    for ax, title in zip(axes, titles or (), strict=False):
        ax.set_title(label(title, 34), size=9, **TEXT)
    return figure, axes


def _per_element(values: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    values, count = values.reshape(-1), sum(map(len, groups))
    if len(values) == count:
        return values
    if len(values) != len(groups):
        raise ValueError(
            f"expected values for {count} points or {len(groups)} clouds, got {len(values)}"
        )
    spread = np.empty(count, values.dtype)
    for rows, value in zip(groups, values, strict=True):
        spread[rows] = value
    return spread


def _classify(figure: Figure, ids: np.ndarray, names: Sequence[str] | None) -> np.ndarray:
    present = np.unique(ids[ids >= 0])
    if names is not None and len(present) and present[-1] >= len(names):
        raise ValueError(f"got the class id {present[-1]}, but only {len(names)} class names")
    palette = class_colours(len(present))
    if 0 < len(present) <= _MOST_IN_LEGEND:
        shown = [label(i if names is None else names[i]) for i in present]
        handles = [Patch(color=colour) for colour in palette]
        legend = figure.legend(
            handles, [""] * len(shown), loc="outside right center", frameon=False, fontsize=8
        )
        for text, name in zip(legend.get_texts(), shown, strict=True):
            text.set(text=name, **TEXT)
    places = np.where(ids >= 0, np.searchsorted(present, ids), -1)
    return np.concatenate([palette, to_rgba_array(GREY)])[places]


def _shade(figure: Figure, axes: list[Axes], values: np.ndarray, meaning: str) -> np.ndarray:
    known = np.ma.masked_invalid(values)
    scale = ScalarMappable(Normalize(known.min(), known.max()), "viridis")
    figure.colorbar(scale, ax=axes, shrink=0.8, aspect=30).set_label(meaning, size=8)
    return np.where(np.isfinite(values)[:, None], scale.to_rgba(known), to_rgba_array(GREY))


def _bars(ax: Axes, weights: np.ndarray) -> None:
    if len(weights) <= _MOST_BARS:
        ax.bar(np.arange(len(weights)), weights, color=BLUE)
    else:
        ax.plot(weights, c=BLUE, linewidth=0.6)
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    ax.tick_params(labelsize=8)


def _far_apart(points: np.ndarray, count: int) -> list[int]:
    """Rows of ``points`` that spread over the picture."""
    if len(points) == 0:
        return []
    return fps(torch.from_numpy(points), num_samples=count, random_start=False).tolist()
