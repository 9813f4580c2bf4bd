"""PLY, OBJ and STL through trimesh, with the checks that it leaves out."""

import codecs
import io
import re
from typing import Any

import numpy as np

from pyg_sets.datasets import limits
from pyg_sets.datasets.cloud import Cloud, fan
from pyg_sets.datasets.readers.binary_ply import vertices_and_faces
from pyg_sets.datasets.readers.columns import Hints, damaged, from_named, split_header

_COLORS = ("red", "green", "blue", "alpha")
_TEXTURE = ("s", "t", "u", "v", "texture_u", "texture_v")


def read_ply(raw: bytes, hints: Hints) -> Cloud:
    """Every vertex property but a mesh's texture coordinates becomes a column."""
    from trimesh.exchange.ply import load_ply

    raw = raw.removeprefix(codecs.BOM_UTF8).lstrip()
    lines, body = split_header(raw, b"end_header")
    if raw[:3].lower() != b"ply" or not lines:
        raise ValueError("expected a header from 'ply' to 'end_header'")
    keywords = (b"format", b"element", b"property", b"end_header")
    header = b"\n".join([b"ply", *(line for line in lines if line.startswith(keywords)), b""])
    counts = {name: int(n) for name, n in re.findall(rb"element\s+(\S+)\s+(-?\d{1,30})", header)}
    for name, count in counts.items():
        limits.check(count, limits.MAX_ELEMENTS, f"{name.decode(errors='replace')} entries")
    if not counts.get(b"vertex"):
        raise ValueError("has no points")

    # Under other names, trimesh builds no paths from edges and no textures from coordinates.
    header = re.sub(rb"\b(edge|texcoord)\b", rb"unused_\1", header)
    if re.search(rb"format\s+ascii", header):
        header = re.sub(rb"property\s+float(32)?\b", b"property double", header)  # Every digit.
        plain, face = header + _ply_rows(body, header, counts), None
    else:
        with damaged("a PLY file"):
            plain, face = vertices_and_faces(header, body)
    with damaged("a PLY file"):
        loaded = load_ply(io.BytesIO(plain), fix_texture=False, skip_materials=True)
        vertex = loaded["metadata"]["_ply_raw"]["vertex"]
        names = [name for name, dtype in vertex["properties"].items() if "," not in dtype]
        columns = {name: np.array(vertex["data"][name], np.float64).ravel() for name in names}
        if face is None and counts.get(b"face"):
            face = _triangles(loaded["faces"])
    cloud = from_named(columns, hints)
    cloud.face = face
    for name in _TEXTURE if face is not None else ():
        cloud.columns.pop(name, None)
    fractions = [name for name in _COLORS if "f" in vertex["properties"].get(name, "")]
    return _with_byte_colors(cloud, fractions)


def _ply_rows(body: bytes, header: bytes, counts: dict[bytes, int]) -> bytes:
    rows = list(filter(bytes.strip, body.splitlines()))
    if len(rows) != sum(counts.values()):
        cause = "is cut off" if len(rows) < sum(counts.values()) else "has too many lines"
        raise ValueError(
            f"{cause}: the header promises {sum(counts.values()):,} lines, but {len(rows):,} follow"
        )
    if re.search(rb"element\s+face\s+\d+\nproperty\s+list", header):
        start = sum(list(counts.values())[: list(counts).index(b"face")])
        for number, row in enumerate(rows[start : start + counts[b"face"]], 1):
            size, *corners = row.split()
            if not size.isdigit() or len(corners) < int(size):
                raise ValueError(f"face {number:,} is damaged or cut off")
    return b"\n".join(rows)


