"""The OFF mesh format."""

import codecs
import re

import numpy as np

from pyg_sets.datasets import limits
from pyg_sets.datasets.cloud import Cloud, fan

_COMMENT = re.compile(rb"#[^\r\n]*")
# The counts may be glued to the keyword, as in ModelNet40, and the edge count may be missing.
_HEADER = re.compile(
    rb"\s*(ST)?(C)?(N)?OFF\s*(-?\d{1,30})\s+(-?\d{1,30})(?:[ \t]+\d+)?[ \t]*(?:[\r\n]|\Z)", re.I
)


def read_off(raw: bytes) -> Cloud:
    """A mesh with polygons of any size, or a cloud. Colours of faces are passed over."""
    raw = raw.removeprefix(codecs.BOM_UTF8)
    if b"#" in raw:
        raw = _COMMENT.sub(b"", raw)
    header = _HEADER.match(raw)
    if header is None:
        start = raw.lstrip()[:30].decode(errors="replace")
        raise ValueError(f"expected OFF and the counts of vertices and faces, got {start!r}")
    num_vertices, num_faces = int(header[4]), int(header[5])
    limits.check(num_vertices, limits.MAX_ELEMENTS, "vertices")
    limits.check(num_faces, limits.MAX_ELEMENTS, "faces")

    lines = list(filter(bytes.strip, raw[header.end() :].splitlines()))
    if len(lines) != num_vertices + num_faces:
        cause = "is cut off" if len(lines) < num_vertices + num_faces else "has too many lines"
        raise ValueError(
            f"{cause}: the header promises {num_vertices:,} vertices and {num_faces:,} faces, "
            f"but {len(lines):,} lines follow"
        )
    if num_vertices == 0:
        raise ValueError("has no points")
    cloud = _vertices(lines[:num_vertices], normals=bool(header[3]), texture=bool(header[1]))
    if num_faces:
        cloud.face = _faces(lines[num_vertices:])
    return cloud


def _vertices(lines: list[bytes], normals: bool, texture: bool) -> Cloud:
    try:
        values = np.loadtxt(lines, ndmin=2, comments=None)
    except ValueError as error:
        raise ValueError(f"its vertices are damaged: {str(error).split(';')[0]}") from None
    start = 6 if normals else 3
    colors = values.shape[1] - start - 2 * texture
    if colors not in (0, 1, 3, 4):
        raise ValueError(
            f"expected {start + 2 * texture} numbers for each vertex, and perhaps a colour, "
            f"got {values.shape[1]}"
        )
    names = ("color",) if colors == 1 else ("red", "green", "blue", "alpha")[:colors]
    rest = values[:, start : start + colors]
    if colors > 1 and b"." in lines[0].split()[start] and rest.max() <= 1:
        rest = rest * 255  # OFF writes colours as bytes or as fractions.
    normal = values[:, 3:6] if normals else None
    return Cloud(values[:, :3], None, normal, dict(zip(names, rest.T, strict=True)))


def _faces(lines: list[bytes]) -> np.ndarray:
    try:
        table = np.loadtxt(lines, np.int64, ndmin=2, comments=None)
        if table.shape[1] == 4 and (table[:, 0] == 3).all():
            return np.ascontiguousarray(table[:, 1:])
    except ValueError:
        pass  # Polygons of several sizes, colours, or damage, which the loop below names.
    sizes, indices = [], []
    for number, line in enumerate(lines, 1):
        size, *words = line.split()
        try:
            corners = np.array(words[: int(size)], np.int64).tolist()
            colors = [float(word) for word in words[int(size) :]]
        except (ValueError, OverflowError):
            corners, colors = [], []
        if not corners or len(corners) != int(size) or len(colors) not in (0, 1, 3, 4):
            raise ValueError(
                f"face {number:,} is damaged or cut off: expected a count and as many vertex "
                f"numbers, got {line[:60].decode(errors='replace')!r}"
            )
        sizes.append(len(corners))
        indices += corners
    counts = np.array(sizes)
    return fan(counts, counts.cumsum() - counts, np.array(indices))
