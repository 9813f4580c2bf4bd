"""Opening unlabelled data for a trained model."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pyg_sets.datasets.building import write_layout
from pyg_sets.datasets.cache import temporary
from pyg_sets.datasets.dataset import SetDataset
from pyg_sets.datasets.encoding import Encoder
from pyg_sets.datasets.files import Files, is_archive, open_files, read_file
from pyg_sets.datasets.fitting import unknown_categories
from pyg_sets.datasets.layouts import Item, Layout, load_cloud
from pyg_sets.datasets.messages import DataWarning, listed
from pyg_sets.datasets.names import match
from pyg_sets.datasets.opening import require_sets, usable
from pyg_sets.datasets.options import Reading, reading_for
from pyg_sets.datasets.releases import SHAPENET_CATEGORIES, layout_of
from pyg_sets.datasets.schema import Schema
from pyg_sets.datasets.sources import TABLES, about, write_tables


def open_inputs(
    inputs: Any,
    schema: Schema,
    *,
    condition: str | None = None,
    set_column: str | int | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    skip_bad: bool = False,
) -> SetDataset:
    """Raw inputs without labels, each prepared bit for bit as :func:`open_data` would.

    Args:
        inputs: A file, folder or archive, or a list of them. For a model trained on a table:
            tables or DataFrames. Items keep this order, and ``names`` has their paths or set ids.
        schema: The model's schema.
        condition: The category of every input, for a model that reads one. By default a folder
            in each file's path must name it.
        set_column: The set column, if it has another name than in training.
        header: See :func:`open_data`.
        decimal: See :func:`open_data`.
        skip_bad: Go on without inputs that cannot be used; ``skipped`` then lists them.
    """
    single = isinstance(inputs, str | os.PathLike | Mapping) or hasattr(inputs, "iloc")
    sources = [
        Path(p).expanduser() if isinstance(p, str | os.PathLike) else p
        for p in ([inputs] if single else inputs)
    ]
    if not sources:
        raise ValueError("expected at least one file, folder or table")
    if missing := [str(p) for p in sources if isinstance(p, Path) and not p.exists()]:
        raise FileNotFoundError(f"no such file or folder: {listed(missing)}")
    column = None if set_column is None else str(set_column)
    given = Reading(labelled=False, set_column=column, header=header, decimal=decimal)
    reading = reading_for(schema, given)
    if reading.set_column is not None:
        store = temporary(partial(write_tables, list(_tables(sources)), reading))
    else:
        store = temporary(partial(_write_files, sources, reading, schema, condition))

    names, skipped = store.meta["names"], list(map(tuple, store.meta["skipped"]))
    require_sets("the input", names, skipped, skip_bad)
    with about(sources[0] if len(sources) == 1 and isinstance(sources[0], Path) else "the input"):
        ids = usable(store, schema, names, skipped, skip_bad, complete=True)
    for note in (*store.meta["notes"], *unknown_categories(store, schema)):
        warnings.warn(note, DataWarning, stacklevel=2)
    dataset = SetDataset(Encoder(store, schema, ids, names, labelled=False), ids)
    dataset.skipped = skipped
    return dataset


def _tables(sources: Sequence[Any]) -> Iterator[Any]:
    for source in sources:
        if isinstance(source, Path) and source.is_dir():
            with open_files(source) as files:
                yield from (source / name for name in files.names if name.lower().endswith(TABLES))
        elif isinstance(source, Path) and source.suffix.lower() not in TABLES:
            raise ValueError(f"{source}: the model reads tables ({', '.join(TABLES)})")
        else:
            yield source


def _write_files(
    sources: Sequence[Any], reading: Reading, schema: Schema, condition: str | None, folder: Path
) -> dict[str, Any]:
    notes: list[str] = []
    loose = Files([], lambda name: read_file(Path(name)))

    def items(stack: ExitStack) -> Iterator[Item]:
        for path in sources:
            if not isinstance(path, Path):
                raise TypeError(f"the model reads files: expected paths, got {type(path).__name__}")
            if not path.is_dir() and not is_archive(path):
                yield Item(str(path), partial(load_cloud, loose, str(path), reading))
                continue
            with about(path):
                layout = layout_of(stack.enter_context(open_files(path)), reading)
            notes.extend(f"{path}: {note}" for note in layout.notes)
            for item in layout.items:
                item.name = f"{path}{os.sep}{item.name}"
                yield item

    with ExitStack() as stack:
        found = (_with_condition(item, schema, condition) for item in items(stack))
        return write_layout(Layout(list(found), {"task": schema.task}, notes), reading, folder)


def _with_condition(item: Item, schema: Schema, given: str | None) -> Item:
    if not schema.condition_names:
        return item
    folders = reversed(Path(item.name).absolute().parent.parts)
    names = [given] if given else [SHAPENET_CATEGORIES.get(f, (f,))[0] for f in folders]
    places = [place for place in match(names, schema.condition_names) if place >= 0]
    choices = listed(schema.condition_names, 20)
    if given and not places:
        raise ValueError(f"condition must be one of {choices}, got {given!r}")
    if places:
        item.condition = schema.condition_names[places[0]]
    else:
        item.problem = (
            f"needs its category as a folder's name or --condition (condition=): {choices}"
        )
    return item