def read_obj(raw: bytes) -> Cloud:
    """All objects as one mesh, over the file's own vertices in their order."""
    from trimesh.exchange.obj import load_obj

    # Given only positions and plain faces, trimesh neither splits nor reorders vertices.
    text = re.sub(r"\\(\r\n?|\n)", " ", raw.decode("utf-8-sig", errors="replace"))
    kept: dict[str, list[str]] = {"v": [], "vn": [], "f": []}
    highest = 0
    for number, line in enumerate(text.splitlines(), 1):
        keyword, *words = line.partition("#")[0].split() or [""]
        if keyword not in kept:
            continue
        if keyword == "f":
            corners = _obj_corners(words, len(kept["v"]))
            words, highest = list(map(str, corners)), max([highest, *corners])
        if len(words) < 3:
            raise ValueError(f"line {number:,} is damaged or cut off: {line[:60]!r}")
        kept[keyword].append(" ".join([keyword, *words]))
    if not kept["v"]:
        raise ValueError("has no points")
    if highest > len(kept["v"]):
        raise ValueError(f"a face uses vertex {highest}, out of the range 1 to {len(kept['v'])}")
    if kept["f"] or len(kept["vn"]) != len(kept["v"]):
        kept["vn"] = []  # They belong to the corners of faces.
    plain = "\n".join(line for lines in kept.values() for line in lines)
    with damaged("an OBJ file"):
        loaded = load_obj(io.StringIO(plain), skip_materials=True, maintain_order=True)
        (mesh,) = loaded["geometry"].values() if "geometry" in loaded else [loaded]
        face = _triangles(mesh["faces"]) if kept["f"] else None
    colors = dict(zip(_COLORS, np.transpose(mesh.get("vertex_colors", [])), strict=False))
    cloud = Cloud(mesh["vertices"], face, mesh.get("vertex_normals"), colors)
    return _with_byte_colors(cloud, list(colors))


def _obj_corners(words: list[str], num_vertices: int) -> list[int]:
    """Positive vertex numbers, or none for a damaged face. Negative ones count back from here."""
    try:
        corners = [int(word.partition("/")[0]) for word in words]
    except ValueError:
        return []
    corners = [corner + num_vertices + 1 if corner < 0 else corner for corner in corners]
    return corners if min(corners, default=0) > 0 else []


def read_stl(raw: bytes) -> Cloud:
    """All solids as one mesh. STL stores three vertices for each face, and they stay apart."""
    from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

    promised = int.from_bytes(raw[80:84], "little")
    text = raw.removeprefix(codecs.BOM_UTF8).lstrip().lower().replace(b"\r", b"\n")
    if len(raw) == 84 + 50 * promised:
        with damaged("a binary STL file"):
            solids = [load_stl_binary(io.BytesIO(raw))]
    elif text.startswith(b"solid") and b"\0" not in text:
        if b"endsolid" not in text.rpartition(b"facet")[2]:
            raise ValueError("is cut off: 'endsolid' is missing")
        promised = text.count(b"endfacet")
        with damaged("an STL file"):
            names = re.sub(rb"(?m)^([ \t]*(?:end)?solid).*$", rb"\1", text)
            loaded = load_stl_ascii(io.BytesIO(names))
        solids = list(loaded["geometry"].values()) if "geometry" in loaded else [loaded]
    else:
        raise ValueError(
            f"is cut off or not an STL file: the header promises {promised:,} faces, which take "
            f"{84 + 50 * promised:,} bytes, but it has {len(raw):,}"
        )
    pos = np.concatenate([np.empty((0, 3)), *(s["vertices"] for s in solids if "vertices" in s)])
    if len(pos) != 3 * promised:
        raise ValueError(f"is damaged: it has {promised:,} faces but {len(pos):,} vertices")
    return Cloud(pos, np.arange(len(pos)).reshape(-1, 3))


def _triangles(faces: Any) -> np.ndarray:
    polygons = np.atleast_2d(np.asarray(faces, np.int64))
    count, size = polygons.shape
    if size < 3:
        raise ValueError(f"its faces have {size} corners")
    return fan(np.full(count, size), np.arange(count) * size, polygons.ravel())


def _with_byte_colors(cloud: Cloud, names: list[str]) -> Cloud:
    """Colours from 0 to 1 as 0 to 255, like those of every other format."""
    if all(cloud.columns[name].max() <= 1 for name in names):
        cloud.columns |= {name: cloud.columns[name] * 255 for name in names}
    return cloud
