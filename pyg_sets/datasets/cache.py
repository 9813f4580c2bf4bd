"""The memory-mapped cache that every dataset shares: raw arrays and one JSON file, no pickle."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

VERSION = 8
"""Raise this whenever a reader, the sampling or the layout changes what a cache holds."""

DTYPES = {
    "ptr": "<i8",  # [sets + 1]
    "pos": "<f4",  # [elements, dimensions], each set in its unit ball
    "frame": "<f8",  # [sets, dimensions + 1]: the radius and centre that were taken out
    "normal": "<f4",  # [elements, 3 or 0]; NaN where a file has none
    "x": "<f8",  # [elements, columns], as read; NaN where empty, and text as category numbers
}

# Backup tools pass over a folder with this file, and so does our own listing of data.
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"


class Store:
    """A finished cache: ``arrays`` mapped from disk, and the facts about them in ``meta``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.meta: dict[str, Any] = json.loads((folder / "meta.json").read_bytes())
        self.arrays = {key: _mapped(folder, key, self.meta["shapes"][key]) for key in DTYPES}
        self.ptr = np.array(self.arrays["ptr"])
        if self.ptr[0] != 0 or self.ptr[-1] != len(self.arrays["x"]) or any(np.diff(self.ptr) < 0):
            raise ValueError(f"the cache in {folder} is damaged")

    def __len__(self) -> int:
        return len(self.ptr) - 1

    def sizes(self, ids: np.ndarray) -> np.ndarray:
        return self.ptr[ids + 1] - self.ptr[ids]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder,)  # A worker process maps the files again.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Store":
        return self


Build = Callable[[Path], Mapping[str, Any]]
"""Writes ``<key>.bin`` for each of ``DTYPES`` into a folder; returns the meta, with ``shapes``."""


def cache_folder(root: str | os.PathLike[str] | None = None) -> Path:
    """Where caches go: under ``root``, else in ``$PYG_SETS_CACHE``, else in the user's cache."""
    if root is not None:
        return Path(root).expanduser() / "processed"
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("PYG_SETS_CACHE") or Path(home, "pyg_sets"))


def digest(*values: Any) -> str:
    """A short hash of JSON values."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:20]


def cached(
    build: Build,
    name: str,
    options: Any,
    state: Any,
    root: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Store:
    """The store for these ``options``, built anew if the source's ``state`` has changed.

    One process builds while others wait, and a store appears whole or not at all. Where no cache
    folder can be written, the store is temporary.
    """
    slot, version = _slot(name, options), digest(VERSION, state)
    for parent in dict.fromkeys([cache_folder(root), cache_folder()]):
        folder = parent / slot / version
        if not force and (store := _open(folder)) is not None:
            return store
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(parent / f".{slot}.lock").acquire()
        except OSError:
            continue
        with lock:
            if not force and (store := _open(folder)) is not None:
                return store
            shutil.rmtree(folder.parent, ignore_errors=True)  # Older versions, unfinished builds.
            folder.parent.mkdir(exist_ok=True)
            (folder.parent / "CACHEDIR.TAG").write_text(_TAG)
            partial = folder.with_suffix(".partial")
            try:
                _write(build, partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return Store(folder)
    return temporary(build)


def alias(store: Store, name: str, options: Any) -> None:
    """Let other ``options``, which would build the same store, find this one."""
    slot = store.folder.parent
    link = slot.with_name(f".{_slot(name, options)}.alias")
    if (slot / "CACHEDIR.TAG").exists():
        with contextlib.suppress(OSError):  # A read-only cache does without.
            if not link.exists() or link.read_text() != slot.name:
                link.write_text(slot.name)


def _slot(name: str, options: Any) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_]+', '_', name)[:40]}-{digest(options)}"


def temporary(build: Build) -> Store:
    """A store whose files last as long as it does."""
    folder, owner = Path(tempfile.mkdtemp(prefix="pyg_sets-")), os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # Not when a forked worker ends.
            shutil.rmtree(folder, ignore_errors=True)

    try:
        _write(build, folder)
        store = Store(folder)
    except BaseException:
        remove()
        raise
    weakref.finalize(store, remove)
    return store


def _write(build: Build, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    meta = build(folder)
    (folder / "meta.json").write_text(json.dumps(meta))


def _open(folder: Path) -> Store | None:
    try:
        if not folder.exists():
            link = folder.parent.with_name(f".{folder.parent.name}.alias")
            folder = link.with_name(link.read_text()) / folder.name
        return Store(folder)
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _mapped(folder: Path, key: str, shape: list[int]) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, DTYPES[key])
    return np.asarray(np.memmap(folder / f"{key}.bin", DTYPES[key], "r", shape=tuple(shape)))
