import io
import random
import struct
import sys
from itertools import pairwise

import numpy as np
import pytest

from pyg_sets.datasets import read_cloud
from pyg_sets.datasets.readers import parse_cloud
from pyg_sets.datasets.readers.columns import Hints

POINTS = np.array([[0, 0, 0], [1.5, 0, 0], [0, 2.5, 0], [0.25, 0.5, -3]])
TRIANGLES = [[0, 1, 2], [0, 1, 3]]
ROWS = "".join(f"{x} {y} {z}\n" for x, y, z in POINTS)
XYZ = "property float x\nproperty float y\nproperty float z\n"


def ply(form, body, properties=XYZ, vertices=4, faces=2):
    header = (
        f"ply\nformat {form} 1.0\ncomment by hand\nelement vertex {vertices}\n{properties}"
        f"element face {faces}\nproperty list uchar int vertex_indices\nend_header\n"
    )
    return header.encode() + (body.encode() if isinstance(body, str) else body)


def binary_ply(order, form):
    faces = b"".join(struct.pack(f"{order}B3i", 3, *face) for face in TRIANGLES)
    return ply(form, POINTS.astype(f"{order}f4").tobytes() + faces)


def pcd(data, body, fields="x y z", points=4, height=1):
    n = len(fields.split())
    header = (
        f"VERSION 0.7\nFIELDS {fields}\nSIZE{' 4' * n}\nTYPE{' F' * n}\nCOUNT{' 1' * n}\n"
        f"WIDTH {points // height}\nHEIGHT {height}\nPOINTS {points}\nDATA {data}\n"
    )
    return header.encode() + (body.encode() if isinstance(body, str) else body)


def saved(save, *args, **arrays):
    file = io.BytesIO()
    save(file, *args, **arrays)
    return file.getvalue()


def parse(name, raw, **hints):
    return parse_cloud(raw.encode() if isinstance(raw, str) else raw, name, Hints(**hints))


VERTEX_LINES = "".join(f"v {row}\n" for row in ROWS.splitlines())
FACETS = [
    "facet normal 0 0 0\nouter loop\n"
    + "".join(f"vertex {x} {y} {z}\n" for x, y, z in POINTS[face])
    + "endloop\nendfacet\n"
    for face in TRIANGLES
]
MESHES = {
    "ascii.ply": ply("ascii", ROWS + "3 0 1 2\n3 0 1 3\n"),
    "windows.PLY": ply("ascii", ROWS + "\n3 0 1 2\n3 0 1 3").replace(b"\n", b"\r\n"),
    "little.ply": binary_ply("<", "binary_little_endian"),
    "big.ply": binary_ply(">", "binary_big_endian"),
    "plain.obj": VERTEX_LINES + "f 1 2 3\nf 1 2 4\n",
    "rich.Obj": "\ufeff"
    + VERTEX_LINES.replace(" ", "\t")
    + "vt 0 0\nf 1/1 2/1 3/1\nusemtl b\nf 1 2 \\\n4",
    "relative.obj": "v 0 0 0\nv 1.5 0 0\nv 0 2.5 0\nf -3 -2 -1\nv .25 .5 -3\nf -4 -3 -1 # last\n",
    "ascii.stl": f"solid vertex\n{FACETS[0]}endsolid vertex\nsolid b\n{FACETS[1]}endsolid b",
    "binary.STL": b"solid".ljust(80)
    + struct.pack("<I", 2)
    + b"".join(struct.pack("<12fH", 0, 0, 0, *POINTS[face].ravel(), 0) for face in TRIANGLES),
    "open3d.npz": saved(np.savez, vertices=POINTS[None], triangles=[TRIANGLES]),
    "pyg.npz": saved(np.savez, pos=POINTS, face=np.transpose(TRIANGLES)),
    "mesh.npz": saved(np.savez, vertices=POINTS, faces=TRIANGLES),
}
CLOUDS = {
    "plain.xyz": ROWS,
    "commented.XYZ": "\ufeff# scanner 7\n\n" + ROWS.replace("\n", "\r\n") + "// end",
    "counted.pts": "4\n" + ROWS,
    "returns.pts": ("4\n" + ROWS).replace("\n", "\r"),
    "commas.txt": ROWS.replace(" ", ", "),
    "compared.txt": "//X Y Z\n4\n" + ROWS,
    "named.csv": "Z (m),x,Y\n" + "".join(f"{z},{x},{y}\n" for x, y, z in POINTS),
    "german.csv": "Scan 7;;\n\nX;Y;Z\n" + ROWS.replace(" ", ";").replace(".", ","),
    "spaced.xyz": ROWS.replace(".", ","),
    "pandas.csv": ",0,1,2\n" + "".join(f"{i},{x},{y},{z}\n" for i, (x, y, z) in enumerate(POINTS)),
    "unindexed.csv": "0,1,2\n" + ROWS.replace(" ", ","),
    "plain.npy": saved(np.save, POINTS),
    "fortran.npy": saved(np.save, np.asfortranarray(POINTS, ">f2")),
    "records.npy": saved(np.save, np.rec.fromarrays(POINTS.T, names="x,y,z")),
    "nested.npy": saved(np.save, np.array([(p,) for p in POINTS], [("Pos", "f4", 3)])),
    "plain.npz": saved(np.savez_compressed, POINTS),
    "axes.npz": saved(np.savez, x=POINTS[:, 0], y=POINTS[:, 1], z=POINTS[:, 2]),
    "ascii.pcd": pcd("ascii", ROWS.replace(" ", "  ")),
    "binary.PCD": pcd("binary", POINTS.astype("<f4").tobytes()),
    "points.ply": ply("ascii", ROWS, faces=0),
    "points.obj": VERTEX_LINES,
}


