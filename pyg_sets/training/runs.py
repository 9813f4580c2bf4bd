"""From files to a folder with a trained model, its scores and its pictures."""

import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback

from pyg_sets.datasets import Schema, Splits, open_data
from pyg_sets.models import SetModel, create_model, model_class
from pyg_sets.storage import MODEL_FILE, atomic_write, save
from pyg_sets.training.devices import is_first_process, pick_device, placement
from pyg_sets.training.evaluation import evaluate
from pyg_sets.training.fitting import default_augment, fit
from pyg_sets.training.folder import SCORES, SETTINGS, RunFolder
from pyg_sets.training.inference import report_skipped
from pyg_sets.training.pictures import run_pictures
from pyg_sets.training.recipe import Recipe

DEFAULT_MODELS = {"clouds": "pointnet2_lite", "bags": "attention_mil"}
DEMO_MINUTES = 0.5
# Up to this size, the balls of `pointnet2_lite` hold nearly every point of a cloud.
_READ_WHOLE = 1024

RECIPE_OPTIONS = {field.name for field in fields(Recipe)}
FIT_OPTIONS = set(inspect.signature(fit).parameters) - {"model", "train", "val", "checkpoint"}
_DATA = set(inspect.signature(open_data).parameters) - {"source", "seed"} | {"split_seed"}
IN_MEMORY = "<in memory>"


@dataclass(frozen=True)
class Run:
    """What :func:`train` made.

    Attributes:
        model: The model of the last step, on the CPU and in eval mode.
        folder: Where the model file, the scores and the pictures are.
        data: The splits that it was trained and scored on.
        scores: :func:`evaluate` of ``"val"`` and ``"test"``; of ``"train"`` if there is neither.
        history: A row for each epoch.
    """

    model: SetModel
    folder: Path
    data: Splits
    scores: dict[str, dict[str, Any]]
    history: list[dict[str, float]]


def train(
    data: Any = None,
    model: str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    model_options: Mapping[str, Any] | None = None,
    rotate: float | None = None,
    pictures: bool = True,
    **options: Any,
) -> Run:
    """Open ``data``, train a new model on it, score it, and write the run's folder.

    Args:
        data: What ``pyg_sets.datasets.open_data`` takes. ``None`` is half a minute's training on
            generated shapes.
        model: A name from ``pyg_sets.list_models()``. The default suits the data.
        out: The run's folder; by default a new one under ``runs/``.
        resume: Go on with the run in ``out``. What is not given again is as it was started.
        overwrite: Replace the run in ``out``.
        model_options: For ``pyg_sets.create_model``.
        rotate: Also turn training clouds about their upright axis, by up to this many degrees.
        pictures: Write pictures of the run.
        **options: Those of :class:`Recipe`, :func:`fit` and ``open_data``, whose ``seed`` is called
            ``split_seed`` here. ``seed`` is 0 by default, and also fixes the first weights.
    """
    if unknown := sorted(options.keys() - RECIPE_OPTIONS - FIT_OPTIONS - _DATA):
        raise TypeError(f"train has no option {unknown[0]!r}")
    folder = RunFolder(out, "-".join(filter(None, (data_stem(data), model))), resume, overwrite)
    given = dict(
        data=recorded(data), model=model, model_options=model_options, rotate=rotate, **options
    )
    settings = merged_settings(folder.settings(), {k: v for k, v in given.items() if v is not None})
    if data is None and settings.get("data") == IN_MEMORY:
        raise ValueError(f"the run in {folder.path} had its data in memory: pass that data again")
    Recipe(**picked(settings, RECIPE_OPTIONS))  # Mistakes show before the data is read.
    if "model" in settings:
        model_class(settings["model"])

    reading = picked(settings, _DATA)
    reading["seed"] = reading.pop("split_seed", 0)
    splits = open_data(settings.get("data") if data is None else data, **reading)
    if is_first_process():
        report_skipped(splits.skipped)
    name = settings.setdefault("model", default_model(splits))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings["seed"])
        network = model_for(splits.schema, name, **settings.get("model_options", {}))
    fitting = fit_options(settings, splits)
    return run_in(folder, network, splits, kept_settings(settings), pictures=pictures, **fitting)


def default_model(splits: Splits) -> str:
    """The model that :func:`train` takes unasked.

    Balls suit only scaled clouds of few dimensions. And they read a sample of a large cloud, which
    shows its shape but can miss a rare value of a feature.
    """
    schema, largest = splits.schema, splits.train.sizes.max() if splits.train else 0
    unsuited = schema.normalize == "none" or schema.pos_channels > 3
    sampled = schema.features and schema.task != "element" and largest > _READ_WHOLE
    flat = schema.kind == "clouds" and (unsuited or sampled)
    return "pointnet_vanilla" if flat else DEFAULT_MODELS[schema.kind]


