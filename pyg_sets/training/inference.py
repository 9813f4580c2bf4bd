"""Running a trained model over files, tables or datasets."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from pyg_sets.datasets import DataWarning, Schema, SetDataset, open_inputs
from pyg_sets.grow.record import task_of
from pyg_sets.models import SetModel
from pyg_sets.training.batches import fetch, item_names, layout_of, move

_BATCH_ELEMENTS = 2**15
_BATCH_SETS = 32  # Where sizes are not known beforehand.
_PREPARATION = (
    *("task", "class_names", "targets", "pos_channels", "normals", "features"),
    *("condition_names", "normalize", "pos_scale"),
)


@dataclass(frozen=True)
class Predictions:
    """A model's answers, with one row per set, or per element where ``sizes`` is given.

    Attributes:
        names: Each set's path, or its id in the table.
        columns: The name of each class, regression target or embedding channel.
        values: Probabilities, targets in the data's own units, or embeddings.
        classifies: Whether ``values`` are probabilities.
        sizes: The number of rows of each set, for answers per element.
        name_column: The heading of ``names`` in CSV.
    """

    names: list[str]
    columns: list[str]
    values: Tensor
    classifies: bool = False
    sizes: list[int] | None = None
    name_column: str = "path"

    @property
    def classes(self) -> list[str]:
        """The name of the likeliest class of each row."""
        if not self.classifies:
            raise ValueError("these are not probabilities of classes: read `values`")
        return [self.columns[i] for i in self.values.argmax(1).tolist()]

    def write_csv(self, file: TextIO, *, all_classes: bool = False) -> None:
        """Name, class and probability; ``all_classes`` adds each class's probability."""
        head, names = [self.name_column], [_cell(name) for name in self.names]
        keys: Iterable[tuple[Any, ...]] = zip(names)
        if self.sizes is not None:
            head.append("element")
            keys = ((n, i) for n, size in zip(names, self.sizes, strict=True) for i in range(size))
        head += ["class", "probability"] * self.classifies
        numbers = all_classes or not self.classifies
        head += [f"p({c})" if self.classifies else c for c in self.columns] * numbers
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_cell, head))
        writer.writerows(
            (*key, *cells) for key, cells in zip(keys, self._rows(numbers), strict=True)
        )

    def _rows(self, numbers: bool) -> Iterator[Sequence[str]]:
        classes = np.array([_cell(name) for name in self.columns], object)
        for part in self.values.split(4096):
            values, blocks = part.numpy(), []
            if self.classifies:
                blocks += [classes[values.argmax(1)], np.char.mod("%.6g", values.max(1))]
            if numbers:  # The shortest digits that give the same value back.
                blocks.append(values.astype(str))
            yield from np.column_stack(blocks).tolist()


def predict(
    model: SetModel, inputs: Any, *, batch_size: int | None = None, **options: Any
) -> Predictions:
    """Class probabilities, or regression values in the data's own units.

    Args:
        model: A trained model. It runs on the device that it is on.
        inputs: Paths of files, folders or tables, or a DataFrame, prepared as the training data
            was; or a dataset, a list of ``Data``, a ``Batch`` or a ``Data``, used as they are.
        batch_size: Sets per batch. By default a batch has about 32,000 elements.
        **options: For ``pyg_sets.datasets.open_inputs``, such as ``skip_bad``.
    """
    dataset, schema = _open(model, inputs, options), schema_of(model)
    classifies = task_of(model) != "regression"
    rows, sizes = [], []
    for batch, found in outputs(model, dataset, plan_batches(dataset, batch_size)):
        rows.append(found.softmax(1) if classifies else in_data_units(found, schema))
        sizes += layout_of(batch).host_sizes.tolist()
    return Predictions(
        item_names(dataset),
        output_names(model),
        torch.cat(rows),
        classifies,
        sizes if model.level == "element" else None,
        _name_column(schema),
    )


def embed(
    model: SetModel, inputs: Any, *, batch_size: int | None = None, **options: Any
) -> Predictions:
    """One vector per set, as ``values``. The arguments are those of :func:`predict`."""
    dataset = _open(model, inputs, options)
    batches = plan_batches(dataset, batch_size)
    vectors = torch.cat([found for _, found in outputs(model, dataset, batches, embedding=True)])
    columns = [f"e{i}" for i in range(vectors.size(1))]
    return Predictions(
        item_names(dataset), columns, vectors, name_column=_name_column(schema_of(model))
    )


def schema_of(model: SetModel) -> Schema | None:
    """How the model's training data was prepared, if it came from ``pyg_sets.datasets``."""
    values = model.metadata.get("schema")
    return None if values is None else Schema.from_dict(values)