@pytest.mark.parametrize("name", MESHES)
def test_meshes(name):
    mesh = parse(name, MESHES[name])
    assert mesh.pos[mesh.face].tolist() == POINTS[TRIANGLES].tolist()


@pytest.mark.parametrize("name", CLOUDS)
def test_clouds(name):
    cloud = parse(name, CLOUDS[name])
    assert cloud.pos.tolist() == POINTS.tolist()
    assert cloud.face is None and cloud.normal is None and not cloud.columns


@pytest.mark.parametrize(
    ("extra", "normal", "columns"),
    [
        ("0.75", None, {"intensity": 0.75}),
        ("0 0.6 -0.8", [0, 0.6, -0.8], {}),
        ("9 8 7", None, {"red": 9, "green": 8, "blue": 7}),
        ("0 1 0 300", [0, 1, 0], {"intensity": 300}),
        ("9 8 7 0 0 1", [0, 0, 1], {"red": 9, "green": 8, "blue": 7}),
        ("5 6", None, {"column4": 5, "column5": 6}),
    ],
)
def test_xyz_keeps_every_column_as_written(extra, normal, columns):
    cloud = parse("a.xyz", f"\ufeff# note\n665187.522077 5648349.895035 241.767693 {extra}\n")
    assert cloud.pos.tolist() == [[665187.522077, 5648349.895035, 241.767693]]
    assert normal == (None if cloud.normal is None else cloud.normal[0].tolist())
    assert {name: values[0] for name, values in cloud.columns.items()} == columns


def test_ply_keeps_extra_columns_and_every_digit():
    names = ["nx", "ny", "nz", "scalar_Intensity", "class"]
    properties = XYZ + "".join(f"property float {name}\n" for name in names)
    cloud = parse("a.ply", ply("ascii", "5648349.895 0 0 0 1 0 7 2\n", properties, 1, 0))
    assert cloud.pos[0, 0] == 5648349.895 and cloud.normal.tolist() == [[0, 1, 0]]
    assert {name: values[0] for name, values in cloud.columns.items()} == {
        "intensity": 7,
        "label": 2,
    }


@pytest.mark.parametrize("sizes", [(3, 4), (4, 3, 5), (5, 5), (4, 4)])
def test_polygons_of_mixed_sizes(sizes):
    """(4, 3, 5) takes as many bytes as three faces like its first."""
    points = np.arange(15.0).reshape(5, 3) ** 2
    polygons = [[(i + k) % 5 for k in range(n)] for i, n in enumerate(sizes)]
    rows = "".join(f"{x} {y} {z}\n" for x, y, z in points)
    text = "".join(f"{len(p)} {' '.join(map(str, p))}\n" for p in polygons)
    obj = "".join(f"v {row}\n" for row in rows.splitlines())
    obj += "".join(f"f {' '.join(str(i + 1) for i in p)}\n" for p in polygons)
    files = [("a.ply", ply("ascii", rows + text, vertices=5, faces=len(sizes))), ("a.obj", obj)]
    for order, form in {"<": "binary_little_endian", ">": "binary_big_endian"}.items():
        body = points.astype(f"{order}f4").tobytes()
        plain = b"".join(struct.pack(f"{order}B{len(p)}i", len(p), *p) for p in polygons)
        files.append(("a.ply", ply(form, body + plain, vertices=5, faces=len(sizes))))
        rich = b"".join(struct.pack(f"{order}hB{len(p)}iif", 7, len(p), *p, 1, 0) for p in polygons)
        raw = ply(form, body + rich, vertices=5, faces=len(sizes))
        raw = raw.replace(b"property list", b"property short flags\nproperty list")
        files.append(("a.ply", raw.replace(b"end_h", b"property list int float texcoord\nend_h")))
    expected = sorted(sorted([p[0], a, b]) for p in polygons for a, b in pairwise(p[1:]))
    for name, raw in files:
        mesh = parse(name, raw)
        assert mesh.pos.tolist() == points.tolist()
        assert sorted(map(sorted, mesh.face.tolist())) == expected


