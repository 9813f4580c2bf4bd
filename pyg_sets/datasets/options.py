"""The options of :func:`open_data` that decide what a cache holds."""

from dataclasses import dataclass, replace

from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.names import match
from pyg_sets.datasets.readers.columns import Hints
from pyg_sets.datasets.schema import Kind, Schema, Task


@dataclass(frozen=True)
class Reading:
    """How to read a source. Fields mean what they do in :func:`open_data` and :class:`Schema`."""

    task: Task | None = None
    kind: Kind | None = None
    labelled: bool = True
    num_points: int = 1024
    max_points: int | None = None
    normals: bool = False
    label_columns: tuple[str, ...] = ()
    set_column: str | None = None
    split_column: str | None = None
    pos_columns: tuple[str, ...] = ()
    features: tuple[str, ...] | None = None
    ignored: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    header: bool | None = None
    header_names: tuple[str, ...] = ()
    decimal: str | None = None
    usual_decimal: str | None = None
    from_schema: bool = False
    """Columns were named by a model, so all but the set's and the labels may be absent."""

    @property
    def hints(self) -> Hints:
        label = self.label_columns[0] if self.label_columns else None
        label = label if self.task in (None, "element") else None
        return Hints(label, self.kind, self.decimal or self.usual_decimal)


def reading_for(schema: Schema, given: Reading, grow: bool = False) -> Reading:
    """How to read data for a model. ``given`` may name the set and label columns anew."""
    if not isinstance(schema, Schema):
        raise TypeError(f"schema must be a Schema, got {type(schema).__name__}")
    text = tuple(dict.fromkeys(f.column for f in schema.features if f.category is not None))
    numeric = tuple(feature.column for feature in schema.features if feature.category is None)
    labels = given.label_columns or schema.label_columns
    if grow and schema.task == "regression":
        known = match(labels, schema.label_columns)
        labels = (*schema.label_columns, *(n for n, i in zip(labels, known, strict=True) if i < 0))
    elif schema.task == "regression" and len(labels) != len(schema.targets):
        raise ValueError(f"the model predicts {listed(schema.target_names)}, got {listed(labels)}")
    extra = given.features if grow else ()
    return replace(
        given,
        task=schema.task,
        kind=schema.kind if schema.kind_given else None,
        num_points=schema.num_points,
        max_points=schema.max_points,
        normals=schema.normals or (grow and given.normals),
        label_columns=labels,
        set_column=given.set_column or schema.set_column,
        split_column=given.split_column or schema.split_column,
        pos_columns=schema.pos_columns,
        features=None if extra is None else (*numeric, *text, *extra),
        ignored=(*schema.ignored_columns, *given.ignored),
        categorical=(*text, *given.categorical),
        numeric=numeric,
        header_names=schema.header_names,
        usual_decimal=schema.decimal,
        from_schema=True,
    )
