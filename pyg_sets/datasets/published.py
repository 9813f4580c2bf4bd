"""ModelNet and ShapeNet Part, with the arguments of PyG's classes."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.transforms import Compose, SamplePoints

from pyg_sets.datasets import download
from pyg_sets.datasets.cache import digest
from pyg_sets.datasets.cloud import LABEL, Cloud
from pyg_sets.datasets.dataset import SetDataset
from pyg_sets.datasets.messages import listed
from pyg_sets.datasets.names import match
from pyg_sets.datasets.opening import Choices, Splits, split_store
from pyg_sets.datasets.options import Reading
from pyg_sets.datasets.releases import SHAPENET_PARTS
from pyg_sets.datasets.schema import Normalization, SplitRule
from pyg_sets.datasets.sources import Source, open_store

Transform = Callable[[Data], Data]
PathLike = str | os.PathLike[str]


class ModelNet(SetDataset):
    """ModelNet10 or ModelNet40 (Wu et al., CVPR 2015) as clouds in the unit ball.

    Each mesh is sampled once, into the cache under ``root/processed``. The data is taken from
    ``source`` if given, else from a folder or archive in ``root/raw`` or ``root``, else downloaded.

    Args:
        root: The folder for the download and the cache.
        name: ``"10"`` or ``"40"``.
        train: The training or the test split.
        transform: Applied to each cloud when it is read. PyG's ``SamplePoints``, alone or first in
            a ``Compose``, only sets ``num_points`` and ``normals``.
        pre_transform: Applied to each mesh (``pos``, ``face``, ``y``) before it is sampled.
        pre_filter: Given each mesh, says whether to keep it.
        force_reload: Rebuild the cache even though nothing has changed.
        source: A local archive or folder, or another URL. The releases
            ``modelnet40_ply_hdf5_2048`` and ``modelnet40_normal_resampled`` load too.
        num_points: Points per shape; a cloud with fewer is kept whole.
        normals: Whether shapes have ``normal``.
        normalize: ``"none"`` keeps the coordinates that the files or ``pre_transform`` gave.
        skip_bad: Go on without unreadable files; ``skipped`` then lists them.
    """

    urls: ClassVar[dict[str, str]] = {n: download.URLS[f"ModelNet{n}"] for n in ("10", "40")}

    def __init__(
        self,
        root: PathLike,
        name: str | int = "10",
        train: bool = True,
        transform: Transform | None = None,
        pre_transform: Transform | None = None,
        pre_filter: Callable[[Data], bool] | None = None,
        force_reload: bool = False,
        *,
        source: PathLike | None = None,
        num_points: int = 1024,
        normals: bool = False,
        normalize: Normalization = "set",
        skip_bad: bool = False,
    ) -> None:
        self.name = str(name)
        if self.name not in self.urls:
            raise ValueError(f"name must be '10' or '40', got {name!r}")
        steps = transform.transforms if isinstance(transform, Compose) else [transform]
        if steps and isinstance(steps[0], SamplePoints):
            num_points, normals = steps[0].num, normals or steps[0].include_normals
            transform = Compose(steps[1:]) if steps[1:] else None
        if num_points < 1:
            raise ValueError(f"num_points must be at least 1, got {num_points}")
        steps = pre_transform.transforms if isinstance(pre_transform, Compose) else [pre_transform]
        normals = normals or any(getattr(step, "include_normals", False) for step in steps)
        sampled = [step.num for step in steps if isinstance(step, SamplePoints)]
        num_points = sampled[-1] if sampled else num_points

        found = _source(f"ModelNet{self.name}", root, source, self.urls[self.name])
        reading = Reading(num_points=num_points, max_points=num_points, normals=normals)
        store = open_store(found, reading, force_reload, _edit(pre_transform, pre_filter))
        choices = Choices(SplitRule(test_fraction=0), normalize, normals, None, skip_bad)
        splits = split_store(found, store, reading, choices)
        _become(self, splits, ["train" if train else "test"], root, transform)

    def __repr__(self) -> str:
        return f"ModelNet{self.name}({len(self)})"


class ShapeNetPart(SetDataset):
    """ShapeNet Part (Yi et al., ACM TOG 2016): 16 categories of shapes, labelled by part.

    ``y`` has each point's part among all 50, and ``condition`` the shape's category, one-hot.
    ``parts`` has the part ids of each category, in the order of ``condition``, and ``y_mask`` is
    the same as a ``[16, 50]`` mask. Both releases load: with normals, and with ``.seg`` files.

    Args:
        categories: The names of the categories to keep. Ids and widths stay those of all 16.
        include_normals: Whether shapes have ``normal``, if the release has them.
        split: ``"train"``, ``"val"``, ``"trainval"`` or ``"test"``.

    The other arguments are those of :class:`ModelNet`.
    """

    url = download.URLS["ShapeNetPart"]
    parts = SHAPENET_PARTS

    def __init__(
        self,
        root: PathLike,
        categories: str | Sequence[str] | None = None,
        include_normals: bool = True,
        split: str = "trainval",
        transform: Transform | None = None,
        pre_transform: Transform | None = None,
        pre_filter: Callable[[Data], bool] | None = None,
        force_reload: bool = False,
        *,
        source: PathLike | None = None,
        normalize: Normalization = "set",
        skip_bad: bool = False,
    ) -> None:
        if split not in ("train", "val", "trainval", "test"):
            raise ValueError(f"split must be train, val, trainval or test, got {split!r}")
        known = list(self.parts)
        wanted = [categories] if isinstance(categories, str) else list(categories or known)
        if -1 in (places := match(wanted, known)):
            raise ValueError(f"categories must be among {listed(known, 16)}, got {listed(wanted)}")
        self.categories = [known[place] for place in places]

        found, reading = _source("ShapeNetPart", root, source, self.url), Reading()
        store = open_store(found, reading, force_reload, _edit(pre_transform, pre_filter))
        normals = None if include_normals else False
        choices = Choices(SplitRule(test_fraction=0), normalize, normals, None, skip_bad)
        splits = split_store(found, store, reading, choices)
        _become(self, splits, ["train", "val"] if split == "trainval" else [split], root, transform)
        self._ids = self._ids[np.isin(store.meta["conditions"], self.categories)[self._ids]]
        self.y_mask = torch.zeros(len(known), self.num_classes, dtype=torch.bool)
        for row, ids in zip(self.y_mask, self.parts.values(), strict=True):
            row[list(ids)] = True


def _source(name: str, root: PathLike, source: PathLike | None, url: str) -> Source:
    home = Path(root).expanduser()
    return Source(name, download.locate(name, home, source, url), home, name)


def _become(
    dataset: SetDataset, splits: Splits, names: list[str], root: PathLike, transform: Any
) -> None:
    parts = [part for name in names if (part := getattr(splits, name)) is not None]
    if not parts:
        raise ValueError(f"{splits.name} in {root} has no {' or '.join(names)} split")
    ids = np.concatenate([part._ids for part in parts])
    SetDataset.__init__(dataset, parts[0]._encoder, ids, transform)
    dataset.root, dataset.skipped = os.fspath(root), splits.skipped


def _edit(transform: Transform | None, keep: Callable[[Data], bool] | None) -> Any:
    """``pre_transform`` and ``pre_filter`` as one step of a build, and what identifies them."""
    if transform is None and keep is None:
        return None

    def edit(cloud: Cloud, class_id: int) -> Cloud | None:
        data = Data(pos=torch.tensor(cloud.pos).float())
        if cloud.face is not None:
            data.face = torch.tensor(cloud.face.T)
        if cloud.normal is not None:
            data.normal = torch.tensor(cloud.normal).float()
        per_element = LABEL in cloud.columns
        labels = cloud.columns[LABEL] if per_element else [class_id]
        data.y = torch.tensor(labels).long()
        if keep is not None and not keep(data):
            return None
        if transform is None:
            return cloud
        data = transform(data)
        arrays = {k: v.double().numpy() for k, v in data.items() if isinstance(v, torch.Tensor)}
        face = data.face.T.contiguous().numpy() if "face" in arrays else None
        x = arrays.get("x", arrays["pos"][:, :0])
        columns = {f"x{i + 1}": values for i, values in enumerate(x.reshape(len(x), -1).T)}
        columns |= {LABEL: arrays["y"]} if per_element else {}
        return Cloud(arrays["pos"], face, arrays.get("normal"), columns).checked()

    return edit, digest(_fingerprint(transform), _fingerprint(keep))


def _fingerprint(value: Any, depth: int = 8) -> Any:
    """JSON values that differ when a callable's code or settings do; a repr often hides those."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return [_fingerprint(item, depth - 1) for item in value] if depth > 0 else None
    parts: Any = getattr(value, "__dict__", None) if callable(value) else None
    if isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif hasattr(value, "co_code"):
        return _fingerprint((value.co_code, value.co_consts, value.co_names), depth)
    elif (code := getattr(value, "__code__", None)) is not None:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__.get(name) for name in code.co_names]
        parts = code, value.__defaults__, value.__kwdefaults__, cells, used
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
    return [text, _fingerprint(parts, depth) if isinstance(parts, dict | tuple) else None]