@pytest.mark.parametrize("name", ["ascii.ply", "rich.Obj", "ascii.stl", "ascii.pcd"])
@pytest.mark.parametrize("ending", [b"\r", b"\r\n"])
def test_any_line_ending(name, ending):
    raw = (MESHES | CLOUDS)[name]
    raw = raw.encode() if isinstance(raw, str) else raw
    clean, found = parse(name, raw), parse(name, raw.replace(b"\n", ending))
    assert np.array_equal(found.pos, clean.pos) and np.array_equal(found.face, clean.face)


def test_a_binary_body_may_start_with_a_line_feed():
    body = b"\n\0\x80?" * 3
    for name, header in [
        ("a.ply", ply("binary_little_endian", b"", vertices=1, faces=0)),
        ("a.pcd", pcd("binary", b"", points=1)),
    ]:
        for ending in (b"\r", b"\n", b"\r\n"):
            cloud = parse(name, header.replace(b"\n", ending) + body)
            assert cloud.pos.tolist() == [np.frombuffer(body, "<f4").tolist()]


def test_npz_arrays_become_columns():
    raw = saved(np.savez, points=POINTS, normals=POINTS, labels=[1, 1, 2, 2], x=POINTS[:, :2], id=7)
    cloud = parse("a.npz", raw)
    assert sorted(cloud.columns) == ["label", "x1", "x2"] and cloud.normal.shape == (4, 3)
    assert "'id'" in cloud.notes[0]


def test_labels_in_arrays_are_no_inputs():
    assert list(parse("a.npz", saved(np.savez, pos=POINTS, y=[1, 1, 2, 2])).columns) == ["label"]
    kinds = [*((axis, "f4") for axis in "xyz"), ("normal", "f4", 3), ("class", "S3")]
    cloud = parse("a.npy", saved(np.save, np.array([(*p, -p, b"leg") for p in POINTS], kinds)))
    assert cloud.normal.tolist() == (-POINTS).tolist()
    assert {name: values[0] for name, values in cloud.columns.items()} == {"label": "leg"}


def test_pcd_colours_and_holes():
    packed = np.array([0x102030], "<u4").view("<f4")[0]
    body = np.array([[1, 2, 3, packed], [np.nan] * 3 + [packed]], "<f4").tobytes()
    cloud = parse("a.pcd", pcd("binary", body, "x y z rgb", points=2, height=2))
    assert [values.tolist() for values in cloud.columns.values()] == [[16], [32], [48]]
    assert "organised" in cloud.notes[0]


HUGE_NPY = saved(np.save, POINTS).replace(b"(4, 3), }" + b" " * 12, b"(1000000000000, 3), }")


