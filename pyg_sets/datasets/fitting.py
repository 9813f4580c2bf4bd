"""Making a schema from training data, growing one, and checking data against one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pyg_sets.datasets import limits
from pyg_sets.datasets.cache import Store
from pyg_sets.datasets.cloud import LABEL
from pyg_sets.datasets.encoding import chunks, element_labels, rows_of
from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.names import match, match_values, ordered, spellings
from pyg_sets.datasets.schema import Feature, Schema, Target


def usual_dimensions(store: Store) -> int:
    """The width of ``pos`` that most sets have; 0 for bags."""
    layouts = store.meta["layouts"]
    return Counter(layouts[i][0] for i in store.meta["layout_ids"]).most_common(1)[0][0]


def misfits(store: Store, schema: Schema, complete: bool) -> dict[int, str]:
    """Why some sets cannot feed a model. With ``complete``, each needs all of its columns."""
    wanted = list(dict.fromkeys(feature.column for feature in schema.features))
    wanted = [name for name in wanted if name not in schema.optional_columns]
    needs_normals = schema.normals and "nx" not in schema.optional_columns
    causes = {}
    for layout, (dims, normals, columns) in enumerate(store.meta["layouts"]):
        places = match(wanted, columns)
        missing = [name for name, place in zip(wanted, places, strict=True) if place < 0]
        if dims != schema.pos_channels:
            causes[layout] = f"expected {schema.pos_channels} coordinates per element, got {dims}"
            if dims == 0:
                causes[layout] += f" and {len(columns)} other columns (is it transposed?)"
        elif complete and needs_normals and not normals:
            causes[layout] = "has no normals, which the model reads"
        elif complete and missing:
            causes[layout] = f"lacks columns that the model reads: {listed(missing)}"
    return {i: causes[own] for i, own in enumerate(store.meta["layout_ids"]) if own in causes}


def check_column_types(store: Store, schema: Schema) -> None:
    columns, text = store.meta["columns"], store.meta["categories"]
    places = match([feature.column for feature in schema.features], columns)
    for feature, place in zip(schema.features, places, strict=True):
        if place >= 0 and (columns[place] in text) != (feature.category is not None):
            found = "text" if feature.category is None else "numbers"
            raise ValueError(f"column {feature.column!r} has {found}, unlike in the training data")


def unknown_categories(store: Store, schema: Schema) -> list[str]:
    """A note for each text column with values that the model has no input for."""
    notes = []
    known: dict[str, list[str]] = {}
    for feature in schema.features:
        if feature.category is not None:
            known.setdefault(feature.column, []).append(feature.category)
    text = list(store.meta["categories"].items())
    for name, place in zip(known, match(known, [name for name, _ in text]), strict=True):
        words = text[place][1] if place >= 0 else []
        if new := [
            w for w, i in zip(words, match_values(words, known[name]), strict=True) if i < 0
        ]:
            notes.append(
                f"{listed(new)} in column {name!r} never came up in training: read as empty"
            )
    return notes


def with_inputs(
    schema: Schema,
    store: Store,
    ids: np.ndarray,
    train: np.ndarray,
    notes: list[str],
    *,
    normals: bool | None,
    chosen: Sequence[str] | None,
    grow: bool,
) -> Schema:
    """``schema`` with the data's new columns and categories after its own, scaled on ``train``.

    A column that only some sets have is taken if it is ``chosen`` by name, or with ``grow`` if
    every class has it.
    """
    meta = store.meta
    layouts = [meta["layouts"][i] for i in {meta["layout_ids"][i] for i in ids}]
    with_normals = [has_normals for _, has_normals, _ in layouts]
    if normals and not any(with_normals):
        raise ValueError("normals were asked for, but the data has neither normals nor faces")
    if normals is None:
        normals = any(with_normals) if grow else all(with_normals)
        if any(with_normals) and not normals:
            notes.append(
                "left out normals, which only some files have; --normals (normals=True) keeps them"
            )
        elif normals and grow and not schema.normals:
            (lacking,) = _classes_without(schema, store, train, "normal", [0])
            normals = not lacking
            notes += [_telltale("normals", lacking, "--normals (normals=True)")] * bool(lacking)

    counts = Counter(name for _, _, columns in layouts for name in columns)
    names = [name for name in meta["columns"] if counts[name]]
    if LABEL in names and (schema.task == "element" or schema.set_column is None):
        names.remove(LABEL)
        if schema.task != "element":
            notes.append("left out the per-element labels; --task element trains on them")
    ignored = match(names, schema.ignored_columns)
    names = [name for name, place in zip(names, ignored, strict=True) if place < 0]
    if chosen is not None:
        places = match(chosen, names)
        if unknown := [name for name, place in zip(chosen, places, strict=True) if place < 0]:
            raise ValueError(f"the data has no column {listed(unknown)}, only {listed(names)}")
        names = [names[place] for place in places]
    elif not grow and (rare := [name for name in names if counts[name] < len(layouts)]):
        notes.append(
            f"left out columns that only some files have: {listed(rare)}; "
            "--features (features=) keeps them"
        )
        names = [name for name in names if name not in rare]
    old = list(dict.fromkeys(feature.column for feature in schema.features))
    if grow and chosen is None:
        new = [name for name, place in zip(names, match(names, old), strict=True) if place < 0]
        new = [name for name in new if name not in meta.get("named_columns", ())]
        found = _classes_without(schema, store, train, "x", [*map(meta["columns"].index, new)])
        for name, lacking in zip(new, found, strict=True):
            if lacking:
                notes.append(_telltale(f"column {name!r}", lacking, "--features (features=)"))
                names.remove(name)

    features, dropped = _features(store, train, names, schema.features, chosen is None, notes)
    # What a model gains by growing, its old data lacks; and what is rare now may be absent later.
    everywhere = [name for name in names if counts[name] == len(layouts)]
    optional = [name for name, i in zip(old, match(old, everywhere), strict=True) if i < 0]
    optional += [f.column for f in features if f.column not in (old if grow else everywhere)]
    if (normals and grow and not schema.normals) or (
        (normals or schema.normals) and not all(with_normals)
    ):
        optional.append("nx")
    schema = replace(
        schema,
        optional_columns=tuple(dict.fromkeys([*schema.optional_columns, *optional])),
        normals=schema.normals or normals,
        features=(*schema.features, *features),
        ignored_columns=(*schema.ignored_columns, *dropped),
    )
    if schema.in_channels == 0:
        raise ValueError("the data has no columns left to learn from")
    return schema


def _classes_without(
    schema: Schema, store: Store, ids: np.ndarray, key: str, columns: list[int]
) -> list[list[str]]:
    """For each of these columns of an array, the old and new classes that have no value in it."""
    if schema.task == "regression" or not columns:
        return [[] for _ in columns]
    by_element = element_labels(store) if schema.task == "element" else {}
    filled: dict[str, np.ndarray] = {}
    for part in chunks(ids, store.sizes(ids), store.arrays[key].shape[1]):
        labels = np.repeat([store.meta["labels"][i] for i in part], store.sizes(part))
        if by_element:
            labels = rows_of(store, "x", part)[:, store.meta["columns"].index(LABEL)]
        cells = ~np.isnan(rows_of(store, key, part)[:, columns])
        for label in np.unique(labels).tolist():
            name = by_element.get(label, label)
            filled[name] = cells[labels == label].any(0) | filled.get(name, False)
    classes, result = ordered(spellings([*schema.class_names, *filled]).values()), []
    for column in range(len(columns)):
        having = set(match_values((name for name in filled if filled[name][column]), classes))
        result.append([name for i, name in enumerate(classes) if i not in having])
    return result


def _telltale(what: str, lacking: list[str], option: str) -> str:
    return (
        f"left out {what}, which no set of {listed(lacking, 3)} has: the model would tell classes "
        f"apart by its presence. Add such sets, or ask for it with {option}"
    )


def _features(
    store: Store,
    train: np.ndarray,
    names: list[str],
    old: Sequence[Feature],
    choose: bool,
    notes: list[str],
) -> tuple[list[Feature], list[str]]:
    if not names:
        return [], []
    places = {name: i for i, name in enumerate(store.meta["columns"])}
    text = store.meta["categories"]
    mean, std, seen = _statistics(store, train, [places[name] for name in names if name in text])
    known = list(dict.fromkeys(feature.column for feature in old))
    features, dropped = [], []
    for name, index in zip(names, match(names, known), strict=True):
        place = places[name]
        if name not in text:
            if index < 0:
                features.append(Feature(name, None, float(mean[place]), float(std[place])))
            continue
        asked = not choose or name in store.meta.get("named_columns", ())
        if not asked and index < 0 and len(text[name]) > max(32, store.ptr[-1] / 2):
            notes.append(f"left out column {name!r}, whose text differs on most rows, as an id")
            dropped.append(name)
            continue
        column = name if index < 0 else known[index]
        have = [feature.category or "" for feature in old if feature.column == column]
        words = ordered(text[name][int(code)] for code in seen[place])
        words = [word for word, at in zip(words, match_values(words, have), strict=True) if at < 0]
        if len(words) + len(have) > limits.MAX_CATEGORIES:
            raise ValueError(
                f"column {name!r} has {len(words) + len(have):,} categories, past the limit of "
                f"{limits.MAX_CATEGORIES:,}: ignore it or merge rare ones"
            )
        words = _merged(words, f"in column {name!r}", notes)
        features += [Feature(column, word) for word in words]
    return features, dropped


def _statistics(
    store: Store, ids: np.ndarray, text: list[int]
) -> tuple[np.ndarray, np.ndarray, dict[int, set[float]]]:
    """Each column's mean and deviation over its filled cells, and the codes in ``text`` columns."""
    width = len(store.meta["columns"])
    count, total, squares = np.zeros((3, width))
    low, high = np.full((2, width), np.nan)
    seen: dict[int, set[float]] = {place: set() for place in text}
    for part in chunks(ids, store.sizes(ids), width):
        rows = rows_of(store, "x", part)
        count += (~np.isnan(rows)).sum(0)
        total += np.nansum(rows, 0)
        low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
        for place, codes in seen.items():
            codes.update(np.unique(rows[~np.isnan(rows[:, place]), place]).tolist())
    mean = total / count.clip(min=1)
    for part in chunks(ids, store.sizes(ids), width):
        squares += np.nansum(np.square(rows_of(store, "x", part) - mean), 0)
    return mean, np.where(low < high, np.sqrt(squares / count.clip(min=1)), 0), seen