def model_for(schema: Schema, name: str, **options: Any) -> SetModel:
    """A new model with the inputs, outputs and level that ``schema`` calls for."""
    if len(schema.class_names) == 1:
        raise ValueError(
            f"expected at least two classes to tell apart, got only {schema.class_names[0]!r}: "
            "check the class folders or the label column"
        )
    needed: dict[str, Any] = {
        "level": "element" if schema.task == "element" else "set",
        "condition_channels": schema.condition_channels,
    }
    if model_class(name).geometric:
        if not schema.pos_channels:
            raise ValueError(
                f"{name} needs coordinates, but the data has only features: name them with "
                f"--pos-columns, or take another model, such as {DEFAULT_MODELS['bags']}"
            )
        needed["pos_channels"] = schema.pos_channels
    if settled := sorted(options.keys() & {*needed, "name", "in_channels", "out_channels"}):
        raise ValueError(f"the data decides {settled[0]}: leave it out of the model's options")
    return create_model(name, schema.in_channels, schema.out_channels, **needed, **options)


def run_in(
    folder: RunFolder,
    model: SetModel,
    splits: Splits,
    settings: Mapping[str, Any],
    *,
    pictures: bool = True,
    **options: Any,
) -> Run:
    """Call :func:`fit` with ``options``, and write ``settings`` and all results to ``folder``."""
    device = pick_device(options.get("device", "auto"))
    placement(device, options.get("processes"))
    # Only once the checkpoint has been accepted may a resumed run's settings replace the old.
    record = LambdaCallback(on_train_start=lambda *_: folder.write_json(SETTINGS, settings))
    options["callbacks"] = [*options.get("callbacks", ()), record]
    with folder.claimed():
        if options.get("progress", True) and is_first_process():
            print(_introduction(folder, model, splits, device), file=sys.stderr)
        if not folder.checkpoint.exists():
            folder.write_json(SETTINGS, settings)
        options |= {"checkpoint": folder.checkpoint, "resume": folder.resume}
        history = fit(model, splits.train, splits.val, **options).history
        if is_first_process():
            save(model, folder.path / MODEL_FILE)
        scored = {name: part for name in ("val", "test") if (part := getattr(splits, name))}
        scored = scored or {"train": splits.train}
        scores = {name: evaluate(model.to(device), part) for name, part in scored.items()}
        model.cpu()
        if is_first_process():
            folder.write_json(SCORES, scores)
            folder.write_history(history)
        if is_first_process() and pictures:
            last = [*scored][-1]
            for name, figure in run_pictures(model, scored[last], scores[last], history):
                with atomic_write(folder.path / f"{name}.png") as temporary:
                    figure.savefig(temporary, format="png", dpi=130)
    return Run(model, folder.path, splits, scores, history)


def fit_options(settings: Mapping[str, Any], splits: Splits) -> dict[str, Any]:
    """The part of a run's settings that :func:`fit` takes."""
    fitting = picked(settings, RECIPE_OPTIONS | FIT_OPTIONS)
    if settings.get("rotate"):
        if fitting.get("augment", True) is not True or not splits.schema.pos_channels:
            raise ValueError("rotate adds to the default augmentation, and needs clouds")
        fitting["augment"] = default_augment(splits.train, settings["rotate"])
    return fitting


def kept_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What goes to ``run.json``: not the hardware, which may change, and no Python objects."""
    kept = picked(
        settings, settings.keys() - FIT_OPTIONS - {"schema", "force_reload"} | {"processes"}
    )
    if settings.get("augment") is False:
        kept["augment"] = False
    if precision := settings.get("trainer_options", {}).get("precision"):
        kept["trainer_options"] = {"precision": precision}
    return kept


def merged_settings(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What was ``given``, over what a resumed run had ``saved``."""
    if given.keys() & {"epochs", "minutes"}:
        saved = picked(saved, saved.keys() - {"epochs", "minutes"})
    settings = {"seed": 0, **saved, **given}
    if not settings.keys() & {"data", "epochs", "minutes"}:
        settings["minutes"] = DEMO_MINUTES
    return settings


def picked(settings: Mapping[str, Any], names: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in names}


def data_stem(data: Any) -> str:
    if data is None:
        return "generated"
    return Path(os.path.abspath(data)).stem if isinstance(data, str | os.PathLike) else "table"  # noqa: PTH100


def recorded(data: Any) -> str | None:
    """``data`` as a resumed run can find it from any working folder."""
    if not isinstance(data, str | os.PathLike):
        return None if data is None else IN_MEMORY
    path = Path(data).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(data)


def _introduction(folder: RunFolder, model: SetModel, splits: Splits, device: torch.device) -> str:
    schema = splits.schema
    parts = {name: getattr(splits, name) for name in ("train", "val", "test")}
    counts = ", ".join(f"{len(part):,} {name}" for name, part in parts.items() if part)
    outputs = {"regression": "targets", "element": "element classes"}.get(schema.task, "classes")
    verb = "Resuming" if folder.resume and folder.checkpoint.exists() else "Training"
    size = sum(parameter.numel() for parameter in model.parameters())
    return (
        f"{splits.name}: {counts} {schema.kind}; inputs: {schema.in_channels}, "
        f"{outputs}: {schema.out_channels}\n"
        f"{verb} {model.name} ({size:,} parameters) on {device}, in {folder.path}"
    )
