"""Scoring a model on labelled data."""

from collections import defaultdict
from typing import Any

import numpy as np
from torch import Tensor, distributed
from torch_geometric.data import Batch

from pyg_sets.datasets import Schema, Splits, open_data
from pyg_sets.models import SetModel
from pyg_sets.training import metrics
from pyg_sets.training.batches import layout_of
from pyg_sets.training.inference import (
    as_dataset,
    in_data_units,
    output_names,
    outputs,
    plan_batches,
    report_skipped,
    required_schema,
    schema_of,
)
from pyg_sets.training.losses import check_labels, cross_entropy

MAX_CONFUSION_CLASSES = 256


def evaluate(
    model: SetModel,
    data: Any = None,
    *,
    split: str | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The usual scores of the model's task, as plain JSON values.

    Where several processes train together, all must call this. They share the work, each set
    counts once, and all get the same result.

    Args:
        model: A trained model. It runs on the device that it is on.
        data: A dataset or a list of ``Data``; or a dataset's name, a folder, an archive or a table,
            which is prepared as the training data was.
        split: ``"train"``, ``"val"`` or ``"test"`` of raw data. By default test, or else val.
        batch_size: Sets per batch. By default a batch has about 32,000 elements.
        **options: For ``pyg_sets.datasets.open_data``, such as ``skip_bad``.
    """
    dataset, facts = as_dataset(model, data), {}
    if dataset is None:
        splits = open_data(data, schema=required_schema(model), **options)
        report_skipped(splits.skipped)
        facts["split"] = _choose(splits, split)
        dataset = getattr(splits, facts["split"])
    elif split is not None or options:
        raise TypeError(f"{next(iter(options), 'split')} applies to raw data, not to a dataset")

    batches, schema = plan_batches(dataset, batch_size), schema_of(model)
    together = distributed.is_available() and distributed.is_initialized()
    if together:
        batches = batches[distributed.get_rank() :: distributed.get_world_size()]
    tally = _Tally()
    for batch, found in outputs(model, dataset, batches):
        check_labels(model, batch.cpu("y"))
        if batch.y.is_floating_point():
            _add_regression(tally, batch, found, schema)
        else:
            _add_classes(tally, batch, found, schema, model.level == "element")
    if together:
        tally = _merge(tally)
    return facts | {"sets": len(dataset)} | _scores(tally, output_names(model))


class _Tally:
    """What scores are made from: ``sums``, and ``rows`` of a few numbers per set."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = defaultdict(int)
        self.rows: dict[str, list[np.ndarray]] = defaultdict(list)


def _choose(splits: Splits, split: str | None) -> str:
    held = [name for name in ("test", "val", "train") if getattr(splits, name)]
    if split is None and held and held[0] != "train":
        split = held[0]
    if split is None or split not in held:
        raise ValueError(
            f"the data has no {split or 'test or val'} split: choose a split from {held}"
        )
    return split


def _add_regression(tally: _Tally, batch: Batch, found: Tensor, schema: Schema | None) -> None:
    targets = batch.y.reshape(found.shape)
    tally.sums["loss"] += float((found - targets).square().nansum())
    tally.sums["labels"] += int((~targets.isnan()).sum())
    tally.rows["targets"].append(in_data_units(targets, schema).numpy())
    tally.rows["predicted"].append(in_data_units(found, schema).numpy())


def _add_classes(
    tally: _Tally, batch: Batch, logits: Tensor, schema: Schema | None, by_element: bool
) -> None:
    y = batch.y.reshape(-1).long()
    labels, predicted, classes = y.numpy(), logits.argmax(1).numpy(), logits.size(1)
    known = labels >= 0
    tally.sums["loss"] += float(cross_entropy(logits, y)) * known.sum()
    tally.sums["labels"] += known.sum()
    tally.sums["counts"] += metrics.class_counts(labels[known], predicted[known], classes)
    if classes <= MAX_CONFUSION_CLASSES:
        tally.sums["confusion"] += metrics.confusion(labels[known], predicted[known], classes)
    if by_element:
        parts = schema.condition_classes if schema else ()
        ptr = layout_of(batch).host_ptr
        categories = batch.condition.argmax(1).tolist() if parts else [-1] * (len(ptr) - 1)
        for start, end, category in zip(ptr[:-1], ptr[1:], categories, strict=True):
            rows = start + np.flatnonzero(known[start:end])
            if len(rows):
                own = parts[category] if parts else None
                iou = metrics.set_iou(labels[rows], predicted[rows], own)
                tally.rows["ious"].append(np.array([[iou, category]]))
    elif classes == 2:
        margins = (logits[:, 1] - logits[:, 0]).numpy()
        tally.rows["margins"].append(np.column_stack([labels, margins])[known])


def _merge(own: _Tally) -> _Tally:
    tallies: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(tallies, own)
    merged = _Tally()
    for tally in tallies:
        for name, value in tally.sums.items():
            merged.sums[name] += value
        for name, parts in tally.rows.items():
            merged.rows[name] += parts
    return merged


def _scores(tally: _Tally, names: list[str]) -> dict[str, Any]:
    sums, rows = tally.sums, {name: np.concatenate(parts) for name, parts in tally.rows.items()}
    if not sums["labels"]:
        raise ValueError("the data has no labels to score against: every y is negative or NaN")
    loss = {"loss": float(sums["loss"] / sums["labels"])}
    if "targets" in rows:
        return metrics.regression_scores(rows["targets"], rows["predicted"]) | loss

    scores: dict[str, Any] = metrics.class_scores(sums["counts"])
    if "ious" in rows:
        ious, categories = rows["ious"].T
        scores |= {"miou": metrics.mean_iou(sums["counts"]), "instance_miou": float(ious.mean())}
        if categories[0] >= 0:
            means = [ious[categories == category].mean() for category in np.unique(categories)]
            scores["category_miou"] = float(np.mean(means))
    if "margins" in rows and len(np.unique(rows["margins"][:, 0])) == 2:
        scores["roc_auc"] = metrics.roc_auc(rows["margins"][:, 0] == 1, rows["margins"][:, 1])
    right, true, _ = sums["counts"].tolist()
    by_class = {name: r / t for name, r, t in zip(names, right, true, strict=True) if t}
    scores |= loss | {"class_accuracy": by_class}
    if "confusion" in sums:
        scores |= {"class_names": names, "confusion": sums["confusion"].tolist()}
    return scores