@pytest.mark.parametrize(
    ("name", "raw", "cause"),
    [
        ("a.ply", ply("ascii", ROWS + "3 0 1 2\n"), "cut off"),
        ("a.ply", ply("ascii", ROWS + "3 0 1 2\n4 0 1 2"), "cut off"),
        ("a.ply", ply("ascii", ROWS + "3 0 1\n3 0 1 2"), "face 1 is damaged"),
        ("a.ply", ply("ascii", ROWS + "3 0 1 2\n3 0 1 9\n"), "vertex 9"),
        ("a.ply", ply("ascii", ROWS.replace("1.5", "nan"), faces=0), "coordinate nan"),
        ("a.ply", ply("ascii", ROWS.replace("1.5 ", ""), faces=0), "damaged"),
        ("a.ply", MESHES["little.ply"][:-3], "cut off"),
        ("a.ply", MESHES["little.ply"] + b"\3" * 13, "13 bytes follow"),
        ("a.ply", MESHES["little.ply"].replace(b"face 2", b"face 99999999"), "cut off"),
        ("a.ply", MESHES["little.ply"].replace(b"vertex 4", b"vertex 99999999"), "cut off"),
        ("a.ply", ply("ascii", ROWS, vertices=10**12), "past the limit"),
        ("a.obj", VERTEX_LINES + "f 1 2", "line 5 is damaged or cut off"),
        ("a.obj", VERTEX_LINES + "v 1 2", "line 5 is damaged or cut off"),
        ("a.obj", VERTEX_LINES + "f 0 1 2", "line 5"),
        ("a.obj", VERTEX_LINES + "f 1 2 9", "vertex 9"),
        ("a.obj", VERTEX_LINES + "v nan 0 0", "coordinate nan"),
        ("a.stl", MESHES["binary.STL"][:-1], "cut off"),
        ("a.stl", MESHES["ascii.stl"][:-20], "cut off"),
        ("a.stl", b"\0" * 80 + b"\xff" * 60, "4,294,967,295 faces"),
        ("a.xyz", ROWS + "1 2", "line 5 has 2 cells"),
        ("a.xyz", ROWS + "1 2 3 4", "line 5 has 4 cells"),
        ("a.xyz", ROWS + "1 2 x", "line 5 has 'x'"),
        ("a.xyz", "1 2 x\n" + ROWS, "line 1 has 'x'"),
        ("a.xyz", ROWS + "1 2 nan", "point 5 has the coordinate nan"),
        ("a.xyz", ROWS.encode("utf-16"), "not UTF-8"),
        ("a.csv", "x,y,z\n1,2,3\n1,,3\n", "point 2 has the coordinate nan"),
        ("a.csv", "1,2,3\n#DIV/0!,2,3\n1,2,4\n", "line 2 has '#DIV/0!'"),
        ("a.csv", "x,y,z\n", "no rows"),
        ("a.pts", "5\n" + ROWS, "promises 5 points, but 4"),
        ("a.npy", CLOUDS["plain.npy"][:-8], "cut off"),
        ("a.npy", HUGE_NPY, "past the limit"),
        ("a.npy", saved(np.save, np.zeros((2, 4, 3))), r"shape \[points, columns\]"),
        ("a.npy", saved(np.save, np.zeros((0, 3))), "no points"),
        ("a.npz", CLOUDS["plain.npz"][:-30], "cut off"),
        ("a.npz", saved(np.savez, a=POINTS, b=POINTS), "expected an array named"),
        ("a.pcd", pcd("ascii", ROWS, points=5), "promises 5 points, but 4"),
        ("a.pcd", CLOUDS["binary.PCD"][:-12], "promises 4 points, but 3"),
        ("a.pcd", pcd("binary", b"", points=10**12), "past the limit"),
        ("a.pcd", pcd("binary_compressed", b"\xff" * 20), "compressed block"),
        ("a.las", b"LASF", "expected one of"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_damage_is_named(name, raw, cause):
    with pytest.raises(ValueError, match=cause):
        parse(name, raw)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_pickles_are_not_run(tmp_path, save):
    class Marks:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(ValueError, match="pickled"):
        parse("a.npy" if save is np.save else "a.npz", saved(save, np.array([Marks()])))
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*MESHES, *CLOUDS])
def test_random_damage_raises_nothing_but_value_errors(name):
    rng, clean = random.Random(name), (MESHES | CLOUDS)[name]
    for _ in range(15):
        raw = bytearray(clean.encode() if isinstance(clean, str) else clean)
        at = rng.randrange(len(raw))
        raw[at : at + rng.choice([0, 1, 4, 999])] = rng.choice(
            [b"", b"\n", b"-", b"\xff", b'"', b"9"]
        )
        try:
            cloud = parse(name, bytes(raw))
        except ValueError:
            continue
        assert np.isfinite(cloud.pos).all()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypcd4", None)
    with pytest.raises(ImportError, match=r"pyg-sets\[formats\]"):
        parse("a.pcd", CLOUDS["ascii.pcd"])


def counted(path):
    """The number of points by the format's own bookkeeping."""
    raw, suffix = path.read_bytes(), path.suffix.lower()
    words = b" ".join(line.split(b"#")[0] for line in raw.splitlines()).replace(b"OFF", b"").split()
    if suffix == ".stl":
        binary = len(raw) == 84 + 50 * int.from_bytes(raw[80:84], "little")
        return 3 * (len(raw) - 84) // 50 if binary else words.count(b"vertex")
    return {
        ".off": lambda: int(words[0]),
        ".ply": lambda: int(raw.split(b"element vertex")[1].split()[0]),
        ".pcd": lambda: int(words[words.index(b"POINTS") + 1]),
        ".obj": lambda: words.count(b"v"),
        ".xyz": lambda: len(raw.strip().splitlines()),
    }[suffix]()


def test_real_files_have_the_right_point_count(shared_data):
    paths = [path for path in shared_data.glob("formats/*/*") if path.stem != "LICENSE"]
    assert len(paths) == 35
    assert {p.name: len(read_cloud(p)) for p in paths} == {p.name: counted(p) for p in paths}
