"""Applying a schema: from the raw rows of a store to the tensors that a model reads."""

from collections.abc import Iterator, Sequence

import numpy as np

from pyg_sets.datasets.cache import Store
from pyg_sets.datasets.cloud import LABEL
from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.names import match, match_values, number_name
from pyg_sets.datasets.schema import Schema

CHUNK_VALUES = 2**20


def chunks(ids: np.ndarray, sizes: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """``ids`` in runs of sets whose rows of ``width`` values take a few megabytes."""
    ends = sizes.cumsum() * max(width, 1) // CHUNK_VALUES
    return iter(np.split(ids, np.flatnonzero(np.diff(ends)) + 1) if len(ids) else ())


def rows_of(store: Store, key: str, ids: np.ndarray) -> np.ndarray:
    """A copy of the rows of the sets ``ids`` in one of the store's arrays."""
    array, starts, ends = store.arrays[key], store.ptr[ids], store.ptr[ids + 1]
    sizes = ends - starts
    if sizes.sum() > 32 * len(ids):
        return np.concatenate([array[a:b] for a, b in zip(starts, ends, strict=True)])
    return array.take(np.arange(sizes.sum()) + np.repeat(ends - sizes.cumsum(), sizes), axis=0)


def element_labels(store: Store) -> dict[float, str]:
    """The values in the label column, rising, with their class names."""
    # A published dataset numbers its classes itself.
    names = store.meta["categories"].get(LABEL) or store.meta["schema"].get("class_names")
    return {v: names[int(v)] if names else number_name(v) for v in store.meta["label_values"]}


class Encoder:
    """Prepares any of the sets ``ids`` of ``store``. Columns and classes are matched by name."""

    def __init__(
        self, store: Store, schema: Schema, ids: np.ndarray, names: Sequence[str], labelled: bool
    ) -> None:
        self.store, self.schema, self.names = store, schema, names
        self._per_set: dict[str, np.ndarray] = {}
        self._classes: tuple[np.ndarray, np.ndarray] | None = None
        self._bind_features()
        if labelled:
            self._bind_labels(ids)
        if schema.condition_names:
            found = match([name or "" for name in store.meta["conditions"]], schema.condition_names)
            self._per_set["condition"] = np.eye(schema.condition_channels, dtype=np.float32)[found]

    def _bind_features(self) -> None:
        features, meta = self.schema.features, self.store.meta
        columns = np.array(match([f.column for f in features], meta["columns"]), np.int64)
        numeric = [i for i, f in enumerate(features) if f.category is None and columns[i] >= 0]
        self._numeric, self._sources = np.array(numeric, np.int64), columns[numeric]
        self._mean = np.array([features[i].mean for i in numeric])
        self._std = np.array([features[i].std or np.inf for i in numeric])
        groups: dict[int, dict[str, int]] = {}
        for i, feature in enumerate(features):
            if feature.category is not None and columns[i] >= 0:
                groups.setdefault(int(columns[i]), {})[feature.category] = i
        # For each text column, the channel of each of its categories; -1 for none, last for empty.
        self._channels = {}
        for column, known in groups.items():
            found = match_values(meta["categories"].get(meta["columns"][column], []), list(known))
            self._channels[column] = np.array([*known.values(), -1])[[*found, -1]]

    def _bind_labels(self, ids: np.ndarray) -> None:
        schema, labels = self.schema, [self.store.meta["labels"][i] for i in ids]
        if schema.task == "element":
            found = element_labels(self.store)
            self._classes = np.array(list(found)), self._class_ids(list(found.values()))
            return
        if schema.task == "regression":
            mean, std = np.array([(target.mean, target.std) for target in schema.targets]).T
            y = ((np.array(labels) - mean) / std).astype(np.float32)
        else:
            y = self._class_ids(labels)
        self._per_set["y"] = np.zeros((len(self.store), *y.shape[1:]), y.dtype)
        self._per_set["y"][ids] = y

    def _class_ids(self, names: list[str]) -> np.ndarray:
        ids = match_values(names, self.schema.class_names)
        if unknown := sorted({name for name, i in zip(names, ids, strict=True) if i < 0}):
            raise ValueError(
                f"the data has classes that the model lacks: {listed(unknown)}. It knows "
                f"{listed(self.schema.class_names)}; `pyg-sets extend` adds classes"
            )
        return np.array(ids, np.int64)

    def chunks(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        width = self.schema.in_channels + len(self.store.meta["columns"])
        return chunks(ids, self.store.sizes(ids), width)

    def sets(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """The attributes with one row per set."""
        return {key: values[ids] for key, values in self._per_set.items()}

    def elements(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """The attributes with one row per element."""
        schema, store, result = self.schema, self.store, {}
        if schema.pos_channels:
            result["pos"] = self._pos(ids)
        if schema.normals:
            normal = rows_of(store, "normal", ids)
            if normal.shape[1] == 0:
                normal = np.zeros((len(normal), 3), np.float32)
            normal[np.isnan(normal)] = 0
            result["normal"] = normal
        if schema.features or self._classes is not None:
            raw = rows_of(store, "x", ids)
            if schema.features:
                result["x"] = self._features(raw)
            if self._classes is not None:
                values, classes = self._classes
                labels = raw[:, store.meta["columns"].index(LABEL)]
                result["y"] = classes[np.searchsorted(values, labels)]
        return result

    def _pos(self, ids: np.ndarray) -> np.ndarray:
        schema, store = self.schema, self.store
        pos = rows_of(store, "pos", ids)[:, : schema.pos_channels]
        if schema.normalize != "set":
            frame = np.repeat(store.arrays["frame"][ids], store.sizes(ids), 0)
            pos = pos * (frame[:, :1] / schema.pos_scale)
            if schema.normalize == "none":
                pos += frame[:, 1 : 1 + schema.pos_channels]
        return np.ascontiguousarray(pos, np.float32)

    def _features(self, raw: np.ndarray) -> np.ndarray:
        numbers = raw.take(self._sources, axis=1)
        numbers -= self._mean
        numbers /= self._std
        numbers[np.isnan(numbers)] = 0
        if len(self._numeric) == len(self.schema.features):
            return numbers.astype(np.float32)
        x = np.zeros((len(raw), len(self.schema.features)), np.float32)
        x[:, self._numeric] = numbers
        for column, channels in self._channels.items():
            hot = channels[np.nan_to_num(raw[:, column], nan=-1).astype(np.int64)]
            x[hot >= 0, hot[hot >= 0]] = 1
        return x
