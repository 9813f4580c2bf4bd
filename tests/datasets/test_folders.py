import json
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch

from pyg_sets.datasets import (
    BadFilesError,
    DataWarning,
    Schema,
    building,
    inspect_data,
    limits,
    open_data,
    open_inputs,
)

pytestmark = pytest.mark.filterwarnings("error::pyg_sets.datasets.DataWarning")
RANDOM = np.random.default_rng(0).normal(size=(40, 6))


def whole(dataset):
    return dataset.batch(range(len(dataset)))


def saved(schema):
    return Schema.from_dict(json.loads(json.dumps(schema.to_dict())))


def tails(dataset):
    return ["/".join(name.split("/")[-2:]) for name in dataset.names]


def test_split_folders_are_kept_and_sorted(clouds):
    data = open_data(clouds(classes=["b", "10", "9"], splits=["Train", "validation", "test"]))
    assert data.schema.class_names == ("9", "10", "b")
    assert [len(data.train), len(data.val), len(data.test)] == [15, 15, 15]
    assert data.test.names == sorted(data.test.names)
    assert data.test.labels.tolist() == [1] * 5 + [0] * 5 + [2] * 5


def test_splits_above_classes(clouds, tmp_path):
    clouds("data/train", count=3), clouds("data/test", count=1)
    data = open_data(tmp_path / "data")
    assert (len(data.train), data.val, len(data.test)) == (6, None, 2)
    assert data.schema.class_names == ("a", "b")


def test_a_class_in_two_letter_cases(clouds, tmp_path):
    clouds("data/train", classes=["cup", "jug"]), clouds("data/test", classes=["Cup"])
    with pytest.warns(DataWarning, match="merged 'Cup'"):
        data = open_data(tmp_path / "data")
    assert data.schema.class_names == ("cup", "jug") and data.test.labels.tolist() == [0] * 5


def test_litter_and_brackets(clouds, write):
    folder = clouds("my [data]/scans")
    for name in (".DS_Store", "a/._0.npy", "__MACOSX/a/0.npy", "b/Thumbs.db", "README.txt"):
        write(f"my [data]/scans/{name}", "litter")
    data = open_data(folder.parent)
    assert data.schema.class_names == ("a", "b") and len(data.train) + len(data.test) == 10


def test_other_files_are_reported(clouds, write):
    write("data/a/scan.las", "LASF")
    with pytest.warns(DataWarning, match="a/scan.las"):
        open_data(clouds())


def test_drawn_split_is_stratified_seeded_and_comes_back(clouds, write):
    folder = clouds(count=20)
    data = open_data(folder, val_fraction=0.1)
    assert data.test.labels.bincount().tolist() == [4, 4]
    assert data.val.labels.bincount().tolist() == [2, 2]
    assert open_data(folder).test.names == data.test.names != open_data(folder, seed=1).test.names

    write("data/a/new.npy", RANDOM[:, :3])
    again = open_data(folder, schema=saved(data.schema), seed=5)
    for split in ("train", "val", "test"):
        names = [name for name in getattr(again, split).names if "new.npy" not in name]
        assert names == getattr(data, split).names


def test_unseen_data_is_all_for_testing(clouds):
    schema = open_data(clouds()).schema
    other = open_data(clouds("other", classes="b", seed=1), schema=schema)
    assert other.train is None and other.test.labels.tolist() == [1] * 5
    with pytest.raises(ValueError, match="classes that the model lacks: 'c'"):
        open_data(clouds("third", classes="ac"), schema=schema)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_gives_what_its_folder_does(clouds, tmp_path, kind):
    folder = open_data(clouds())
    path = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "data")
    packed = open_data(path)
    assert packed.schema == folder.schema and tails(packed.test) == tails(folder.test)
    assert torch.equal(whole(packed.train).pos, whole(folder.train).pos)
    assert len(open_inputs(path, folder.schema)) == 10


@pytest.mark.parametrize("name", ["../out.xyz", "a/../../out.xyz", "{}/out.xyz", "..\\out.xyz"])
def test_archives_cannot_leave_their_folder(tmp_path, write, name):
    name, cloud = name.format(tmp_path), write("cloud.xyz", "1 2 3")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "1 2 3")
    with tarfile.open(tmp_path / "a.tar", "w") as archive, cloud.open("rb") as file:
        member = archive.gettarinfo(cloud)
        member.name = name
        archive.addfile(member, file)
    for path in ("a.zip", "a.tar"):
        with pytest.raises(ValueError, match=f"{path}: has a file outside its own folder"):
            open_data(tmp_path / path)
    assert not list(tmp_path.parent.glob("*/out.xyz"))


