"""The layouts of published datasets that are not one folder per class."""

import io
import json
import math
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from pyg_sets.datasets import limits
from pyg_sets.datasets.cloud import LABEL, Cloud
from pyg_sets.datasets.files import Files
from pyg_sets.datasets.layouts import Item, Layout, folder_layout, load_cloud
from pyg_sets.datasets.names import SPLITS
from pyg_sets.datasets.options import Reading
from pyg_sets.datasets.readers.columns import damaged, optional
from pyg_sets.datasets.readers.text import decode

SHAPENET_CATEGORIES = {
    "02691156": ("Airplane", 4),
    "02773838": ("Bag", 2),
    "02954340": ("Cap", 2),
    "02958343": ("Car", 4),
    "03001627": ("Chair", 4),
    "03261776": ("Earphone", 3),
    "03467517": ("Guitar", 3),
    "03624134": ("Knife", 2),
    "03636649": ("Lamp", 4),
    "03642806": ("Laptop", 2),
    "03790512": ("Motorbike", 6),
    "03797390": ("Mug", 2),
    "03948459": ("Pistol", 3),
    "04099429": ("Rocket", 3),
    "04225987": ("Skateboard", 3),
    "04379243": ("Table", 3),
}
"""The name and number of parts of each category, by its folder."""

_SAMPLED = {"task": "classification", "up_axis": 1}
_PART_NAMES = [f"{name}/{i + 1}" for name, n in SHAPENET_CATEGORIES.values() for i in range(n)]
SHAPENET_PARTS = {
    name: tuple(i for i, part in enumerate(_PART_NAMES) if part.startswith(f"{name}/"))
    for name, _ in SHAPENET_CATEGORIES.values()
}
"""The ids, among all 50, of each category's parts."""


def layout_of(files: Files, reading: Reading, release: str | None = None) -> Layout:
    """The sets of a folder or archive. ``release`` picks ``"10"`` or ``"40"`` where it has both."""
    shallow = [name for name in files.names if name.count("/") <= 2]
    for name in shallow:
        if name.endswith("synsetoffset2category.txt"):
            return _shapenet(files, name.removesuffix("synsetoffset2category.txt"), reading)
    if packs := [name for name in shallow if re.search(r"ply_data_(train|test)\w*\.h5$", name)]:
        text = _text(files, packs[0][: packs[0].rfind("/") + 1] + "shape_names.txt")
        classes = list(filter(None, map(str.strip, text.splitlines())))
        return Layout(_hdf5_items(files, packs, classes), dict(_SAMPLED), [], 1024, classes)
    for size in [release] if release else ["40", "10"]:
        for name in shallow:
            if name.endswith(f"modelnet{size}_train.txt"):
                return _resampled(files, name.removesuffix("train.txt"), reading)
    return folder_layout(files, reading)


def _text(files: Files, name: str) -> str:
    if name not in files.names:
        raise ValueError(f"lacks {name}, which belongs to this dataset")
    return decode(files.read(name))


def _resampled(files: Files, prefix: str, reading: Reading) -> Layout:
    """``modelnet40_normal_resampled``: ``class/class_0001.txt``, and a list for each split."""
    folder, present, items = prefix[: prefix.rfind("/") + 1], set(files.names), []
    for split in ("train", "test"):
        for shape in sorted(_text(files, f"{prefix}{split}.txt").split()):
            label = shape.rpartition("_")[0]
            name = f"{folder}{label}/{shape}.txt"
            problem = None if name in present else f"is in {prefix}{split}.txt, but missing"
            items.append(
                Item(name, partial(load_cloud, files, name, reading), label, split, None, problem)
            )
    return Layout(items, dict(_SAMPLED), [], 1024)


