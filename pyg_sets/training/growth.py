"""Growing a trained model to suit new data, and training it without forgetting the old."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sets import grow
from pyg_sets.datasets import DataWarning, Schema, SetDataset
from pyg_sets.datasets.messages import listed
from pyg_sets.grow.objective import GrownLoss, rarity
from pyg_sets.grow.recall import head_inputs, recall
from pyg_sets.models import SetModel
from pyg_sets.training.batches import fetch, move
from pyg_sets.training.devices import is_first_process, pick_device
from pyg_sets.training.fitting import FitResult, fit
from pyg_sets.training.inference import (
    as_dataset,
    in_data_units,
    output_names,
    outputs,
    plan_batches,
    required_schema,
    schema_of,
)
from pyg_sets.training.losses import check_labels
from pyg_sets.training.recipe import Recipe
from pyg_sets.training.replay import Encoded, Joined, check_grew

# Training follows at once, so new classes need not start far below the old ones.
MASS = 0.5
_SCARCE = 0.25
_RECALLED_PER_CLASS = 32
_RECALL_SOURCES = 256


def grow_for(model: SetModel, schema: Schema, **options: Any) -> SetModel:
    """A copy of ``model`` with the inputs and outputs that ``schema`` adds, and their names.

    Args:
        model: A model that records its schema.
        schema: That of data opened with ``schema=schema_of(model), grow=True``.
        **options: For ``pyg_sets.extend``, such as ``hidden``. ``mass`` is 0.5 by default.
    """
    old = required_schema(model)
    check_grew(schema, old)
    places, added = schema.new_inputs(old), schema.out_channels - old.out_channels
    options = {"mass": MASS, "at": places or None, **options}
    grown: Any = grow.extend(model, len(places), added, **options)
    grown.metadata["schema"] = schema.to_dict()
    return grown


def fit_grown(
    model: SetModel,
    old: SetModel,
    train: SetDataset,
    val: Any = None,
    *,
    old_data: SetDataset | None = None,
    freeze: bool | None = None,
    head_only: bool = False,
    distill: float | None = None,
    **options: Any,
) -> FitResult:
    """Train ``model``, which grew from ``old``, in place, so that it keeps what ``old`` knows.

    Args:
        model: What :func:`grow_for` returned.
        old: The model that it grew from. It is left as it is.
        train: The new data, under the grown schema. It may have old classes too.
        val: Data to score after each epoch.
        old_data: Sets under the old schema, to train beside ``train``. They get zeros for new
            inputs and no label for new targets.
        freeze: Train only what is new. By default, if an old class or target has no sample.
        head_only: Encode each set once, without augmentation, and train the head on that.
        distill: The weight of ``old`` as a teacher of the old outputs. By default it is 1 if an
            old class has under a quarter of the samples of the median new one, and else 0.
        **options: For :func:`fit`, less ``loss``.
    """
    for data in [train] if old_data is None else [train, old_data]:
        if not isinstance(data, SetDataset):
            raise TypeError(
                f"expected datasets from open_data, got {type(data).__name__}: for other data, "
                "call fit, with the help of pyg_sets.grow"
            )
    if old_data is not None:
        train = Joined(train.schema, [train, old_data])
    with remembering(model, old, train, options, freeze, head_only, distill) as (train, options):
        return fit(model, train, val, **options)


@contextmanager
def remembering(
    model: SetModel,
    old: SetModel,
    train: SetDataset,
    options: Mapping[str, Any],
    freeze: bool | None = None,
    head_only: bool = False,
    distill: float | None = None,
) -> Iterator[tuple[SetDataset, dict[str, Any]]]:
    """The data and options that :func:`fit_grown` gives :func:`fit`, valid within the block."""
    _check(model, old, options, head_only, distill)
    as_dataset(model, train)  # Raises unless it was prepared for this model.
    counts, masked = _label_counts(train), grow.masked_classes(model)
    absent = [i for i in range(old.out_channels) if not counts[i] and i not in masked]
    if absent and not freeze and is_first_process():
        names = output_names(model)
        fate = "only what is new trains" if freeze is None else "the model can forget them"
        warnings.warn(
            f"there are no samples of {listed([names[i] for i in absent])}, so {fate}: a few of "
            "each, from --old-data, give better results",
            DataWarning,
            stacklevel=4,
        )
    freeze = bool(absent) if freeze is None else freeze
    device = pick_device(options.get("device", "auto"))
    classifies = grow.growth_of(model).kind == "softmax"
    shares = rarity(counts, old.out_channels) if classifies else torch.ones(len(counts))
    if distill is None:
        distill = float(not freeze and shares.min() < _SCARCE)
    recalled, weight = None, len(absent) / max(len(absent) + int((counts > 0).sum()), 1)
    if freeze and absent and classifies:
        recalled, shares[absent] = _recalled(model, old, train, absent, device), 1
    smoothing = options.get("label_smoothing", Recipe.label_smoothing)
    loss = GrownLoss(model, old, smoothing, distill, shares, recalled, weight)
    # Whitened steps move every direction of a matrix, also those that the new data never uses.
    options = {"whiten": False, **options, "loss": loss}
    with ExitStack() as undo:
        if head_only:
            train = Encoded(train, torch.cat([*_head_inputs(model, train, device)]))
            options |= {"augment": False, "subsample": 0}
            for parameter in {*model.parameters()} - {*model.head.parameters()}:
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
        if freeze:
            undo.enter_context(grow.frozen(model))
        yield train, options


def old_and_new_scores(model: SetModel, data: Any) -> dict[str, float | None]:
    """Accuracy on the ``old`` classes of a grown model, on its ``new`` ones, and on ``all``.

    Every sample chooses among all classes. For regression it is the RMSE of the old and the new
    targets, in the data's units. A score is ``None`` where the dataset ``data`` has no such label.
    """
    dataset, schema = as_dataset(model, data), schema_of(model)
    if dataset is None:
        raise TypeError(f"expected a dataset or a list of Data, got {type(data).__name__}")
    first = model.out_channels - grow.growth_of(model).outputs
    sums, counts = torch.zeros(2, model.out_channels, dtype=torch.float64)
    for batch, found in outputs(model, dataset, plan_batches(dataset, None)):
        check_labels(model, batch)
        y = batch.y.cpu()
        if regression := y.is_floating_point():
            y = y.reshape(found.shape)
            sums += (in_data_units(found, schema) - in_data_units(y, schema)).square().nansum(0)
        else:
            y = y.reshape(-1)
            sums += _counted(y[found.argmax(1) == y], len(sums))
        counts += _counted(y, len(counts))
    parts = {"old": slice(first), "new": slice(first, None), "all": slice(None)}
    means = {name: float(sums[part].sum() / counts[part].sum()) for name, part in parts.items()}
    power = 0.5 if regression else 1
    return {name: None if math.isnan(mean) else mean**power for name, mean in means.items()}


def _check(
    model: SetModel, old: SetModel, options: Mapping[str, Any], head_only: bool, distill: Any
) -> None:
    growth = grow.growth_of(model)
    sizes = model.in_channels - len(growth.inputs), model.out_channels - growth.outputs
    if (old.in_channels, old.out_channels) != sizes:
        raise ValueError(
            f"the model grew from one with {sizes[0]} inputs and {sizes[1]} outputs, but old has "
            f"{old.in_channels} and {old.out_channels}"
        )
    if growth.kind == "sigmoid" or "loss" in options:
        raise ValueError("for sigmoids, or a loss of your own, call fit with loss=")
    if distill is not None and not (isinstance(distill, Real) and 0 <= float(distill) < math.inf):
        raise ValueError(f"distill must be a number of 0 or more, got {distill!r}")
    if not head_only:
        return
    if model.level != "set":
        raise ValueError("--head-only keeps one vector per set, but the model labels elements")
    if any(not name.startswith("head.") for name in growth.blocks):
        raise ValueError(
            "with --head-only, new inputs and wider layers before the head could not learn: drop "
            "it, or leave the inputs out with --ignore-columns or --no-normals"
        )
    if options.get("augment", True) not in (True, False) or options.get("subsample"):
        raise ValueError(
            "--head-only encodes each set once: it cannot rotate, augment or subsample"
        )


def _counted(y: Tensor, width: int) -> Tensor:
    """How many labels each class or target has."""
    return (~y.isnan()).sum(0) if y.is_floating_point() else y[y >= 0].bincount(minlength=width)


def _label_counts(data: SetDataset) -> Tensor:
    labels = data.labels
    parts = (fetch(data, ids).y for ids in plan_batches(data, None)) if labels is None else [labels]
    return torch.stack([_counted(y.cpu(), data.schema.out_channels) for y in parts]).sum(0)


def _head_inputs(model: SetModel, data: SetDataset, device: torch.device) -> Iterator[Tensor]:
    """Batch by batch, in eval mode and on the CPU."""
    body, dtype = copy.deepcopy(model).to(device).eval(), next(model.parameters()).dtype
    for ids in plan_batches(data, None):
        with torch.no_grad():
            rows = head_inputs(body, move(fetch(data, ids), device, dtype))
        yield rows.cpu()


def _recalled(
    model: SetModel, old: SetModel, train: SetDataset, classes: list[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Inputs of the head for each of ``classes``. Every process and resumed run gets the same."""
    known = sorted({*range(old.out_channels)} - {*grow.masked_classes(old)})
    random, labels = np.random.default_rng(0), torch.tensor(known).repeat(_RECALLED_PER_CLASS)
    sources = train[random.permutation(len(train))[:_RECALL_SOURCES]]
    batches = _head_inputs(model, sources, device)
    rows = torch.cat([rows[random.permutation(len(rows))[: len(labels)]] for rows in batches])
    rows = rows[random.integers(len(rows), size=len(labels))]
    rows = recall(copy.deepcopy(old).to(device), rows.to(device), labels.to(device)).cpu()
    wanted = torch.isin(labels, torch.tensor(classes))
    return rows[wanted], labels[wanted]