def test_links_in_archives_are_refused(clouds, tmp_path):
    (clouds() / "a" / "link.npy").symlink_to("0.npy")
    with pytest.raises(ValueError, match="link or device"):
        open_data(shutil.make_archive(tmp_path / "a", "tar", tmp_path / "data"))


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_oversized_and_cut_off_archives(clouds, tmp_path, monkeypatch, write, kind):
    path = tmp_path / shutil.make_archive(tmp_path / "a", kind, clouds())
    with pytest.raises(ValueError, match="cut off"):
        open_data(write(f"cut{path.name}", path.read_bytes()[:1500]))
    monkeypatch.setattr(limits, "MAX_ARCHIVE_BYTES", 1000)
    with pytest.raises(ValueError, match="bytes unpacked, past the limit of 1,000"):
        open_data(path)


def test_all_bad_files_are_listed_at_once_and_can_be_skipped(clouds, write, box):
    folder = clouds()
    write("data/a/cut.off", box()[:-10])
    write("data/b/flat.off", box(1, 0, 0))
    write("data/b/plane.npy", RANDOM[:, :2])
    write("data/loose.npy", RANDOM[:, :3])
    (folder / "a" / "gone.ply").symlink_to("nowhere")
    with pytest.raises(BadFilesError, match="--skip-bad") as caught:
        open_data(folder)
    causes = ["cut.off: is cut off", "flat.off: its faces have no area", "gone.ply: cannot be"]
    causes += ["plane.npy: expected 3 coordinates", "loose.npy: is in no class folder"]
    assert all(cause in str(caught.value) for cause in causes)
    data = open_data(folder, skip_bad=True)
    assert data.skipped == caught.value.files and len(data.train) + len(data.test) == 10


def test_mixed_formats_give_the_same_sets_to_predict(write, box, tmp_path):
    for label in "ab":
        write(f"data/{label}/box.OFF", box(1, 2, ord(label)))
        write(f"data/{label}/text.xyz", RANDOM[:, :3] + ord(label))
        write(f"data/{label}/array.npy", RANDOM[:9, 3:])
    data = open_data(tmp_path / "data", num_points=32)
    assert sorted([*data.train.sizes, *data.test.sizes]) == [9, 9, 32, 32, 32, 32]
    for part in (data.train, data.test):
        for name, item in zip(part.names, part, strict=True):
            moved = shutil.copy(name, tmp_path / f"renamed{name[-4:]}")
            (alone,) = open_inputs(moved, saved(data.schema))
            assert torch.equal(alone.pos, item.pos) and alone.y is None


def test_a_subset_of_a_large_cloud_ignores_row_order(write, tmp_path):
    write("data/a/0.npy", RANDOM[:, :3]), write("data/b/0.npy", RANDOM[::-1, :3])
    first, second = open_data(tmp_path / "data", num_points=30).train
    assert torch.equal(first.pos, second.pos) and len(first.pos.unique(dim=0)) == 30


@pytest.mark.parametrize(("scale", "offset"), [(1e11, 1e11), (0.1, 5.6e6), (1e-20, 0)])
def test_far_coordinates_keep_their_precision(write, tmp_path, scale, offset):
    write("data/a/0.xyz", RANDOM[:, :3]), write("data/b/0.xyz", RANDOM[:, :3] * scale + offset)
    near, far = open_data(tmp_path / "data").train
    torch.testing.assert_close(far.pos, near.pos, atol=2e-7, rtol=0)
    assert near.pos.norm(dim=1).max() == pytest.approx(1)


def test_identical_points_become_zeros(write, tmp_path):
    write("data/a/0.xyz", "0.1 0.2 0.7\n"), write("data/b/0.xyz", "0.1 0.2 0.7\n" * 7)
    assert whole(open_data(tmp_path / "data").train).pos.tolist() == [[0, 0, 0]] * 8


def test_meshes_are_centred_by_surface_and_get_normals(write, box, tmp_path):
    crowded = box().replace("8 6 0", "108 6 0").replace("1 1 1\n", "1 1 1\n" * 101)
    write("data/a/0.off", crowded), write("data/b/0.off", box(1, 1, 4))
    cube, tall = open_data(tmp_path / "data", normals=True).train
    torch.testing.assert_close(cube.pos.amax(0), -cube.pos.amin(0), atol=0.04, rtol=0)
    assert ((cube.pos * cube.normal).sum(1) > 0.5).all()
    assert tall.normal[:, 2].abs().mean() == pytest.approx(2 / 18, abs=0.005)


