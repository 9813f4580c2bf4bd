"""The usual scores of each task, from labels and predictions on the host."""

from collections.abc import Sequence

import numpy as np


def confusion(labels: np.ndarray, predicted: np.ndarray, num_classes: int) -> np.ndarray:
    """Counts with one row per true class and one column per predicted class.

    >>> confusion(np.array([0, 1, 1]), np.array([0, 0, 1]), 2).tolist()
    [[1, 0], [1, 1]]
    """
    pairs = labels.astype(np.int64) * num_classes + predicted
    return np.bincount(pairs, minlength=num_classes**2).reshape(num_classes, num_classes)


def class_counts(labels: np.ndarray, predicted: np.ndarray, num_classes: int) -> np.ndarray:
    """Three rows: how often each class was found rightly, was the label, and was predicted."""
    groups = labels[labels == predicted], labels, predicted
    return np.stack([np.bincount(group, minlength=num_classes) for group in groups])


def class_scores(counts: np.ndarray) -> dict[str, float]:
    """Accuracy, and the means of recall and F1 over the classes that occur."""
    right, true, predicted = counts
    return {
        "accuracy": float(right.sum() / true.sum()),
        "mean_class_accuracy": _mean_ratio(right, true),
        "macro_f1": _mean_ratio(2 * right, true + predicted),
    }


def mean_iou(counts: np.ndarray) -> float:
    """Intersection over union of each class that is present or predicted, averaged."""
    right, true, predicted = counts
    return _mean_ratio(right, true + predicted - right)


def set_iou(labels: np.ndarray, predicted: np.ndarray, parts: Sequence[int] | None = None) -> float:
    """The mean IoU within one set.

    With ``parts``, the classes of the set's category, it is ShapeNet's: a part that is neither
    present nor predicted scores 1.

    >>> set_iou(np.array([0, 0, 1]), np.array([0, 1, 1]), parts=[0, 1, 2])
    0.6666666666666666
    """
    classes = np.union1d(labels, predicted) if parts is None else np.asarray(parts)
    width = int(max(classes.max(), labels.max(), predicted.max())) + 1
    right, true, found = class_counts(labels, predicted, width)[:, classes]
    either = true + found - right
    return float(np.where(either == 0, 1, right / np.maximum(either, 1)).mean())


def roc_auc(positive: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive scores above a negative, with ties counted as half.

    >>> roc_auc(np.array([False, False, True, True]), np.array([0.1, 0.4, 0.4, 0.8]))
    0.875
    """
    negatives = np.sort(scores[~positive])
    below = np.searchsorted(negatives, scores[positive], side="left")
    up_to = np.searchsorted(negatives, scores[positive], side="right")
    return float((below + up_to).mean() / (2 * len(negatives)))


def regression_scores(targets: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Errors in the targets' own units over ``[rows, targets]``; NaN targets are left out.

    R² is the mean over the targets that vary, and is missing if none does.
    """
    known = ~np.isnan(targets)
    errors = np.where(known, predicted - targets, 0)
    scores = {
        "rmse": float(np.sqrt(np.square(errors).sum() / known.sum())),
        "mae": float(np.abs(errors).sum() / known.sum()),
    }
    columns = [column[rows] for column, rows in zip(targets.T, known.T, strict=True)]
    spread = np.array([len(c) * c.var() if len(c) and np.ptp(c) else 0 for c in columns])
    if spread.any():
        scores["r2"] = 1 - _mean_ratio(np.square(errors).sum(0), spread)
    return scores


def _mean_ratio(above: np.ndarray, below: np.ndarray) -> float:
    return float((above[below > 0] / below[below > 0]).mean())
