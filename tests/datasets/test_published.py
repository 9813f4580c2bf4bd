import json
import shutil

import h5py
import numpy as np
import pytest
import torch
import torch_geometric.datasets
import torch_geometric.transforms as T
from torch_geometric.loader import DataLoader

from pyg_sets import create_model, list_models
from pyg_sets.datasets import (
    BadFilesError,
    ModelNet,
    ShapeNetPart,
    download,
    open_data,
    open_inputs,
)

CLASSES = [f"shape_{letter}" for letter in "abcdefghij"]
URLS = dict(download.URLS)


@pytest.fixture
def meshes(write, box, tmp_path):
    for i, label in enumerate(CLASSES):
        for j, split in enumerate(["train", "train", "test"]):
            write(f"source/ModelNet10/{label}/{split}/{label}_{j}.off", box(1, i + 1, j + 1))
    write("source/__MACOSX/ModelNet10/._shape_a", "litter")
    return tmp_path / "source"


def test_the_addresses_are_pygs():
    theirs = torch_geometric.datasets
    assert list(URLS.values()) == [*theirs.ModelNet.urls.values(), theirs.ShapeNet.url]


def test_downloads_once(meshes, server, tmp_path):
    shutil.make_archive(tmp_path / "site/ModelNet10", "zip", meshes)
    ModelNet.urls["10"] = download.URLS["ModelNet10"] = f"{server.url}/ModelNet10.zip"
    root = tmp_path / "root" / "ModelNet10"
    (root / "unrelated").mkdir(parents=True)
    train, test = ModelNet(root), ModelNet(str(root), "10", False)
    assert (repr(train), repr(test)) == ("ModelNet10(20)", "ModelNet10(10)")
    assert train.class_names == tuple(CLASSES) and train.num_classes == 10
    assert test[3].pos.shape == (1024, 3) and test[3].y.tolist() == [3]
    assert torch.equal(test[3].pos, test[3].pos)
    assert torch.equal(open_data("modelnet10", root=root.parent).test[3].pos, test[3].pos)
    assert server.asked == ["/ModelNet10.zip"]


def test_folders_archives_and_other_addresses_agree(meshes, server, tmp_path):
    archive = shutil.make_archive(tmp_path / "site/mirror", "zip", meshes)
    shutil.copytree(meshes / "ModelNet10", tmp_path / "pyg" / "raw")
    expected = ModelNet(tmp_path / "pyg")[7].pos
    for source in (meshes, archive, f"{server.url}/mirror.zip"):
        assert torch.equal(ModelNet(tmp_path / "root", source=source)[7].pos, expected)
    assert torch.equal(ModelNet(meshes / "ModelNet10")[7].pos, expected)
    assert torch.equal(open_data(f"{server.url}/mirror.zip").train[7].pos, expected)


@pytest.mark.parametrize(
    ("path", "cause"), [("gone.zip", "404"), ("page.zip", "not a zip"), ("short.zip", "2 of 1,000")]
)
def test_a_dead_link_says_what_to_do(server, write, tmp_path, path, cause):
    write("site/page.zip", "<html>Moved</html>")
    ModelNet.urls["10"] = f"{server.url}/{path}"
    with pytest.raises(OSError, match=f"{cause}.*Save the archive as .*another URL"):
        ModelNet(tmp_path / "root")
    assert not [p for p in (tmp_path / "root/raw").iterdir() if p.suffix != ".lock"]


def test_modelnet40_on_a_modelnet10_folder(meshes):
    with pytest.raises(ValueError, match="has 10 classes, but ModelNet40 has 40"):
        ModelNet(meshes / "ModelNet10", "40")


def test_pygs_own_modelnet_feeds_every_model(write, tmp_path, monkeypatch):
    theirs = torch_geometric.datasets.ModelNet
    monkeypatch.setattr(theirs, "download", lambda self: pytest.fail("it would download"))
    corners, faces = "0 0 0\n1 0 0\n0 2 0\n0 0 3\n", "3 0 1 2\n3 0 1 3\n3 0 2 3\n3 1 2 3\n"
    for label in theirs.raw_file_names.fget(None):
        for split in ("train", "test"):
            write(f"pyg/raw/{label}/{split}/{label}_1.off", f"OFF\n4 4 0\n{corners}{faces}")
    dataset = theirs(str(tmp_path / "pyg"), "10", True, T.SamplePoints(64), T.NormalizeScale())
    batch = next(iter(DataLoader(dataset, batch_size=2)))
    for name in list_models():
        logits = create_model(name, 3, 10).eval()(batch)
        assert logits.shape == (2, 10) and logits.isfinite().all(), name


def test_pygs_usual_recipes(meshes, tmp_path):
    def load(**options):
        return ModelNet(tmp_path / "root", source=meshes, **options)

    sample = T.SamplePoints(64, include_normals=True)
    for options in ({"transform": sample}, {"pre_transform": sample}):
        item = load(**options)[0]
        assert item.pos.shape == item.normal.shape == (64, 3)
    usual = load(pre_transform=T.NormalizeScale(), transform=T.Compose([sample, T.Center()]))
    assert torch.equal(usual[0].pos, usual[0].pos)
    assert load(pre_filter=lambda data: data.y == 4).labels.tolist() == [4, 4]
    assert load(pre_filter=lambda data: data.y == 5).labels.tolist() == [5, 5]

    def flattened(axis):
        return lambda data: data.update({"pos": data.pos.index_fill(1, torch.tensor(axis), 0)})

    for axis in (0, 1):
        assert load(pre_transform=flattened(axis))[0].pos.any(0).tolist().index(False) == axis


