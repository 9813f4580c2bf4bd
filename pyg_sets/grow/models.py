"""Growing the package's models, through the input sites and the head that each declares."""

import copy
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch

from pyg_sets.architecture import check_same_layers
from pyg_sets.grow.layers import Editor
from pyg_sets.grow.masking import masked_classes, set_masked
from pyg_sets.grow.record import Growth, task_of
from pyg_sets.grow.request import Hidden, Request, Units, check_count, per_layer
from pyg_sets.grow.stacks import Stack
from pyg_sets.models import SetModel
from pyg_sets.nn import SharedMLP


def grow_model(model: SetModel, request: Request, hidden: Hidden) -> tuple[SetModel, Growth]:
    """The model built anew at the larger size, with the tensors of ``model``, which is used up."""
    editor, masked = Editor(model), masked_classes(model)
    earlier = model.metadata.get("growth", {}).get("kind", "softmax")
    kind = request.kind or ("regression" if task_of(model) == "regression" else earlier)
    places = request.places(model.in_channels, first=model.pos_channels)
    grown = _build(model, request, hidden)

    if places:
        _add_inputs(editor, model, places)
    wanted = dict(grown.named_modules())
    for name, mlp in model.named_modules():
        target = wanted.get(name)
        if isinstance(mlp, SharedMLP) and isinstance(target, SharedMLP):
            units = [new - old for new, old in zip(_hidden(target), _hidden(mlp), strict=True)]
            Stack(editor, mlp, "hidden").widen(units)
    if request.outputs:
        editor.add_outputs(model.head[-1].linear, request, kind, masked)
    _hand_over(model, grown)

    grown.name, grown.metadata = model.name, model.metadata
    if request.exact:
        set_masked(grown, [*masked, *range(model.out_channels, grown.out_channels)])
    if "schema" in grown.metadata:
        _grow_schema(grown.metadata["schema"], places, request.outputs)
    return grown, Growth(kind, places, -1, request.outputs, editor.blocks)


def _hidden(mlp: SharedMLP) -> list[int]:
    return [mlp[i].linear.out_features for i in range(len(mlp) - 1)]


def _build(model: SetModel, request: Request, hidden: Hidden) -> SetModel:
    options = copy.deepcopy(getattr(model, "options", {}))
    if not {"in_channels", "out_channels"} <= options.keys():
        raise TypeError(
            f"{type(model).__name__} cannot be built at another size: its constructor needs the "
            "arguments in_channels and out_channels"
        )
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        rebuilt = type(model)(**copy.deepcopy(options))
    try:
        check_same_layers(model, rebuilt)
    except ValueError as error:
        raise ValueError(f"cannot grow exactly: {error}") from None
    options["in_channels"] += request.inputs
    options["out_channels"] += request.outputs
    for name, units in (
        hidden if isinstance(hidden, Mapping) else {"head_channels": hidden}
    ).items():
        if not units:
            continue
        widths = _hidden(model.head) if name == "head_channels" else options.get(name)
        if name not in options or not name.endswith("_channels") or not isinstance(widths, list):
            known = [
                k for k, v in options.items() if k.endswith("_channels") and isinstance(v, list)
            ]
            raise ValueError(f"{type(model).__name__} has no widths {name!r}: choose from {known}")
        options[name] = _added(widths, units, name)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return type(model)(**options)


def _added(widths: Any, units: Units, name: str) -> Any:
    if not isinstance(widths, list):
        return widths + check_count("hidden", units)
    counts = per_layer(units, len(widths), name)
    return [_added(width, more, name) for width, more in zip(widths, counts, strict=True)]


def _add_inputs(editor: Editor, model: SetModel, places: Sequence[int]) -> None:
    columns: dict[torch.nn.Module, list[int]] = {}
    # A map of pairs reads the input twice, and its first new columns push the others along.
    for linear, start, first in sorted(model.input_sites(), key=lambda site: site.start):
        own = columns.setdefault(linear, [])
        own += [len(own) + start + place - first for place in places]
    for layer, own in columns.items():
        editor.add_inputs(layer, own)


def _hand_over(model: SetModel, grown: SetModel) -> None:
    """Give ``grown`` the tensors and modes of ``model``, or name the layer that was left behind."""
    tensors, wanted = model.state_dict(), grown.state_dict()
    for name in sorted({*tensors, *wanted}):
        have, need = (list(t[name].shape) if name in t else None for t in (tensors, wanted))
        if have != need:
            raise ValueError(
                f"cannot grow exactly: {name!r} would need the shape {need}, not {have}. Only "
                "input sites, the head's outputs and the inner layers of an MLP can grow"
            )
    weight = model.head[-1].linear.weight
    grown.to(weight.device, weight.dtype).load_state_dict(tensors, assign=True)
    modules, parameters = dict(model.named_modules()), dict(model.named_parameters())
    for name, module in grown.named_modules():
        module.training = modules.get(name, model).training
    for name, parameter in grown.named_parameters():
        parameter.requires_grad_(parameters[name].requires_grad)


def _grow_schema(schema: dict[str, Any], places: Sequence[int], outputs: int) -> None:
    """Keep a saved schema true: new outputs get plain names, and files may lack new inputs."""
    first = schema["pos_channels"] + 3 * schema["normals"]
    features = schema["features"]
    normals = list(range(first, first + 3))
    if first and features and not schema["normals"] and list(places[:3]) == normals:
        schema["normals"], first, places = True, first + 3, places[3:]
        schema["optional_columns"].append("nx")
    if places and places[0] < first:
        raise ValueError(
            f"the model's first {first} inputs are positions and normals, so new ones cannot "
            f"take the places {list(places)}"
        )
    for place in places:
        column = _fresh("input", place, [feature["column"] for feature in features])
        features.insert(
            place - first, {"column": column, "category": None, "mean": 0.0, "std": 1.0}
        )
        schema["optional_columns"].append(column)
    for _ in range(outputs):
        if schema["task"] == "regression":
            name = _fresh("target", len(schema["targets"]), schema["label_columns"])
            schema["targets"].append({"name": name, "mean": 0.0, "std": 1.0})
            schema["label_columns"].append(name)
            continue
        names = schema["class_names"]
        for possible in schema["condition_classes"]:
            possible.append(len(names))
        names.append(_fresh("class", len(names), names))


def _fresh(stem: str, number: int, taken: Sequence[str]) -> str:
    return next(name for i in count(number) if (name := f"{stem}_{i}") not in taken)
