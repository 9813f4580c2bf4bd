"""Reading one cloud or mesh file, in any of the supported formats."""

import os
from collections.abc import Callable
from pathlib import Path, PurePath

from pyg_sets.datasets import limits
from pyg_sets.datasets.cloud import Cloud
from pyg_sets.datasets.readers.arrays import read_npy, read_npz, read_pcd
from pyg_sets.datasets.readers.columns import Hints
from pyg_sets.datasets.readers.meshes import read_obj, read_ply, read_stl
from pyg_sets.datasets.readers.off import read_off
from pyg_sets.datasets.readers.text import read_text

_READERS: dict[str, Callable[[bytes, Hints], Cloud]] = {
    ".off": lambda raw, hints: read_off(raw),
    ".ply": read_ply,
    ".obj": lambda raw, hints: read_obj(raw),
    ".stl": lambda raw, hints: read_stl(raw),
    ".npy": read_npy,
    ".npz": read_npz,
    ".pcd": read_pcd,
    **dict.fromkeys((".xyz", ".pts", ".txt", ".csv", ".tsv"), read_text),
}
SUFFIXES = tuple(_READERS)


def read_cloud(path: str | os.PathLike[str]) -> Cloud:
    """The points, faces, normals and other columns of a file, exactly as it holds them.

    Raises ``ValueError``, with the file and the cause, for a file that is damaged.
    """
    try:
        limits.check(Path(path).stat().st_size, limits.MAX_FILE_BYTES, "bytes")
        return parse_cloud(Path(path).read_bytes(), os.fspath(path), Hints())
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_cloud(raw: bytes, name: str, hints: Hints) -> Cloud:
    """:func:`read_cloud` on the contents of a file called ``name``."""
    suffix = PurePath(name).suffix.lower()
    if suffix not in _READERS:
        raise ValueError(f"expected one of {', '.join(SUFFIXES)}, got {suffix or 'no suffix'}")
    if not raw or raw.isspace():
        raise ValueError("is empty")
    if raw.startswith(b"version https://git-lfs"):
        raise ValueError("is a Git LFS pointer, not the data: run `git lfs pull`")
    return _READERS[suffix](raw, hints).checked()
