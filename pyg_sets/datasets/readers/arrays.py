"""NPY, NPZ and PCD."""

import codecs
import functools
import io
import math
import warnings
import zipfile
from pathlib import PurePosixPath

import numpy as np

from pyg_sets.datasets import limits
from pyg_sets.datasets.cloud import LABEL, Cloud
from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.readers.columns import (
    Hints,
    damaged,
    from_matrix,
    from_named,
    optional,
    split_header,
)

_POS_KEYS = ("pos", "points", "xyz", "vertices", "coords", "coord")
_TRIPLES = {
    **dict.fromkeys(("normal", "normals"), ("nx", "ny", "nz")),
    **dict.fromkeys(("color", "colors", "colour", "colours", "rgb"), ("red", "green", "blue")),
}


def load_array(raw: bytes) -> np.ndarray:
    """The array in an NPY file, whose header is checked before anything is allocated."""
    start = raw.find(b"\n", 12) + 1
    shape, fortran, dtype = _npy_header(raw[: min(start, 2**16)])
    if dtype.hasobject:
        raise ValueError("holds pickled Python objects, which are never loaded: save plain numbers")
    limits.check(max(shape, default=0), limits.MAX_ELEMENTS, "rows")
    promised, found = math.prod(shape) * dtype.itemsize, len(raw) - start
    if promised != found:
        cause = "is cut off" if found < promised else "holds more than one array"
        raise ValueError(f"{cause}: the header promises {promised:,} bytes, but {found:,} follow")
    with damaged("an NPY file"):
        return np.frombuffer(raw, dtype, offset=start).reshape(shape, order="F" if fortran else "C")


@functools.lru_cache(maxsize=64)  # Parsing it takes longer than reading a cloud, and most agree.
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    file = io.BytesIO(header)
    with damaged("an NPY file"):
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        return read(file)


def read_npy(raw: bytes, hints: Hints) -> Cloud:
    return _from_array(load_array(raw), hints)


def _from_array(array: np.ndarray, hints: Hints) -> Cloud:
    if array.dtype.names is None:
        return from_matrix(array, hints)
    return _from_arrays({name: array.ravel()[name] for name in array.dtype.names}, hints)


def read_npz(raw: bytes, hints: Hints) -> Cloud:
    """One array, or points under a usual name with other arrays that have a row for each."""
    with damaged("an NPZ file"):
        archive = zipfile.ZipFile(io.BytesIO(raw))
    limits.check(sum(m.file_size for m in archive.infolist()), limits.MAX_FILE_BYTES, "bytes")
    with damaged("an NPZ file"):
        members = {PurePosixPath(name).stem: archive.read(name) for name in archive.namelist()}
    arrays = {name: load_array(member) for name, member in members.items()}
    if len(arrays) == 1:
        return _from_array(arrays.popitem()[1], hints)
    if not {*_POS_KEYS, "x", "features"} & set(map(str.lower, arrays)):
        raise ValueError(f"expected an array named {' or '.join(_POS_KEYS)}, got {listed(arrays)}")
    return _from_arrays(arrays, hints)


def _from_arrays(given: dict[str, np.ndarray], hints: Hints) -> Cloud:
    arrays = {
        name.lower(): array[0] if array.ndim == 3 and len(array) == 1 else array
        for name, array in given.items()
    }
    if len(arrays) < len(given):
        raise ValueError(f"has names that differ only in letter case among {listed(given)}")
    key = next(key for key in (*_POS_KEYS, "x", "features", *arrays) if key in arrays)
    if arrays[key].ndim == 0:
        raise ValueError(f"{key!r} must have a row for each point, but is one number")
    size, face, columns = len(arrays[key]), None, {}
    if key in _POS_KEYS:
        base = from_matrix(arrays.pop(key), Hints(kind="clouds"))
        columns = dict(zip("xyz", base.pos.T, strict=False)) | base.columns
        if base.normal is not None:
            arrays.setdefault("normal", base.normal)
        face = _take_faces(arrays)
        if "y" in arrays and arrays["y"].shape == (size,) and LABEL not in arrays:
            # PyG's name. As an input it would give the answer away.
            arrays[LABEL] = arrays.pop("y")
    others = [name for name, array in arrays.items() if array.shape[:1] != (size,)]
    rows = _columns({name: array for name, array in arrays.items() if name not in others})
    rows = {f"{name}1" if name in columns else name: values for name, values in rows.items()}
    cloud = from_named(columns | rows, hints)
    cloud.face = face
    if others:
        cloud.notes.append(f"left out arrays without a row for each point: {listed(others)}")
    return cloud


