"""Folders and archives, behind one way to list and read their files."""

import functools
import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pyg_sets.datasets import limits
from pyg_sets.datasets.readers.columns import damaged

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r")


@dataclass(frozen=True)
class Files:
    """Sorted ``names``, relative and with forward slashes, and the contents of any of them."""

    names: list[str]
    read: Callable[[str], bytes]


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES) and not path.is_dir()


def state_of(path: Path) -> Any:
    """JSON values that change when the file, or any file in the folder, does."""
    if not path.is_dir():
        return _state(path)
    return [(name, _state(entry)) for name, entry in _walk(path)]


def _state(file: Path | os.DirEntry[str]) -> tuple[int, int, int] | None:
    try:
        stat = file.stat()
    except OSError:  # A broken link. Reading it will say so.
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@contextmanager
def open_files(path: Path) -> Iterator[Files]:
    """The files of a folder or archive, without hidden ones and what file managers leave."""
    if path.is_dir():
        yield Files([name for name, _ in _walk(path)], lambda name: read_file(path / name))
    elif path.suffix.lower() == ".zip":
        with ExitStack() as stack:
            yield _zip_files(path, stack)
    else:
        # A compressed tar can only be read from its start, so it is unpacked for the while.
        with tempfile.TemporaryDirectory(prefix="pyg_sets-") as folder:
            copies = _unpack_tar(path, Path(folder))
            yield Files(sorted(copies), lambda name: read_file(copies[name]))


def read_file(path: Path) -> bytes:
    """A regular file's contents. Raises ``ValueError`` with the cause."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise ValueError("is not a regular file")
        limits.check(size, limits.MAX_FILE_BYTES, "bytes")
        return path.read_bytes()
    except (FileNotFoundError, PermissionError) as error:
        raise ValueError(f"cannot be opened: {error.strerror}") from None


def _is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def _walk(folder: Path) -> list[tuple[str, os.DirEntry[str]]]:
    found = []

    def visit(path: str, prefix: str, above: frozenset[str]) -> None:
        real = os.path.realpath(path)
        if real in above:  # A link that leads back up.
            return
        with os.scandir(path) as listing:
            entries = [entry for entry in listing if not _is_litter(entry.name)]
        if prefix and any(entry.name == "CACHEDIR.TAG" for entry in entries):
            return
        for entry in entries:
            if entry.is_dir():
                visit(entry.path, f"{prefix}{entry.name}/", above | {real})
            else:
                found.append((prefix + entry.name, entry))

    visit(os.fspath(folder), "", frozenset())
    return sorted(found, key=lambda pair: pair[0])


def _member_name(name: str, seen: dict[str, Any]) -> str | None:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or PureWindowsPath(name).drive or ".." in path.parts:
        raise ValueError(f"has a file outside its own folder, {name!r}, and is refused")
    if str(path) in seen:
        raise ValueError(f"has two files named {name!r}")
    return None if any(map(_is_litter, path.parts)) else str(path)


def _zip_files(path: Path, stack: ExitStack) -> Files:
    @functools.cache
    def opened(process: int) -> zipfile.ZipFile:  # Forked workers must not share a file position.
        return stack.enter_context(zipfile.ZipFile(path))

    with damaged("a zip archive"):
        archive = opened(os.getpid())
    entries = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
    limits.check(sum(e.file_size for e in entries), limits.MAX_ARCHIVE_BYTES, "bytes unpacked")
    members: dict[str, zipfile.ZipInfo] = {}
    for entry in entries:
        if name := _member_name(entry.filename, members):
            members[name] = entry

    def read(name: str) -> bytes:
        limits.check(members[name].file_size, limits.MAX_FILE_BYTES, "bytes")
        with damaged("readable in its archive"), opened(os.getpid()).open(members[name]) as file:
            return file.read(members[name].file_size + 1)

    return Files(sorted(members), read)


def _unpack_tar(path: Path, folder: Path) -> dict[str, Path]:
    """Copies are numbered, so no name in the archive decides where anything is written."""
    copies: dict[str, Path] = {}
    room, total = min(limits.MAX_ARCHIVE_BYTES, shutil.disk_usage(folder).free), 0
    with damaged("a tar archive"):
        archive = tarfile.open(path)  # noqa: SIM115
    with archive:
        while True:
            with damaged("a tar archive"):
                member = archive.next()
            if member is None:
                return copies
            total += member.size
            limits.check(total, room, "bytes unpacked")
            if member.isdir() or (name := _member_name(member.name, copies)) is None:
                continue
            if member.islnk() and (target := str(PurePosixPath(member.linkname))) in copies:
                copies[name] = copies[target]
                continue
            if not member.isfile():
                raise ValueError(
                    f"has a link or device, {member.name!r}: pack the files themselves"
                )
            copies[name] = folder / str(len(copies))
            with damaged("a tar archive"), copies[name].open("wb") as copy:
                shutil.copyfileobj(archive.extractfile(member), copy)  # type: ignore[arg-type]
