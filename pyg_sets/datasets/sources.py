"""From whatever the user names to a store."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pyg_sets.datasets import download, generated
from pyg_sets.datasets.building import Edit, write_layout
from pyg_sets.datasets.cache import Store, alias, cached, temporary
from pyg_sets.datasets.files import is_archive, open_files, state_of
from pyg_sets.datasets.names import fold, ordered
from pyg_sets.datasets.options import Reading
from pyg_sets.datasets.readers import SUFFIXES
from pyg_sets.datasets.releases import layout_of
from pyg_sets.datasets.writer import writing

TABLES = (".csv", ".tsv", ".txt", ".data", ".dat", ".tab", ".parquet", ".pq")

Root = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Source:
    """Data that can be opened.

    ``content`` is ``None`` for generated shapes, a path, or a table in memory. ``dataset`` is the
    name of the published dataset that it has to be.
    """

    name: str
    content: Any
    root: Root = None
    dataset: str | None = None

    @property
    def has_files(self) -> bool:
        path = self.content
        return isinstance(path, Path) and (path.is_dir() or is_archive(path))

    def path_of(self, name: str) -> str:
        """How an item of the store is called to the user."""
        return f"{self.content}{os.sep}{name}" if self.has_files else name


def resolve(source: Any, root: Root) -> Source:
    """What ``source`` means. A path that exists comes before a dataset of that name."""
    if source is None or (isinstance(source, str) and source == generated.NAME):
        return Source(generated.NAME, None, root)
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Mapping) or hasattr(source, "iloc"):
            return Source("table", source, root)
        raise TypeError(
            "expected a dataset's name, a path, a DataFrame or a dict of columns, got "
            f"{type(source).__name__}"
        )
    if download.is_url(source):
        target = Path(root or "datasets", "raw", download.file_name(str(source)))
        return Source(str(source), download.download(str(source), target), root)
    if not os.fspath(source):
        raise ValueError("expected a dataset's name or a path, got an empty string")
    path = Path(source).expanduser()
    if path.exists():
        return Source(path.resolve().name, path, root)
    for name, url in download.URLS.items():
        if fold(os.fspath(source)) == fold(name):
            home = Path(root or "datasets").expanduser() / name
            return Source(name, download.locate(name, home, None, url), home, name)
    raise FileNotFoundError(
        f"{path} does not exist, and is none of the datasets {', '.join(download.URLS)}"
    )


def open_store(
    source: Source, reading: Reading, force: bool = False, edit: tuple[Edit, Any] | None = None
) -> Store:
    """The source's cache, built if need be. ``edit`` comes with JSON values that identify it."""
    content, options = source.content, _options(source, reading, edit and edit[1])
    build: Callable[[Path], Mapping[str, Any]]
    if content is None:
        build = partial(write_layout, generated.generated_layout(reading.num_points), reading)
        return cached(build, source.name, options, None, source.root, force)
    build = partial(write_tables, [content], reading)
    if not isinstance(content, Path):
        return temporary(build)
    if source.has_files:
        build = partial(_write_files, source, reading, edit and edit[0])
    elif content.suffix.lower() not in TABLES:
        hint = "save it as CSV" if content.suffix.lower().startswith((".xls", ".ods")) else None
        if content.suffix.lower() in SUFFIXES:
            hint = "give the folder that holds the class folders"
        raise ValueError(
            f"{content}: expected a folder, an archive (zip or tar) or a table "
            f"({', '.join(TABLES)})" + (f": {hint}" if hint else "")
        )
    return cached(build, source.name, options, state_of(content), source.root, force)


def share_store(source: Source, store: Store, reading: Reading) -> None:
    """Spare a later ``reading`` of the same files, which gives the same sets, a second pass."""
    if source.has_files or source.content is None:
        alias(store, source.name, _options(source, reading, None))


def _options(source: Source, reading: Reading, edit: Any) -> Any:
    if source.has_files or source.content is None:  # Their columns are chosen after the cache.
        reading = replace(reading, features=None, ignored=(), categorical=(), numeric=())
    path = str(source.content.resolve()) if isinstance(source.content, Path) else None
    return path, asdict(reading), source.dataset, edit


@contextmanager
def about(name: object) -> Iterator[None]:
    """Errors name the data that they are about."""
    try:
        yield
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise ValueError(f"{name}: {error}") from error.__cause__


def write_tables(tables: list[Any], reading: Reading, folder: Path) -> dict[str, Any]:
    """Write the sets of some tables. With several, a set's name starts with its table's."""
    from pyg_sets.datasets.tables import write_table

    with writing(folder) as writer:
        for number, table in enumerate(tables, 1):
            name = table if isinstance(table, Path) else f"table {number}"
            with about(name if isinstance(table, Path) or len(tables) > 1 else "table"):
                write_table(table, reading, writer, f"{name}:" if len(tables) > 1 else "")
    return writer.meta


def _write_files(source: Source, reading: Reading, edit: Edit | None, folder: Path) -> Any:
    release = source.dataset[-2:] if source.dataset in ("ModelNet10", "ModelNet40") else None
    with about(source.content), open_files(source.content) as files:
        layout = layout_of(files, reading, release)
        if source.dataset == "ShapeNetPart" and "condition_names" not in layout.schema:
            raise ValueError("is not ShapeNet Part: it has no synsetoffset2category.txt")
        if source.dataset and not layout.classes:
            layout.classes = ordered(item.label for item in layout.items if item.label)
        if release and len(layout.classes) != int(release):
            raise ValueError(
                f"has {len(layout.classes)} classes, but ModelNet{release} has {release}: give "
                "each dataset its own root, or open the folder by its path"
            )
        return write_layout(layout, reading, folder, edit)
