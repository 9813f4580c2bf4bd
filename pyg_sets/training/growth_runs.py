"""From a model file and new data to a folder with the grown model, scored before and after."""

import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from pyg_sets import grow
from pyg_sets.datasets import Schema, Splits, open_data
from pyg_sets.models import SetModel
from pyg_sets.storage import MODEL_FILE, load
from pyg_sets.training import runs
from pyg_sets.training.devices import is_first_process, pick_device
from pyg_sets.training.folder import GROWTH, RunFolder
from pyg_sets.training.growth import grow_for, old_and_new_scores, remembering
from pyg_sets.training.inference import report_skipped, required_schema
from pyg_sets.training.recipe import Recipe
from pyg_sets.training.replay import Joined, few_samples

_POLICY = ("freeze", "head_only", "distill")
# A checkpoint does not know these, so a resumed run is held to them here.
_FIXED = ("old_model_checksum", "old_samples", "hidden", *_POLICY)
_READING = {
    *("skip_bad", "set_column", "header", "decimal", "label_column", "split_column", "root"),
    *("normals", "features", "ignore_columns", "categorical", "force_reload"),
}
# The others name columns of the new data, which the old need not have.
_OLD_READING = {"skip_bad", "decimal", "root", "force_reload"}


@dataclass(frozen=True)
class GrowthRun(runs.Run):
    """What :func:`train_grown` made.

    Attributes:
        report: The names of the new ``inputs`` and ``outputs``, and :func:`old_and_new_scores` of
            one ``split``, ``before`` and ``after`` training. ``score`` names what they measure.
    """

    report: dict[str, Any]


def train_grown(
    model: SetModel | str | os.PathLike[str],
    data: Any,
    *,
    old_data: Any = None,
    old_samples: int | None = None,
    hidden: int | None = None,
    freeze: bool | None = None,
    head_only: bool | None = None,
    distill: float | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    pictures: bool = True,
    **options: Any,
) -> GrowthRun:
    """Grow a model by what is new in ``data``, train it, score it, and write the run's folder.

    Args:
        model: A trained model, its file or its run's folder. It is left as it is.
        data: What ``pyg_sets.datasets.open_data`` takes. Classes and columns are matched by name.
        old_data: Data that the model knows, to train beside ``data`` and to score.
        old_samples: Train on only this many sets of each class of ``old_data``.
        hidden: Units to add to each hidden layer of the head.
        freeze: As in :func:`fit_grown`.
        head_only: As in :func:`fit_grown`.
        distill: As in :func:`fit_grown`.
        out: The run's folder; by default a new one under ``runs/``.
        resume: Go on with the run in ``out``. What is not given again is as it was started.
        overwrite: Replace the run in ``out``.
        pictures: Write pictures of the run.
        **options: As in :func:`train`, less what the model's own preprocessing settles.
    """
    allowed = runs.RECIPE_OPTIONS | runs.FIT_OPTIONS | _READING | {"rotate"}
    if unknown := sorted(options.keys() - allowed):
        raise TypeError(f"train_grown has no option {unknown[0]!r}")
    folder = RunFolder(out, f"{runs.data_stem(data)}-grown", resume, overwrite)
    old, source = _old_model(model, folder)
    given = {
        "grown_from": source,
        "old_model_checksum": _checksum(old),
        "data": runs.recorded(data),
        "old_data": runs.recorded(old_data),
        "old_samples": old_samples,
        "hidden": hidden,
        **dict(zip(_POLICY, (freeze, head_only, distill), strict=True)),
        **options,
    }
    given = {name: value for name, value in given.items() if value is not None}
    saved = folder.settings()
    for name in _FIXED:
        if saved and name in given and saved.get(name) != given[name]:
            raise ValueError(
                f"the run in {folder.path} has {name} {saved.get(name)}, not {given[name]}: resume "
                "it as it was started, or start a new run"
            )
    settings = runs.merged_settings(saved, given)
    Recipe(**runs.picked(settings, runs.RECIPE_OPTIONS))  # Mistakes show before data is read.
    if old_data is None and settings.get("old_data") == runs.IN_MEMORY:
        raise ValueError(f"the run in {folder.path} had old_data in memory: pass that data again")
    old_data = settings.get("old_data") if old_data is None else old_data
    known = required_schema(old)
    splits = _open(data, old_data, known, settings)

    schema = splits.schema
    if (schema.in_channels, schema.out_channels) == (old.in_channels, old.out_channels) and not (
        settings.get("hidden")
    ):
        raise ValueError(
            f"{splits.name} has no class, target or column that the model lacks: there is nothing "
            "to add. --hidden widens the model, --normals adds normals, and --label-column targets"
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings["seed"])
        # With the new classes masked, the grown model scores as the old one would.
        exact = schema.task != "regression"
        grown = grow_for(old, schema, hidden=settings.get("hidden", 0), exact=exact)
    names = schema.class_names or schema.target_names
    split = next(name for name in ("test", "val", "train") if getattr(splits, name))
    scored, device = getattr(splits, split), pick_device(settings.get("device", "auto"))
    report = {
        "inputs": [schema.feature_names[place] for place in schema.new_inputs(known)],
        "outputs": list(names[old.out_channels :]),
        "score": "accuracy" if exact else "rmse",
        "split": split,
        "before": old_and_new_scores(grown.to(device), scored),
    }
    grow.unmask(grown.cpu(), range(old.out_channels, grown.out_channels) if exact else ())

    fitting, policy = runs.fit_options(settings, splits), runs.picked(settings, _POLICY)
    assert splits.train is not None
    with remembering(grown, old, splits.train, fitting, **policy) as (train, fitting):
        kept, parts = runs.kept_settings(settings), replace(splits, train=train)
        run = runs.run_in(folder, grown, parts, kept, pictures=pictures, **fitting)
    report["after"] = old_and_new_scores(grown.to(device), scored)
    folder.write_json(GROWTH, report)
    return GrowthRun(grown.cpu(), run.folder, splits, run.scores, run.history, report)


def _old_model(model: Any, folder: RunFolder) -> tuple[SetModel, str | None]:
    if isinstance(model, SetModel):
        return model, None
    path = Path(model).resolve()
    if (folder.path / MODEL_FILE).resolve() in (path, path / MODEL_FILE):
        raise ValueError(f"{folder.path} holds the model that is to grow: choose another --out")
    return load(model), str(path)


def _checksum(model: SetModel) -> str:
    total = 0
    for values in model.parameters():
        total = zlib.crc32(values.detach().cpu().float().numpy().tobytes(), total)
    return f"{total:08x}"


def _open(data: Any, old_data: Any, schema: Schema, settings: dict[str, Any]) -> Splits:
    """Both sources as one. Old sets stay on the side of the split that they were on."""
    reading, count = runs.picked(settings, _READING), settings.get("old_samples")
    if old_data is None:
        if count is not None:
            raise ValueError("--old-samples picks from --old-data, which was not given")
        splits = open_data(data, schema=schema, grow=True, **reading)
    else:
        # Only the new data adds columns: those that the old training left out stay out.
        own = runs.picked(reading, _OLD_READING)
        old = open_data(old_data, schema=schema, grow=True, features=(), normals=False, **own)
        if count is not None and old.train is not None:
            old.train = few_samples(old.train, count, settings["seed"])
        splits = open_data(data, schema=old.schema, grow=True, **reading)
        splits.skipped += old.skipped
        for name in ("train", "val", "test"):
            if parts := [part for both in (splits, old) if (part := getattr(both, name))]:
                setattr(splits, name, Joined(splits.schema, parts))
    if is_first_process():
        report_skipped(splits.skipped)
    return splits
