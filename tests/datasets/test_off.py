import random
import tracemalloc

import numpy as np
import pytest

from pyg_sets.datasets import read_cloud
from pyg_sets.datasets.readers import parse_cloud
from pyg_sets.datasets.readers.columns import Hints

VERTICES = ["0 0 0", "1 0 0", "0 1.5 0", "0 0 -2e0"]
FACES = ["3 0 1 2", "3 0 1 3"]


def off(header="OFF\n4 2 0", vertices=VERTICES, faces=FACES, end="\n"):
    return "\n".join([header, *vertices, *faces]) + end


def parse(text):
    return parse_cloud(text.encode() if isinstance(text, str) else text, "a.off", Hints())


@pytest.mark.parametrize(
    "text",
    [
        off(),
        off("OFF4 2 0"),
        off("OFF 4 2 0"),
        off("OFF\n4 2"),
        off("# made by hand\n\n  OFF # mesh\n\n#\n4 2 0"),
        off(vertices=[f"\t{line}  # vertex\n" for line in VERTICES]),
        off(faces=[f"{line} 255 0 0" for line in FACES]),
        off(faces=[f"{FACES[0]} 0.5 0.5 0.5 1.0", FACES[1]]),
        off("COFF\n4 2 0", [f"{line} 1 2 3 255" for line in VERTICES]),
        off(end=""),
        off(end="\n\n \n"),
        "\ufeff" + off(),
        off().replace("\n", "\r\n"),
        off().replace("\n", "\r"),
        off().replace(" ", "\t"),
        off().lower(),
    ],
)
def test_every_spelling_gives_the_same_mesh(text):
    mesh = parse(text)
    assert mesh.pos.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1.5, 0], [0, 0, -2]]
    assert mesh.face.tolist() == [[0, 1, 2], [0, 1, 3]]


def test_pentagon_among_triangles():
    mesh = parse(off("OFF\n5 2 0", [*VERTICES, "1 1 1"], ["3 0 1 2", "5 4 3 2 1 0"]))
    assert mesh.face.tolist() == [[0, 1, 2], [4, 3, 2], [4, 2, 1], [4, 1, 0]]


def test_no_faces_is_a_cloud():
    cloud = parse(off("OFF\n4 0 0", faces=[]))
    assert cloud.face is None and len(cloud) == 4


def test_normals_and_colours():
    cloud = parse("CNOFF\n1 0 0\n1 2 3 0 0 1 1.0 0.5 0\n")
    assert cloud.normal.tolist() == [[0, 0, 1]]
    assert {k: v[0] for k, v in cloud.columns.items()} == {"red": 255, "green": 127.5, "blue": 0}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (off(faces=FACES[:1]), "cut off"),
        (off(faces=[FACES[0], "3 0 1"]), "face 2 is damaged or cut off"),
        (off(faces=[*FACES, FACES[0]]), "too many lines"),
        (off(faces=[FACES[0], "3 0 1 4"]), "vertex 4, out of the range 0 to 3"),
        (off(faces=[FACES[0], "3 0 1 -1"]), "vertex -1"),
        (off(faces=[FACES[0], "3 0 1 2.5"]), "face 2"),
        (off(vertices=[*VERTICES[:3], "0 nan 0"]), "point 4 has the coordinate nan"),
        (off(vertices=[*VERTICES[:3], "0 1e999 0"]), "coordinate inf"),
        (off(vertices=[*VERTICES[:3], "0 0"]), "vertices are damaged"),
        (off("OFF\n-4 2 0"), "claims -4 vertices"),
        (off("ply\n4 2 0"), "expected OFF"),
        ("", "is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damage_names_the_file_and_the_cause(write, text, cause):
    with pytest.raises(ValueError, match=f"broken.off: .*{cause}"):
        read_cloud(write("broken.off", text))


@pytest.mark.parametrize(("count", "cause"), [(10**12, "past the limit"), (10**8, "cut off")])
def test_a_huge_header_allocates_nothing(count, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            parse(off(f"OFF\n{count} 2 0"))
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def random_mesh(rng):
    pos = [[rng.uniform(-9, 9) * 10 ** rng.randint(-8, 8) for _ in "xyz"] for _ in range(9)]
    sizes = rng.choice([[3], [4], [3, 4, 5, 7]])
    polygons = [rng.sample(range(9), rng.choice(sizes)) for _ in range(rng.randint(1, 6))]
    text = off(
        f"OFF\n9 {len(polygons)} 0",
        [" ".join(map(repr, point)) for point in pos],
        [" ".join(map(str, [len(p), *p])) for p in polygons],
    )
    return text, pos, [[p[0], p[i], p[i + 1]] for p in polygons for i in range(1, len(p) - 1)]


@pytest.mark.parametrize("seed", range(10))
def test_random_meshes_read_exactly_and_no_cut_or_lost_line_passes(seed):
    text, pos, triangles = random_mesh(random.Random(seed))
    mesh = parse(text)
    assert mesh.pos.tolist() == pos and mesh.face.tolist() == triangles
    lines = text.splitlines(keepends=True)
    cut = [text[:end] for end in range(len(text) - 1)]
    lost = ["".join(lines[:i] + lines[i + 1 :]) for i in range(len(lines))]
    doubled = ["".join(lines[: i + 1] + lines[i:]) for i in range(len(lines))]
    for damaged in cut + lost + doubled:
        with pytest.raises(ValueError):
            parse(damaged)


@pytest.mark.parametrize("seed", range(5))
def test_random_damage_gives_a_sound_mesh_or_a_value_error(seed):
    rng = random.Random(seed)
    junk = [b"-", b"nan", b"\0", b"\xff", b"\n", b" ", b"#", b"9" * 25, b"e", b".", b"", b"\x1c"]
    refused = 0
    for _ in range(200):
        raw = bytearray(random_mesh(rng)[0].encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(raw))
            raw[at : at + rng.randint(0, 3)] = rng.choice(junk)
        try:
            mesh = parse(bytes(raw))
        except ValueError:
            refused += 1
            continue
        assert mesh.pos.shape == (9, 3) and np.isfinite(mesh.pos).all()
        assert mesh.face is None or (mesh.face.min() >= 0 and mesh.face.max() < 9)
    assert refused > 100
