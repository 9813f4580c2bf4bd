"""Where a published dataset is on disk, and fetching it if it is not."""

import http.client
import os
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from pyg_sets.datasets import limits
from pyg_sets.datasets.cache import digest
from pyg_sets.datasets.files import ARCHIVES

URLS = {
    "ModelNet10": "http://3dvision.princeton.edu/projects/2014/3DShapeNets/ModelNet10.zip",
    "ModelNet40": "http://modelnet.cs.princeton.edu/ModelNet40.zip",
    "ShapeNetPart": (
        "https://shapenet.cs.stanford.edu/media/"
        "shapenetcore_partanno_segmentation_benchmark_v0_normal.zip"
    ),
}

# What shows that a folder holds one of them, in any release.
_LANDMARKS = ("*/train", "*/test", "*shape_names.txt", "synsetoffset2category.txt")


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def locate(name: str, root: Path, source: str | os.PathLike[str] | None, url: str) -> Path:
    """The folder or archive of the dataset ``name``, downloaded into ``root/raw`` if need be."""
    if source is not None and not is_url(source):
        if not (path := Path(source).expanduser()).exists():
            raise FileNotFoundError(f"{path} does not exist: expected {name}'s folder or archive")
        return path
    if source is not None:
        return download(str(source), root / "raw" / file_name(str(source)))
    for folder in (root / "raw", root):
        for home in (folder, folder / name):
            if any(next(home.glob(pattern), None) for pattern in _LANDMARKS):
                return home
        for wanted in (f"{name}.zip", url.rpartition("/")[2]):
            if (folder / wanted).is_file():
                return folder / wanted
    return download(url, root / "raw" / f"{name}.zip")


def file_name(url: str) -> str:
    """A name for the archive at ``url`` that no other URL shares."""
    path = urllib.parse.urlsplit(url).path.lower()
    return f"download-{digest(url)}{next((s for s in ARCHIVES if path.endswith(s)), '.zip')}"


def download(url: str, target: Path) -> Path:
    """Fetch an archive unless it is there. It appears whole or not at all."""
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    with FileLock(target.with_name(f".{target.name}.lock")):
        if target.exists():
            return target
        try:
            _fetch(url, partial)
            if target.suffix == ".zip" and not zipfile.is_zipfile(partial):
                raise ValueError("what came is not a zip archive")
            partial.rename(target)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise OSError(
                f"could not download {url} ({error}). Save the archive as {target}, or give its "
                "path, its folder or another URL as DATA (source= in Python)"
            ) from None
        finally:
            partial.unlink(missing_ok=True)
    return target


def _fetch(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=30) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length") or 0)
        limits.check(size, limits.MAX_ARCHIVE_BYTES, "bytes")
        with tqdm(desc="Downloading", total=size, unit="B", unit_scale=True, disable=None) as bar:
            while block := response.read(2**20):
                bar.update(file.write(block))
                limits.check(file.tell(), limits.MAX_ARCHIVE_BYTES, "bytes")
        if file.tell() < size:
            raise OSError(f"the connection ended after {file.tell():,} of {size:,} bytes")