def _take_faces(arrays: dict[str, np.ndarray]) -> np.ndarray | None:
    key = next((key for key in ("faces", "triangles", "face") if key in arrays), None)
    if key is None:
        return None
    face = arrays.pop(key)
    if key == "face" and face.shape[:1] == (3,):  # PyG's name and layout.
        face = face.T
    if face.shape[1:] != (3,) or face.dtype.kind not in "iu":
        raise ValueError(f"faces must be integers [faces, 3], got {face.dtype} {list(face.shape)}")
    return face.astype(np.int64)


def _columns(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if array.dtype.kind == "S":
            array = np.strings.decode(array, "utf-8")
        if array.dtype.kind not in "fiubU" or array.ndim > 2:
            raise ValueError(f"{name!r} must be a row of numbers for each point, got {array.dtype}")
        width = 1 if array.ndim == 1 else array.shape[1]
        limits.check(width, limits.MAX_COLUMNS, "columns")
        names = [name] if width == 1 else [f"{name}{i + 1}" for i in range(width)]
        if width == 3 and name in _TRIPLES:
            names = list(_TRIPLES[name])
        columns |= dict(zip(names, array.reshape(len(array), width).T, strict=True))
    return columns


def read_pcd(raw: bytes, hints: Hints) -> Cloud:
    """Packed colours are unpacked, and the holes (NaN) of an organised cloud left out."""
    pypcd4 = optional("pypcd4", "PCD files")
    lines, body = split_header(raw.removeprefix(codecs.BOM_UTF8), rb"DATA[ \t]+\w+")
    if not lines:
        raise ValueError("expected a header that ends in a DATA line")
    header = b"".join(b" ".join(line.split()) + b"\n" for line in lines).decode(errors="replace")
    encoding = lines[-1].split()[1]
    with damaged("a PCD file"):
        meta = pypcd4.MetaData.parse_header(header.splitlines())
    limits.check(meta.points, limits.MAX_ELEMENTS, "points")
    limits.check(sum(meta.count), limits.MAX_COLUMNS, "columns")
    size = meta.points * sum(map(math.prod, zip(meta.size, meta.count, strict=False)))
    limits.check(size, limits.MAX_FILE_BYTES, "bytes")
    if encoding == b"ascii":
        body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
    elif encoding == b"binary_compressed" and int.from_bytes(body[4:8], "little") != size:
        raise ValueError(f"is damaged: its compressed block does not hold {meta.points:,} points")
    with damaged("a PCD file"), warnings.catch_warnings(action="ignore"):
        data = pypcd4.PointCloud.from_fileobj(io.BytesIO(header.encode() + body)).pc_data.ravel()
    if len(data) != meta.points:
        raise ValueError(f"the header promises {meta.points:,} points, but {len(data):,} follow")

    columns = {name: data[name] for name in data.dtype.names if not name.startswith("#")}
    for name in ("rgb", "rgba"):
        if name in columns and columns[name].itemsize == 4:
            packed = np.ascontiguousarray(columns.pop(name))
            # Old PCL versions write the packed integer's value into the float, not its bits.
            by_value = packed.dtype.kind == "f" and np.all((packed >= 1) & (packed < 2**24))
            packed = packed.astype(np.uint32) if by_value else packed.view(np.uint32)
            columns |= {"red": packed >> 16 & 255, "green": packed >> 8 & 255, "blue": packed & 255}
    holes = np.isnan(columns["x"]) if meta.height > 1 and "x" in columns else np.zeros(1, bool)
    if holes.any():
        columns = {name: values[~holes] for name, values in columns.items()}
    cloud = from_named(columns, hints)
    if holes.any():
        cloud.notes.append("left out the pixels without a measurement (NaN) of an organised cloud")
    return cloud
