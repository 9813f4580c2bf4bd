"""The options of :func:`open_data` that decide what a cache holds."""

from dataclasses import dataclass

from pyg_sets.datasets.readers.columns import Hints
from pyg_sets.datasets.schema import Kind, Task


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
    from_schema: bool = False
    """Columns were named by a model, so all but the set's and the labels may be absent."""

    @property
    def hints(self) -> Hints:
        label = self.label_columns[0] if self.label_columns else None
        return Hints(label if self.task in (None, "element") else None, self.kind, self.decimal)