def with_outputs(
    schema: Schema, store: Store, ids: np.ndarray, train: np.ndarray, notes: list[str]
) -> Schema:
    """``schema`` with the data's new classes or targets after its own."""
    labels = store.meta["labels"]
    if schema.task == "regression":
        y = np.array([labels[i] for i in train])
        std = np.where(np.ptp(y, axis=0) > 0, y.std(0), 1)
        found = zip(schema.label_columns, y.mean(0).tolist(), std.tolist(), strict=True)
        targets = [Target(*values) for values in found][len(schema.targets) :]
        return replace(schema, targets=(*schema.targets, *targets))
    if schema.task == "element":
        names = ordered(element_labels(store).values())
    else:
        names = ordered(labels[i] for i in ids)
        trained = match_values(names, list(set(spellings(labels[i] for i in train).values())))
        if untrained := [name for name, i in zip(names, trained, strict=True) if i < 0]:
            notes.append(f"has no training sets of the classes {listed(untrained)}")
    new = [
        name
        for name, i in zip(names, match_values(names, schema.class_names), strict=True)
        if i < 0
    ]
    new = _merged(new, "among the classes", notes)
    if len(schema.class_names) + len(new) > limits.MAX_CLASSES:
        raise ValueError(
            f"the data has {len(new):,} classes, past the limit of {limits.MAX_CLASSES:,}"
        )
    return replace(schema, class_names=(*schema.class_names, *new))


def _merged(names: list[str], where: str, notes: list[str]) -> list[str]:
    """``names`` with one spelling of each."""
    chosen = spellings(names)
    if others := [name for name in names if chosen[name] != name]:
        notes.append(f"merged {listed(others)} {where} with the same in another letter case")
    return [name for name in names if chosen[name] == name]
