"""Opening labelled data for training and evaluation."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np

from pyg_sets.datasets import fitting, generated, limits
from pyg_sets.datasets.cache import Store
from pyg_sets.datasets.dataset import SetDataset
from pyg_sets.datasets.encoding import Encoder
from pyg_sets.datasets.messages import BadFilesError, DataWarning, listed
from pyg_sets.datasets.names import SPLITS, match
from pyg_sets.datasets.options import Reading, reading_for
from pyg_sets.datasets.readers.columns import column_name
from pyg_sets.datasets.schema import FORMAT, Kind, Normalization, Schema, SplitRule, Task
from pyg_sets.datasets.sources import Root, Source, about, open_store, resolve, share_store
from pyg_sets.datasets.splitting import Splitter

Column = str | int
Columns = Column | Sequence[Column] | None


@dataclass
class Splits:
    """A dataset's parts, ``None`` where it has no such sets, and how they were prepared.

    ``skipped`` has the (name, cause) of what ``skip_bad`` left out. ``notes`` says what else was
    left out or assumed; each was also given as a :class:`DataWarning`.
    """

    name: str
    schema: Schema
    train: SetDataset | None
    val: SetDataset | None
    test: SetDataset | None
    skipped: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def open_data(
    source: Any = None,
    *,
    schema: Schema | None = None,
    grow: bool = False,
    task: Task | None = None,
    num_points: int | None = None,
    normals: bool | None = None,
    normalize: Normalization | None = None,
    kind: Kind | None = None,
    set_column: Column | None = None,
    label_column: Columns = None,
    split_column: Column | None = None,
    pos_columns: Columns = None,
    features: Columns = None,
    ignore_columns: Columns = None,
    categorical: Columns = None,
    header: bool | None = None,
    decimal: str | None = None,
    test_fraction: float = 0.2,
    val_fraction: float = 0.0,
    seed: int = 0,
    skip_bad: bool = False,
    root: Root = None,
    force_reload: bool = False,
) -> Splits:
    """Read labelled sets into the cache, split them, and fit their preprocessing.

    Columns are given by name or by number: 1 is the first and, in a table, -1 the last.

    Args:
        source: ``None`` for generated shapes; ``"ModelNet10"``, ``"ModelNet40"`` or
            ``"ShapeNetPart"``; a folder; an archive or its URL; a table; a DataFrame or a dict
            of columns.
        schema: A model's schema. Data is then prepared and split as it was in training, and the
            options that the schema settles are not read. Other data without splits is ``test``,
            except for copies of sets that the model was trained on.
        grow: With ``schema``: append new classes, targets, columns and categories to its own.
            Sets that lack an input get zeros. One that a whole class lacks must be asked for.
        task: By default the labels decide.
        num_points: Points sampled from each mesh (1,024 by default). If given, larger sets are
            also cut to a fixed subset of this size. Per-element tasks keep every point and vertex.
        normals: Whether normals are an input; by default, if every file has them. ``True`` gives
            meshes those of their faces.
        normalize: See :class:`Schema`. The default is ``"set"``, and ``"shared"`` for regression.
        kind: Whether the first columns of files without column names are coordinates.
        set_column: The table column that says which set each row belongs to.
        label_column: The labels, or several targets. For files, a column of per-element labels or
            of the folder's ``labels.csv``.
        split_column: The table column that says train, val or test (default: ``split``).
        pos_columns: Table columns that are coordinates, which makes its sets clouds.
        features: The only columns to use for ``x``.
        ignore_columns: Columns to leave out.
        categorical: Table columns whose numbers are categories.
        header: Whether a table's first row names its columns; by default its cells decide.
        decimal: ``"."`` or ``","``, for a table whose numbers leave it open.
        test_fraction: Held out of each class, if the data has neither a test nor a val split.
        val_fraction: Held out of each class, if the data has no val split.
        seed: Decides which sets are held out.
        skip_bad: Go on without the files and sets that cannot be used.
        root: The folder for downloads (default ``./datasets``) and for the cache (default
            ``$PYG_SETS_CACHE``, else ``~/.cache/pyg_sets``).
        force_reload: Rebuild the cache even though nothing has changed.

    Raises:
        BadFilesError: With every file that cannot be used, and why.

    >>> rows = {"bag": [1, 1, 2], "label": ["a", "a", "b"], "size": [0.5, 1.0, 3.0]}
    >>> schema = open_data(rows, set_column="bag").schema
    >>> schema.kind, schema.class_names, schema.feature_names
    ('bags', ('a', 'b'), ('size',))
    """
    _check_choices(task=(task, Task), kind=(kind, Kind), normalize=(normalize, Normalization))
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    if num_points is not None and not 1 <= num_points <= limits.MAX_ELEMENTS:
        raise ValueError(f"num_points must be from 1 to {limits.MAX_ELEMENTS:,}, got {num_points}")
    if not (min(test_fraction, val_fraction) >= 0 and test_fraction + val_fraction < 1):
        raise ValueError(
            "test_fraction and val_fraction must be 0 or more and leave something to train on, got "
            f"{test_fraction} and {val_fraction}"
        )
    if grow and schema is None:
        raise ValueError("grow=True needs the schema to grow")
    found = resolve(source, root)
    chosen = None if features is None else _names(features)
    ignored = _names(ignore_columns)
    if found.has_files or found.content is None:
        _refuse(
            set_column=set_column, pos_columns=pos_columns, categorical=categorical, header=header
        )
        chosen, ignored = (
            chosen and tuple(map(column_name, chosen)),
            tuple(map(column_name, ignored)),
        )
    elif kind == "clouds" and not pos_columns and schema is None:
        raise ValueError("a table's sets are clouds only if pos_columns names their coordinates")
    reading = Reading(
        task=task,
        kind=kind,
        num_points=num_points or (generated.NUM_POINTS if found.content is None else 1024),
        max_points=num_points,
        normals=bool(normals),
        label_columns=_names(label_column),
        set_column=None if set_column is None else str(set_column),
        split_column=None if split_column is None else str(split_column),
        pos_columns=_names(pos_columns),
        features=None if found.has_files else chosen,
        ignored=ignored,
        categorical=_names(categorical),
        header=header,
        decimal=decimal,
    )
    if schema is not None:
        reading = reading_for(schema, reading, grow)
    store = open_store(found, reading, force_reload)
    rule = SplitRule(int(seed), float(test_fraction), float(val_fraction))
    choices = Choices(rule, normalize, normals, chosen if found.has_files else None, skip_bad)
    splits = split_store(found, store, reading, choices, schema, grow)
    if schema is None:
        share_store(found, store, reading_for(splits.schema, Reading()))
    return splits


def _check_choices(**options: tuple[Any, Any]) -> None:
    for name, (value, choices) in options.items():
        if value is not None and value not in get_args(choices):
            raise ValueError(f"{name} must be one of {listed(get_args(choices))}, got {value!r}")


def _refuse(**options: Any) -> None:
    if given := [name for name, value in options.items() if value not in (None, (), [])]:
        raise ValueError(
            f"{given[0]} applies only to tables, but the data is files: give one table"
        )


def _names(columns: Columns) -> tuple[str, ...]:
    if columns is None:
        return ()
    return (str(columns),) if isinstance(columns, str | int) else tuple(map(str, columns))


@dataclass(frozen=True)
class Choices:
    """The options of :func:`open_data` that apply after the cache."""

    rule: SplitRule
    normalize: Normalization | None = None
    normals: bool | None = None
    features: tuple[str, ...] | None = None
    skip_bad: bool = False


def split_store(
    source: Source,
    store: Store,
    reading: Reading,
    choices: Choices,
    schema: Schema | None = None,
    grow: bool = False,
) -> Splits:
    """The splits of a store, under ``schema`` or under one fitted here."""
    meta, notes, fresh = store.meta, list(store.meta["notes"]), schema is None
    prefix = source.path_of("")
    names = [prefix + name for name in meta["names"]]
    skipped = [(prefix + name, cause) for name, cause in meta["skipped"]]
    require_sets(source.name, names, skipped, choices.skip_bad)
    with about(source.content if source.has_files else source.name):
        schema = schema or _blank_schema(store, reading, choices)
        ids = usable(store, schema, names, skipped, choices.skip_bad, complete=not grow)
        splitter = Splitter(meta, ids, source.has_files)
        splits, rule = splitter.draw(schema.split, fit=fresh or grow)
        if fresh or grow:
            schema = _with_new_columns(schema, store, reading) if grow else schema
            schema = _fitted(schema, store, ids, ids[splits == "train"], choices, notes, grow)
        encoder = Encoder(store, schema, ids, names, labelled=True)
        if fresh or grow:
            schema = encoder.schema = replace(schema, split=splitter.with_witnesses(rule, encoder))
            splitter.note_leaks(splits, rule, encoder, notes)
        else:
            splits = splitter.for_model(splits, rule, encoder, notes)
            notes += fitting.unknown_categories(store, schema)
    for note in notes:
        warnings.warn(f"{source.name}: {note}", DataWarning, stacklevel=3)
    train_set, val_set, test_set = (
        SetDataset(encoder, ids[splits == split]) if split in splits else None for split in SPLITS
    )
    return Splits(source.name, schema, train_set, val_set, test_set, skipped, notes)


def require_sets(name: str, sets: Sequence[Any], skipped: list[Any], skip_bad: bool) -> None:
    if not sets and skipped and not skip_bad:
        raise BadFilesError(skipped)
    if not sets:
        cause = ": {}: {}".format(*skipped[0]) if skipped else ""
        raise ValueError(f"{name} has no usable sets{cause}")


def usable(
    store: Store,
    schema: Schema,
    names: list[str],
    skipped: list[tuple[str, str]],
    skip_bad: bool,
    complete: bool,
) -> np.ndarray:
    """The sets that fit ``schema``. The others join ``skipped``, which only ``skip_bad`` allows."""
    fitting.check_column_types(store, schema)
    misfits = fitting.misfits(store, schema, complete)
    if len(misfits) == len(store) > 1 and len(set(misfits.values())) == 1:
        raise ValueError(misfits[0])
    skipped += [(names[i], cause) for i, cause in misfits.items()]
    if skipped and not skip_bad:
        raise BadFilesError(skipped)
    ids = [i for i in range(len(store)) if i not in misfits]
    require_sets("it", ids, skipped, skip_bad)
    return np.array(ids)


def _blank_schema(store: Store, reading: Reading, choices: Choices) -> Schema:
    """What the source and the options settle, before anything is fitted."""
    facts, dims = store.meta["schema"], fitting.usual_dimensions(store)
    if dims == 0 and reading.kind is None and "set_column" not in facts:
        sizes = set(np.diff(store.ptr).tolist())
        if len(sizes) == 1 and sizes <= {2, 3, 6} and "column17" in store.meta["columns"]:
            raise ValueError(
                f"every file has {sizes.pop()} rows and many columns: save points as rows, or give "
                "kind='bags' if these are the elements"
            )
    columns = store.meta["columns"]
    if "set_column" not in facts and -1 in match(reading.ignored, columns):
        raise ValueError(f"cannot ignore {listed(reading.ignored)}: it has {listed(columns)}")
    default = "shared" if facts["task"] == "regression" and dims else "set"
    schema = Schema.from_dict(
        {
            "format": FORMAT,
            "kind": "clouds" if dims else "bags",
            "kind_given": reading.kind is not None,
            "pos_channels": dims,
            "num_points": int(reading.num_points),
            "normalize": choices.normalize or default,
            "ignored_columns": reading.ignored,
            **facts,
        }
    )
    return replace(schema, split=choices.rule)


def _with_new_columns(schema: Schema, store: Store, reading: Reading) -> Schema:
    facts = store.meta["schema"]
    labels = facts["label_columns"] if schema.task == "regression" else ()
    return replace(
        schema,
        label_columns=(*schema.label_columns, *labels[len(schema.label_columns) :]),
        ignored_columns=tuple(dict.fromkeys(reading.ignored)),
        header_names=tuple(facts.get("header_names", ())) if schema.header_names else (),
    )


def _fitted(
    schema: Schema,
    store: Store,
    ids: np.ndarray,
    train: np.ndarray,
    choices: Choices,
    notes: list[str],
    grow: bool,
) -> Schema:
    if len(train) == 0:
        raise ValueError("has no training sets")
    if not grow and schema.normalize == "shared":
        schema = replace(schema, pos_scale=float(store.arrays["frame"][train, 0].max()) or 1.0)
    schema = fitting.with_inputs(
        schema,
        store,
        ids,
        train,
        notes,
        normals=choices.normals,
        chosen=choices.features,
        grow=grow,
    )
    return fitting.with_outputs(schema, store, ids, train, notes)