def test_vertex_features_follow_the_sampled_points(write, box, tmp_path):
    lines = box().replace("OFF", "COFF").splitlines()
    lines[2:10] = [f"{line} {line}" for line in lines[2:10]]
    write("data/a/0.off", "\n".join(lines))
    data = open_data(tmp_path / "data", normalize="none")
    red = data.schema.features[0]
    torch.testing.assert_close(data.train[0].x[:, 0] * red.std + red.mean, data.train[0].pos[:, 0])


def test_extra_columns_are_scaled_on_training_data(clouds, write):
    write("data/a/test/far.npy", RANDOM[:, :4] + 100)
    data = open_data(clouds(splits=["train", "test"], columns=4))
    assert data.schema.feature_names == ("x", "y", "z", "intensity")
    x = whole(data.train).x
    assert abs(x.mean()) < 1e-6 and x.std(correction=0) == pytest.approx(1)
    with pytest.raises(BadFilesError, match="lacks columns that the model reads: 'intensity'"):
        open_inputs(write("plain.npy", RANDOM[:, :3]), data.schema)


def test_columns_that_only_some_files_have(clouds, write):
    write("data/a/train/bright.npy", RANDOM[:, :4])
    folder = clouds(splits=["train", "test"])
    with pytest.warns(DataWarning, match="only some files have: 'intensity'"):
        assert open_data(folder).schema.in_channels == 3
    schema = open_data(folder, features="Intensity").schema
    train = open_data(folder, schema=schema).train
    assert train[0].x.std(correction=0) == pytest.approx(1) and not train[1].x.any()


def test_growing_keeps_ids_scaling_and_the_split(clouds, write):
    folder = clouds(classes="bd", columns=4)
    old = open_data(folder)
    normals = np.tile([0.0, 0, 1], (40, 1))
    for i in range(5):
        write(f"data/a/{i}.npy", np.hstack([RANDOM[:, :3] * (i + 1), normals, RANDOM[:, 3:4]]))
    with pytest.warns(DataWarning, match="left out normals, which no set of 'b', 'd' has"):
        assert not open_data(folder, schema=old.schema, grow=True).schema.normals
    new = open_data(folder, schema=old.schema, grow=True, normals=True)
    assert new.schema.class_names == ("b", "d", "a") and new.schema.features == old.schema.features
    assert new.schema.feature_names == ("x", "y", "z", "nx", "ny", "nz", "intensity")
    assert new.schema.new_inputs(old.schema) == [3, 4, 5]
    assert new.test.names[1:] == old.test.names and new.test.labels.tolist() == [2, 0, 1]
    assert new.test[0].normal.tolist() == normals.tolist() and not new.test[1].normal.any()
    assert torch.equal(new.test[1].x, old.test[0].x)
    assert open_data(folder, schema=saved(new.schema)).test.names == new.test.names


