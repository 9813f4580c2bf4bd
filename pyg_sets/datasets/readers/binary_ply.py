"""Finding the vertices and faces of a binary PLY file.

trimesh takes every list to be as long as the first, so it is given the vertices alone.
"""

import re
import struct
from array import array
from typing import NamedTuple

import numpy as np

from pyg_sets.datasets.cloud import fan

_TYPES = {
    **dict(zip(("char", "uchar", "short", "ushort", "int", "uint"), "bBhHiI", strict=True)),
    **dict(zip(("int8", "uint8", "int16", "uint16", "int32", "uint32"), "bBhHiI", strict=True)),
    **{"int64": "q", "uint64": "Q", "float16": "e"},
    **{"float": "f", "float32": "f", "double": "d", "float64": "d"},
}
_CORNERS = ("vertex_indices", "vertex_index")


class _Property(NamedTuple):
    """``kind`` is the ``struct`` code of each value, and ``counter`` that of a list's length."""

    name: str
    kind: str
    counter: str | None


def vertices_and_faces(header: bytes, body: bytes) -> tuple[bytes, np.ndarray | None]:
    """A PLY file with only the vertices, and the triangles of the faces."""
    opening, *elements = re.split(rb"\n(?=element)", header.removesuffix(b"\nend_header\n"))
    order, at, vertices, face = ">" if b"big" in opening else "<", 0, b"", None
    for element in elements:
        (_, name, rows), *lines = (line.split() for line in element.decode().splitlines())
        properties = [_property(words, order) for words in lines]
        if int(rows) == 0:
            continue
        end, lengths = _measure(body, at, int(rows), properties)
        if name == "vertex":
            if len(lengths) > 1:
                raise ValueError("its vertices have lists of differing lengths")
            vertices = b"\n".join([opening, element, b"end_header", body[at:end]])
        elif name == "face":
            face = _triangles(body, at, int(rows), properties, lengths)
        at = end
    if body[at:].strip():
        raise ValueError(f"{len(body) - at:,} bytes follow what the header promises")
    return vertices, face


def _property(words: list[str], order: str) -> _Property:
    *counter, kind = (order + _TYPES[word] for word in words[1:-1] if word != "list")
    return _Property(words[-1], kind, counter[0] if counter else None)


def _sizes(properties: list[_Property]) -> tuple[list[int], list[int]]:
    """The bytes of each property's length, and of each of its values."""
    return (
        [struct.calcsize(p.counter or "") for p in properties],
        [struct.calcsize(p.kind) for p in properties],
    )


def _walk(body: bytes, at: int, rows: int, properties: list[_Property]) -> tuple[int, np.ndarray]:
    """Where the rows end, and the number of values in each property of each row."""
    lengths = array("q")
    steps = list(zip((p.counter for p in properties), *_sizes(properties), strict=True))
    for _ in range(rows):
        for counter, head, size in steps:
            length = struct.unpack_from(counter, body, at)[0] if counter else 1
            at += head + length * size
            if length < 0 or at > len(body):
                raise ValueError("it ends before all that the header promises")
            lengths.append(length)
    return at, np.array(lengths).reshape(rows, len(properties))


def _measure(
    body: bytes, at: int, rows: int, properties: list[_Property]
) -> tuple[int, np.ndarray]:
    """As ``_walk``, but quick where all rows are like the first, which then stands for them."""
    end, first = _walk(body, at, 1, properties)
    stride, (heads, sizes) = end - at, _sizes(properties)
    spans = heads + first[0] * sizes
    if at + rows * stride <= len(body) and all(
        (np.ndarray(rows, p.counter, body, at + int(place), stride) == length).all()
        for p, place, length in zip(properties, spans.cumsum() - spans, first[0], strict=True)
        if p.counter
    ):
        return at + rows * stride, first
    if not any(heads):
        raise ValueError("it ends before all that the header promises")
    return _walk(body, at, rows, properties)


def _triangles(
    body: bytes, at: int, rows: int, properties: list[_Property], lengths: np.ndarray
) -> np.ndarray:
    lists = [i for i, p in enumerate(properties) if p.counter]
    named = [i for i in lists if properties[i].name in _CORNERS] or lists
    if len(named) != 1:
        raise ValueError(f"its faces have no list named {_CORNERS[0]}")
    (i,), (heads, sizes) = named, _sizes(properties)
    spans = heads + lengths * sizes
    strides, counts = (np.broadcast_to(values, rows) for values in (spans.sum(1), lengths[:, i]))
    starts = at + strides.cumsum() - strides + spans[:, :i].sum(1) + heads[i]
    # Rows need not be aligned, so this view has a value that starts at every byte.
    values = np.ndarray(len(body) - sizes[i] + 1, properties[i].kind, body, 0, 1)
    firsts = counts.cumsum() - counts
    places = np.repeat(starts - firsts * sizes[i], counts) + np.arange(counts.sum()) * sizes[i]
    return fan(counts, firsts, values[places].astype(np.int64))