def test_hdf5_release(write, tmp_path):
    folder = write("modelnet40_ply_hdf5_2048/shape_names.txt", "\n".join(CLASSES)).parent
    pos = np.random.default_rng(0).normal(size=(10, 2048, 3)).astype("f4")
    for name in ("train0", "train1", "test0"):
        with h5py.File(folder / f"ply_data_{name}.h5", "w") as file:
            file["data"], file["label"] = pos, np.arange(10, dtype="u1")[::-1, None]
    data = open_data(folder)
    assert (len(data.train), len(data.test), set(data.test.sizes)) == (20, 10, {1024})
    assert data.schema.class_names[data.test[0].y] == CLASSES[-1]
    assert torch.equal(open_inputs(write("one.npy", pos[0]), data.schema)[0].pos, data.test[0].pos)
    assert len(ModelNet(tmp_path / "root", source=folder, num_points=2048)[0].pos) == 2048
    write(folder / "shape_names.txt", "\r\n".join(["night stand", *CLASSES[1:]]))
    test = open_data(folder).test
    assert test.class_names[test.labels[-1]] == "night stand"
    write("modelnet40_ply_hdf5_2048/ply_data_test1.h5", "cut off")
    with h5py.File(folder / "ply_data_test2.h5", "w") as file:
        file["data"], file["label"] = pos[:1], [0.5]
    with pytest.raises(BadFilesError, match=r"test1\.h5: is damaged.*\n.*test2\.h5: has labels"):
        open_data(folder)


def test_resampled_release(write, tmp_path):
    classes = [*CLASSES, *(f"other{i}" for i in range(30))]
    rows = "".join(f"{i},{i * i},0.5,0,0.6,0.8\n" for i in range(12))
    for number, split in enumerate(["train", "test"]):
        for label in classes:
            write(f"release/{label}/{label}_000{number}.txt", rows)
        for size in (10, 40):
            shapes = [f"{label}_000{number}" for label in classes[:size]]
            write(f"release/modelnet{size}_{split}.txt", "\n".join(shapes))
    data = open_data(tmp_path / "release")
    assert (len(data.train), data.schema.out_channels, data.schema.in_channels) == (40, 40, 6)
    ten = ModelNet(tmp_path / "root", "10", source=tmp_path / "release", num_points=8)
    assert (
        ten.class_names == tuple(CLASSES) and ten[0].pos.shape == (8, 3) and "normal" not in ten[0]
    )


@pytest.fixture(params=["seg", "normal"])
def shapenet(request, write):
    pos = np.random.default_rng(0).normal(size=(4, 3))
    for split in ("train", "val", "test"):
        for synset, first in (("02691156", 0), ("03797390", 36)):
            parts = np.array([0, 1, 1, 0])
            if request.param == "seg":
                write(f"parts/{synset}/points/{split}.pts", pos)
                write(f"parts/{synset}/points_label/{split}.seg", parts + 1)
            else:
                rows = np.column_stack([pos, np.eye(3)[parts], parts + first])
                write(f"parts/{synset}/{split}.txt", rows)
        shapes = [f"shape_data/{synset}/{split}" for synset in ("03797390", "02691156")]
        write(f"parts/train_test_split/shuffled_{split}_file_list.json", json.dumps(shapes))
    return write("parts/synsetoffset2category.txt", "Airplane\t02691156\nMug\t03797390\n").parent


def test_shapenet_part(shapenet, tmp_path):
    both = ShapeNetPart(tmp_path / "root", source=shapenet)
    assert len(both) == 4 and both.num_classes == 50 and both.schema.condition_channels == 16
    assert {
        k: list(v) for k, v in both.parts.items()
    } == torch_geometric.datasets.ShapeNet.seg_classes
    batch = both.batch([0, 1])
    assert batch.y.tolist() == [0, 1, 1, 0, 36, 37, 37, 36]
    assert batch.condition.argmax(1).tolist() == [0, 11]
    assert both.y_mask[11].nonzero().flatten().tolist() == [36, 37]
    assert ("normal" in batch) == both.names[0].endswith(".txt")

    (mug,) = ShapeNetPart(shapenet, "mug", False, "test")
    assert mug.y.tolist() == [36, 37, 37, 36] and "normal" not in mug
    alone = open_inputs(both.names[1], both.schema)[0]
    assert torch.equal(alone.pos, both[1].pos) and torch.equal(alone.condition, both[1].condition)
    moved = shutil.copy(both.names[1], tmp_path)
    assert torch.equal(open_inputs(moved, both.schema, condition="Mug")[0].condition, mug.condition)
    with pytest.raises(BadFilesError, match="needs its category"):
        open_inputs(moved, both.schema)


def test_shapenet_part_refuses_other_data(meshes, tmp_path):
    with pytest.raises(ValueError, match="is not ShapeNet Part"):
        ShapeNetPart(tmp_path / "root", source=meshes)


def test_real_meshes(shared_data, tmp_path):
    data = ModelNet(tmp_path, source=shared_data / "ModelNet10", train=False)
    assert data.labels.bincount().tolist() == [10] * 10 and data.class_names[6] == "night_stand"
    radii = data.batch(range(100)).pos.view(100, 1024, 3).norm(dim=2).amax(1)
    torch.testing.assert_close(radii, torch.ones(100))


def test_real_parts(shared_data, tmp_path):
    data = ShapeNetPart(tmp_path, source=shared_data / "ShapeNetPart", split="test")
    batch = data.batch(range(411))
    assert len(data) == 411 and batch.condition.any(0).all()
    assert data.y_mask[batch.condition.argmax(1)[batch.batch], batch.y].all()