def required_schema(model: SetModel) -> Schema:
    schema = schema_of(model)
    if schema is None:
        raise ValueError(
            "the model does not record how to prepare files, as it was not trained on data from "
            "pyg_sets.datasets: give it a dataset of prepared Data objects"
        )
    return schema


def report_skipped(skipped: Iterable[tuple[str, str]]) -> None:
    for name, cause in skipped:
        warnings.warn(f"skipped {name}: {cause}", DataWarning, stacklevel=3)


def output_names(model: SetModel) -> list[str]:
    schema = schema_of(model)
    if schema is None:
        return [*map(str, range(model.out_channels))]
    return [*(schema.class_names or schema.target_names)]


def in_data_units(values: Tensor, schema: Schema | None) -> Tensor:
    return values.cpu().double() if schema is None else schema.unscale_targets(values)


def as_dataset(model: SetModel, data: Any) -> Any:
    """``data`` as a sequence of ``Data``, or ``None`` if it is raw: paths or a table."""
    if isinstance(data, Data):
        return data.to_data_list() if isinstance(data, Batch) else [data]
    if isinstance(data, SetDataset):
        schema = schema_of(model) or data.schema
        for name in _PREPARATION:
            if getattr(schema, name) != getattr(data.schema, name):
                raise ValueError(
                    f"the dataset and the model's training data differ in {name}: "
                    "open the data with schema=pyg_sets.training.schema_of(model)"
                )
    elif isinstance(data, Sequence):
        return data if len(data) == 0 or isinstance(data[0], Data) else None
    return data if isinstance(data, torch.utils.data.Dataset) else None


def plan_batches(dataset: Any, batch_size: int | None) -> list[np.ndarray]:
    """The indices of each batch, in order."""
    if len(dataset) == 0:
        raise ValueError("expected at least one set, got none")
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    indices = np.arange(len(dataset))
    if batch_size is None and isinstance(dataset, SetDataset):
        groups = (dataset.sizes.cumsum() - 1) // _BATCH_ELEMENTS
    else:
        groups = indices // (batch_size or _BATCH_SETS)
    return np.split(indices, np.flatnonzero(np.diff(groups)) + 1)


def outputs(
    model: SetModel, dataset: Any, batches: Iterable[np.ndarray], embedding: bool = False
) -> Iterator[tuple[Batch, Tensor]]:
    """Each batch with the model's output in eval mode, on the CPU and in at least float32.

    Classes that cannot occur under a set's condition get −∞.
    """
    weight, allowed = next(model.parameters()), _allowed_classes(model)
    by_element = model.level == "element" and not embedding
    for indices in batches:
        batch = move(fetch(dataset, indices), weight.device, weight.dtype)
        with _evaluating(model):
            found = model.embed(batch) if embedding else model(batch)
        found = found.to("cpu", torch.promote_types(found.dtype, torch.float32))
        owners = batch.batch.cpu() if by_element else torch.arange(len(indices))
        if len(broken := owners[(found.isnan() | found.isposinf()).any(1)]):
            name = item_names(dataset)[indices[int(broken[0])]]
            raise ValueError(
                f"the output for set {name} is not finite: its input or the model is not"
            )
        if allowed is not None and not embedding:
            found = found.masked_fill(~allowed[batch.condition.argmax(1).cpu()[owners]], -torch.inf)
        yield batch, found


@contextmanager
def _evaluating(model: SetModel) -> Iterator[None]:
    """Eval mode without gradients. Each submodule gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        if training:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def _allowed_classes(model: SetModel) -> Tensor | None:
    schema = schema_of(model)
    if schema is None or not schema.condition_classes:
        return None
    allowed = torch.zeros(schema.condition_channels, schema.out_channels, dtype=torch.bool)
    for row, classes in zip(allowed, schema.condition_classes, strict=True):
        row[list(classes)] = True
    return allowed


def _open(model: SetModel, inputs: Any, options: dict[str, Any]) -> Any:
    dataset = as_dataset(model, inputs)
    if dataset is not None:
        if options:
            raise TypeError(f"{', '.join(options)} apply to files and tables, not to a dataset")
        return dataset
    dataset = open_inputs(inputs, required_schema(model), **options)
    report_skipped(dataset.skipped)
    return dataset


def _name_column(schema: Schema | None) -> str:
    return "set" if schema is None else schema.set_column or "path"


def _cell(text: str) -> str:
    """``text`` in a form that a spreadsheet will not run as a formula."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    number = re.fullmatch(r"[+-]\d+(\.\d+)?", text)  # The classes -1 and +1 stay as they are.
    return f"'{text}" if risky and not number else text