def test_labels_for_each_element(write, tmp_path):
    parts = np.arange(40) % 3 * 5
    for i in range(5):
        write(f"columns/{i}.txt", np.column_stack([RANDOM[:, :3] + i, parts]))
        write(f"beside/{i}.npy", RANDOM[:, :3]), write(f"beside/{i}.seg", parts)
    for data in (open_data(tmp_path / "columns", label_column=4), open_data(tmp_path / "beside")):
        assert (data.schema.task, data.schema.class_names) == ("element", ("0", "5", "10"))
        assert data.schema.in_channels == 3 and data.test[0].y.tolist() == (parts // 5).tolist()
        for path in (tmp_path / "columns/0.txt", tmp_path / "beside/0.npy"):
            assert open_inputs(path, data.schema)[0].keys() == ["pos"]
    write("beside/0.seg", parts[1:])
    with pytest.raises(BadFilesError, match=r"40 points, but 0\.seg has 39 labels"):
        open_data(tmp_path / "beside")


def test_regression_from_a_table_of_labels_keeps_sizes(write, tmp_path):
    for i in range(1, 6):
        write(f"data/scans/s{i}.npy", RANDOM[:, :3] * i)
    write("data/labels.csv", "file;mass\n" + "".join(f"S{i};{i},5\n" for i in range(1, 6)))
    data = open_data(tmp_path / "data", test_fraction=0)
    assert (data.schema.task, data.schema.target_names) == ("regression", ("mass",))
    masses = data.schema.unscale_targets(data.train.labels)
    assert masses.flatten().tolist() == pytest.approx([1.5, 2.5, 3.5, 4.5, 5.5])
    radii = [item.pos.norm(dim=1).max() for item in data.train]
    assert radii == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert torch.equal(open_inputs(tmp_path / "data", data.schema)[1].pos, data.train[1].pos)
    write("data/scans/s6.npy", RANDOM[:, :3])
    with pytest.raises(BadFilesError, match=r"s6\.npy: has no label in labels\.csv"):
        open_data(tmp_path / "data")


def test_the_files_may_be_in_any_column_of_the_labels(clouds, write):
    write("data/labels.csv", "label,file\n" + "".join(f"{i % 2},{i}\n" for i in range(5)))
    assert open_data(clouds(classes="a"), test_fraction=0).train.labels.tolist() == [0, 1, 0, 1, 0]


def test_a_split_in_the_table_of_labels_comes_back(clouds, write):
    rows = "".join(f"a/{i}.npy,cup,{'test' if i == 3 else 'train'}\n" for i in range(5))
    write("data/labels.csv", "file,kind,fold\n" + rows)
    data = open_data(clouds(classes="a"), split_column="fold")
    again = open_data(clouds(classes="a"), schema=saved(data.schema))
    assert tails(data.test) == tails(again.test) == ["a/3.npy"]


def test_folders_of_bags(clouds, write, tmp_path):
    assert open_data(clouds("wide", columns=20)).schema.kind == "bags"
    narrow = open_data(clouds("narrow", columns=5), kind="bags")
    assert open_inputs(narrow.test.names[0], narrow.schema)[0].x.shape[1] == 5
    for label, colour in zip("ab", ("red", "blue"), strict=True):
        write(f"named/{label}/0.csv", f"size,colour\n1,{colour}\n2,green\n")
    names = open_data(tmp_path / "named").schema.feature_names
    assert names == ("size", "colour=blue", "colour=green", "colour=red")
    write("transposed/a/0.npy", RANDOM[:, :3].T)
    with pytest.raises(ValueError, match="save points as rows"):
        open_data(tmp_path / "transposed")


def test_workers_give_the_same_sets(clouds, tmp_path, write, monkeypatch):
    write("data/b/z.off", "OFF")
    path = shutil.make_archive(tmp_path / "a", "zip", clouds(count=30))
    serial = open_data(path, skip_bad=True)
    monkeypatch.setattr(building, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(building, "WORKER_SECONDS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    state = torch.get_rng_state()
    parallel = open_data(path, skip_bad=True, force_reload=True)
    assert torch.equal(whole(parallel.train).pos, whole(serial.train).pos)
    assert parallel.skipped == serial.skipped and torch.equal(state, torch.get_rng_state())


def test_inspect(clouds, write):
    folder = clouds(splits=["train", "test"])
    for split in ("train", "test"):
        write(f"data/a/{split}/twin.xyz", "0 0 0\n100 0 0\n0 2 0\n")
    write("data/b/test/bad.off", "OFF")
    facts = json.loads(json.dumps(inspect_data(folder, radii=[0.001, 2.1])))
    sizes = {"min": 3, "median": 12, "max": 14}
    counts = {"sets": 11, "elements": 123, "sizes": sizes, "classes": {"a": 6, "b": 5}}
    assert facts["splits"]["train"] == counts
    assert facts["extents"]["x"]["max"] == pytest.approx(100)
    assert [(ball["max"], ball["alone"]) for ball in facts["neighbours"]] == [(1, 1), (14, 0)]
    assert facts["notes"] == ["most balls of radius 0.001 hold only their centre"]
    assert [entry["name"][-7:] for entry in facts["unreadable"]] == ["bad.off"]
    assert [group["splits"] for group in facts["duplicates"]] == [["train", "test"]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": "segment"}, "task must be one of"),
        ({"task": "regression"}, "needs a labels.csv"),
        ({"task": "element"}, "has no column named label"),
        ({"num_points": 0}, "num_points"),
        ({"test_fraction": 1}, "leave something to train on"),
        ({"normals": True}, "neither normals nor faces"),
        ({"features": "red"}, "no column 'red'"),
        ({"ignore_columns": "red"}, "cannot ignore 'red'"),
        ({"categorical": "red"}, "only to tables"),
        ({"grow": True}, "needs the schema"),
    ],
)
def test_bad_options(clouds, options, cause):
    with pytest.raises(ValueError, match=cause):
        open_data(clouds(count=1), **options)


def test_bad_sources(clouds, write, tmp_path):
    with pytest.raises(FileNotFoundError, match="none of the datasets ModelNet10"):
        open_data("modelnet11")
    with pytest.raises(ValueError, match="has no class folders"):
        open_data(clouds() / "a")
    with pytest.raises(ValueError, match="has no training sets"):
        open_data(clouds("held", splits=["test"]))
    with pytest.raises(ValueError, match=r"no files of the kinds .* only '\.jpg'"):
        open_data(write("photos/a/0.jpg", "x").parent.parent)
    with pytest.raises(ValueError, match="save it as CSV"):
        open_data(write("book.xlsx", "x"))
    with pytest.raises(TypeError, match="got int"):
        open_data(3)