def _hdf5_items(files: Files, packs: list[str], classes: list[str]) -> Iterator[Item]:
    """``modelnet40_ply_hdf5_2048``: arrays of many shapes, and ``shape_names.txt``."""
    for name in packs:
        split = "train" if "ply_data_train" in name else "test"
        try:
            pos, labels, normals = _hdf5_arrays(files.read(name), len(classes))
        except ValueError as error:
            yield Item(name, lambda: Cloud(np.empty((0, 3))), problem=str(error))
            continue
        for i, label in enumerate(labels):
            normal = None if normals is None else normals[i].astype(np.float64)
            cloud = Cloud(pos[i].astype(np.float64), None, normal)
            yield Item(f"{name}[{i}]", cloud.checked, classes[label], split)


def _hdf5_arrays(raw: bytes, num_classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    h5py = optional("h5py", "HDF5 files")
    with damaged("an HDF5 file of ModelNet40"), h5py.File(io.BytesIO(raw)) as file:
        stored = {key: file[key] for key in ("data", "label", "normal") if key in file}
        for key, array in stored.items():
            limits.check(
                math.prod(array.shape) * array.dtype.itemsize, limits.MAX_FILE_BYTES, "bytes"
            )
            if array.external or array.is_virtual or array.file != file:
                raise ValueError(f"{key} refers to another file")
        pos, labels = stored["data"][()], stored["label"][()].ravel().astype(np.float64)
        normals = stored["normal"][()] if "normal" in stored else None
    shapes = {pos.shape, pos.shape if normals is None else normals.shape}
    if len(shapes) > 1 or pos.ndim != 3 or pos.shape[::2] != (len(labels), 3):
        raise ValueError(f"expected {len(labels)} shapes of [points, 3], got {sorted(shapes)}")
    if not np.isin(labels, np.arange(num_classes)).all():
        raise ValueError(f"has labels outside the {num_classes} classes of shape_names.txt")
    return pos, labels.astype(np.int64), normals


def _shapenet(files: Files, folder: str, reading: Reading) -> Layout:
    """Either release of ShapeNet Part: ``points/*.pts`` with ``.seg`` files, or seven columns."""
    present, items = set(files.names), []
    for split in SPLITS:
        listing = f"{folder}train_test_split/shuffled_{split}_file_list.json"
        text = _text(files, listing)
        with damaged(f"ShapeNet Part: see {listing}"):
            shapes = sorted({tuple(entry.split("/")[-2:]) for entry in json.loads(text)})
            categories = [SHAPENET_CATEGORIES[synset][0] for synset, _ in shapes]
        for (synset, shape), category in zip(shapes, categories, strict=True):
            name, labels = f"{folder}{synset}/{shape}.txt", None
            if name not in present:
                name = f"{folder}{synset}/points/{shape}.pts"
                labels = f"{folder}{synset}/points_label/{shape}.seg"
            missing = [file for file in (name, labels) if file and file not in present]
            load = partial(_shapenet_cloud, files, name, labels, category)
            problem = f"{missing[0]} is missing" if missing else None
            items.append(Item(name, load, category, split, category, problem))
    schema = {
        "task": "element",
        "up_axis": 1,
        "class_names": _PART_NAMES,
        "condition_names": list(SHAPENET_PARTS),
        "condition_classes": list(SHAPENET_PARTS.values()),
        "label_columns": ["7"],
    }
    return Layout(items, schema)


def _shapenet_cloud(files: Files, name: str, labels: str | None, category: str) -> Cloud:
    cloud = load_cloud(files, name, Reading(label_columns=("7",)), labels)
    if LABEL not in cloud.columns:
        raise ValueError("expected 7 columns: position, normal and part")
    parts = SHAPENET_PARTS[category]
    shift = parts[0] - 1 if labels else 0  # A .seg file counts from 1 in each category.
    ids = cloud.columns[LABEL] + shift
    if not (known := np.isin(ids, parts)).all():
        raise ValueError(
            f"has the part {ids[~known][0] - shift:g}, but those of {category} run from "
            f"{parts[0] - shift} to {parts[-1] - shift}"
        )
    cloud.columns[LABEL] = ids
    return cloud
