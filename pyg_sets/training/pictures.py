"""The pictures that a run writes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from pyg_sets import viz
from pyg_sets.datasets import SetDataset
from pyg_sets.models import HierarchicalModel, SetModel
from pyg_sets.training.inference import predict

_SETS = 8
_SCATTERED = 2000


def run_pictures(
    model: SetModel,
    dataset: SetDataset,
    scores: Mapping[str, Any],
    history: Sequence[Mapping[str, float]],
) -> Iterator[tuple[str, Figure]]:
    """The name and figure of each picture that suits the model and the data it was scored on."""
    schema = dataset.schema
    yield "curves", viz.learning_curves(history)
    if "confusion" in scores:
        yield "confusion", viz.confusion_matrix(scores["confusion"], schema.class_names)
    if schema.task == "regression":
        some = _spread(dataset, _SCATTERED)
        assert some.labels is not None
        true, predicted = schema.unscale_targets(some.labels), predict(model, some).values
        yield "regression", viz.predicted_against_true(true, predicted, schema.target_names)

    some = _spread(dataset, _SETS // 2 if schema.task == "element" else _SETS)
    batch, titles = some.batch(range(len(some))), _titles(model, some)
    if schema.pos_channels:
        yield "clouds", _clouds(model, some, titles)
    with torch.no_grad():
        attends = model.encode_data(batch).scores is not None
    if attends:
        if not schema.pos_channels and schema.set_column and schema.task != "element":
            titles = [f"{name}: {title}" for name, title in zip(some.names, titles, strict=True)]
        yield "attention", viz.attention(model, batch, titles=titles, up_axis=schema.up_axis)
    elif isinstance(model, HierarchicalModel):
        yield "balls", viz.balls(model, some[0], up_axis=schema.up_axis)
    elif schema.pos_channels and not model.critical_points(batch).all():  # As under a mean.
        figure = viz.critical_points(model, batch, titles=titles, up_axis=schema.up_axis)
        yield "critical_points", figure


def _spread(dataset: SetDataset, count: int) -> SetDataset:
    """Sets from all over ``dataset``, which is usually sorted by class."""
    count = min(count, len(dataset))
    return dataset[((np.arange(count) + 0.5) * len(dataset) / count).astype(int).tolist()]


def _titles(model: SetModel, some: SetDataset) -> list[str]:
    schema, labels = some.schema, some.labels
    if labels is None:
        return [PurePath(name).name for name in some.names]
    found = predict(model, some)
    if schema.task == "regression":
        pairs = zip(schema.unscale_targets(labels)[:, 0], found.values[:, 0], strict=True)
        return [f"{true:.4g}, predicted {value:.4g}" for true, value in pairs]
    names = zip((schema.class_names[i] for i in labels), found.classes, strict=True)
    return [true if true == said else f"{true}, taken for {said}" for true, said in names]


def _clouds(model: SetModel, some: SetDataset, titles: list[str]) -> Figure:
    schema, indices = some.schema, [*range(len(some))]
    options: dict[str, Any] = {"class_names": schema.class_names, "up_axis": schema.up_axis}
    if schema.task != "element":
        return viz.clouds(some.batch(indices), titles=titles, **options)
    labels = torch.cat([some.batch(indices).y, predict(model, some).values.argmax(1)])
    titles = ["true"] * len(some) + ["predicted"] * len(some)
    return viz.clouds(some.batch(indices * 2), labels, titles=titles, columns=len(some), **options)
