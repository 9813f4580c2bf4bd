"""Pictures of numbers: learning curves and results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pyg_sets.viz.drawing import ACCENT, BLUE, GREY, TEXT, array, label, panels

_SCORES = {"val_accuracy": "accuracy", "val_miou": "mean IoU", "val_rmse": "RMSE", "val_mae": "MAE"}
_MOST_NAMED, _MOST_NUMBERED, _MOST_TARGETS = 64, 20, 12
_LINEAR_RANGE = 30


def learning_curves(history: Sequence[Mapping[str, float]]) -> Figure:
    """Loss by epoch, and the validation scores where there are any, from a run's ``history``."""
    if len(history) == 0:
        raise ValueError("expected a history of at least one epoch, got none")
    curves = [("loss", {"loss": "training", "val_loss": "validation"})]
    if _SCORES.keys() & history[0].keys():
        curves.append(("validation score", _SCORES))
    figure, axes = panels(len(curves), size=(4.6, 3.2))
    epochs = [row["epoch"] for row in history]
    for ax, (title, names) in zip(axes, curves, strict=True):
        for key, colour in zip((k for k in names if k in history[0]), (BLUE, ACCENT), strict=False):
            marker = "." if len(history) < 30 else ""
            ax.plot(
                epochs, [row[key] for row in history], marker=marker, c=colour, label=names[key]
            )
        ax.set(xlabel="epoch", ylabel=title)
        values = np.concatenate([line.get_ydata() for line in ax.lines])
        if 0 < _LINEAR_RANGE * values.min() < values.max():  # Or one spike would flatten the rest.
            ax.set_yscale("log")
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        ax.grid(alpha=0.25)
        ax.legend(frameon=False)
    return figure


def confusion_matrix(counts: Any, class_names: Sequence[str] | None = None) -> Figure:
    """Counts with a row per true class, each shaded by its share of the row."""
    counts = array(counts)
    size = len(counts)
    names = [label(name) for name in (range(size) if class_names is None else class_names)]
    if counts.shape != (size, size) or len(names) != size or size == 0:
        raise ValueError(
            f"expected a square matrix with a name per row, got shape {list(counts.shape)} and "
            f"{len(names)} names"
        )
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    side = min(11.0, 2.0 + 0.3 * size + 0.06 * max(map(len, names)))
    figure, (ax,) = panels(1, size=(side + 1.2, side))
    figure.set_layout_engine("compressed")
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(image, ax=ax, shrink=0.7, label="share of the true class")
    ax.set(xlabel="predicted", ylabel="true")
    ax.spines[:].set_visible(True)
    if size <= _MOST_NAMED:
        ax.set_xticks(range(size), names, rotation=45, ha="right", rotation_mode="anchor", **TEXT)
        ax.set_yticks(range(size), names, **TEXT)
        ax.tick_params(labelsize=9 if size <= _MOST_NUMBERED else 7)
    if size <= _MOST_NUMBERED:
        font = 9 if counts.max() < 1000 else 6
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            text = str(counts[row, column])
            ax.text(column, row, text, ha="center", va="center", c=colour, size=font)
    return figure


def predicted_against_true(
    true: Any, predicted: Any, target_names: Sequence[str] | None = None
) -> Figure:
    """A panel for each of the first twelve regression targets, from ``[rows, targets]``."""
    true, predicted = (array(values).reshape(len(values), -1) for values in (true, predicted))
    if true.shape != predicted.shape:
        raise ValueError(f"true is {list(true.shape)} but predicted is {list(predicted.shape)}")
    figure, axes = panels(min(true.shape[1], _MOST_TARGETS), size=(3.6, 3.6))
    for i, ax in enumerate(axes):
        ax.axline((np.nanmean(predicted[:, i]),) * 2, slope=1, c=GREY, zorder=0)
        ax.scatter(true[:, i], predicted[:, i], s=12, c=BLUE, alpha=0.6, linewidths=0)
        ax.set(xlabel="true", ylabel="predicted")
        if target_names is not None:
            ax.set_title(label(target_names[i]), **TEXT)
    return figure
