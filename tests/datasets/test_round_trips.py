"""Seeded random clouds, meshes and tables, written in each format, read back exactly."""

import csv
import io
import struct

import numpy as np
import pytest

from pyg_sets.datasets import open_data, read_cloud
from tests.datasets.test_readers import pcd, ply, saved

SEEDS = range(8)


def lines(rows, start="", gap=" "):
    return "".join(start + gap.join(map(repr, row)) + "\n" for row in rows)


def stl_text(triangles):
    loops = (f"outer loop\n{lines(corners, 'vertex ')}endloop\n" for corners in triangles.tolist())
    facets = "".join(f"facet normal 0 0 0\n{loop}endfacet\n" for loop in loops)
    return f"solid\n{facets}endsolid\n"


def draw_points(random):
    """Numbers that float32 holds, from tiny to huge."""
    scales = 10.0 ** random.integers(-8, 9, size=3)
    return np.float32(random.normal(size=(random.integers(5, 40), 3)) * scales).astype(float)


def written(write, name, contents, random):
    if isinstance(contents, str):
        contents = contents.replace("\n", random.choice(["\n", "\r\n"]))
    return read_cloud(write(name, contents))


@pytest.mark.parametrize("seed", SEEDS)
def test_clouds(seed, write):
    random = np.random.default_rng(seed)
    pos = draw_points(random)
    rows, count = pos.tolist(), len(pos)
    files = {
        "a.xyz": lines(rows, gap=random.choice([" ", "\t", "  "])),
        "a.pts": f"{count}\n{lines(rows)}",
        "a.csv": "x,y,z\n" + lines(rows, gap=","),
        "b.csv": "x;y;z\n" + lines(rows, gap=";").replace(".", ","),
        "a.obj": lines(rows, "v "),
        "a.off": f"OFF\n{count} 0 0\n{lines(rows)}",
        "a.ply": ply("ascii", lines(rows), vertices=count, faces=0),
        "b.ply": ply("binary_big_endian", pos.astype(">f4").tobytes(), vertices=count, faces=0),
        "a.pcd": pcd("ascii", lines(rows), points=count),
        "b.pcd": pcd("binary", pos.astype("<f4").tobytes(), points=count),
        "a.npy": saved(np.save, pos),
        "a.npz": saved(np.savez, points=pos),
    }
    for name, contents in files.items():
        found = written(write, name, contents, random).pos  # pandas 2 drops the last digits.
        np.testing.assert_allclose(found, pos, rtol=1e-15, atol=1e-15, err_msg=name)


@pytest.mark.parametrize("seed", SEEDS)
def test_meshes(seed, write):
    random = np.random.default_rng(seed)
    pos = draw_points(random)
    sizes = random.integers(3, random.choice([4, 6]), size=random.integers(1, 20))
    polygons = [random.permutation(len(pos))[:size].tolist() for size in sizes]
    triangles = pos[[[p[0], *p[i : i + 2]] for p in polygons for i in range(1, len(p) - 1)]]
    text = lines(pos.tolist()) + lines([len(p), *p] for p in polygons)
    packed = b"".join(struct.pack(f"<B{len(p)}i", len(p), *p) for p in polygons)
    facets = b"".join(struct.pack("<12fH", 0, 0, 0, *corners.ravel(), 0) for corners in triangles)
    counts = {"vertices": len(pos), "faces": len(polygons)}
    files = {
        "a.off": f"OFF\n{len(pos)} {len(polygons)} 0\n{text}",
        "a.ply": ply("ascii", text, **counts),
        "b.ply": ply("binary_little_endian", pos.astype("<f4").tobytes() + packed, **counts),
        "a.obj": lines(pos.tolist(), "v ") + lines(([i + 1 for i in p] for p in polygons), "f "),
        "a.stl": stl_text(triangles),
        "b.stl": bytes(80) + struct.pack("<I", len(triangles)) + facets,
    }

    def faces(corners):
        """In any order, and from any corner, but with their winding."""
        return sorted(min(face[i:] + face[:i] for i in range(3)) for face in corners.tolist())

    for name, contents in files.items():
        mesh = written(write, name, contents, random)
        assert faces(mesh.pos[mesh.face]) == faces(triangles), name
        assert name.endswith(".stl") or mesh.pos.tolist() == pos.tolist(), name


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_in_a_file_is_the_table_in_memory(seed, delimiter, write):
    random = np.random.default_rng(seed)
    count, words = random.integers(12, 40), ["a, b", 'say "c"', "d;e", "é", "f g"]
    bags = random.integers(6, size=count)
    columns = {
        "bag": [f"set {bag}" for bag in bags],
        "label": [words[bag % 3] for bag in bags],
        "word": random.choice(words, count).tolist(),
        "whole": random.integers(-999, 999, count).tolist(),
        "real": (random.normal(size=count) * 10.0 ** random.integers(-6, 7)).tolist(),
        "gaps": [None if value < 0.2 else value for value in random.random(count).tolist()],
    }
    table = {name: columns[name] for name in random.permutation(list(columns)).tolist()}
    rows = [[*table], *zip(*table.values(), strict=True)]
    if delimiter == ";":
        rows = [[str(v).replace(".", ",") if type(v) is float else v for v in row] for row in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=int(random.integers(2))).writerows(rows)
    found, expected = (
        open_data(source, set_column="bag", test_fraction=0).train
        for source in (write("t.csv", text.getvalue()), table)
    )
    assert found.names == expected.names and found.labels.tolist() == expected.labels.tolist()
    assert found.schema.feature_names == expected.schema.feature_names
    everything = range(len(found))
    np.testing.assert_allclose(found.batch(everything).x, expected.batch(everything).x, atol=1e-6)
