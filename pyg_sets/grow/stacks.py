"""Growing plain layers, MLPs and ``Sequential``s, alone or as named parts of a user's module."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch_geometric.nn as pyg
from torch import nn

from pyg_sets.grow.layers import DROPOUTS, EMBEDDINGS, Editor, acts_as, form_of
from pyg_sets.grow.masking import mask_outputs, masked_classes
from pyg_sets.grow.record import Growth
from pyg_sets.grow.request import Hidden, Request, Units, check_count, per_layer
from pyg_sets.nn import Dense, SharedMLP

Names = str | Sequence[str]

_ENDINGS = {"softmax": (nn.Softmax, nn.LogSoftmax), "sigmoid": (nn.Sigmoid, nn.LogSigmoid)}


def steps_of(module: Any) -> list[Any]:
    """The layers that ``module`` is known to run one after another, or else just itself."""
    if acts_as(module, nn.Sequential):
        parts = list(module)
    elif acts_as(module, SharedMLP):
        parts = list(module.layers)
    elif acts_as(module, Dense):
        parts = [module.linear, module.norm, module.act, _dropout(module.dropout)]
    elif acts_as(module, pyg.MLP):
        parts = []
        for i, linear in enumerate(module.lins):
            inner = [module.norms[i], module.act] if i < len(module.norms) else []
            parts += [linear, *inner, _dropout(module.dropout[i])]
    else:
        return [module]
    return [step for part in parts if part is not None for step in steps_of(part)]


class Stack:
    """A run of layers with at least one linear map among them."""

    def __init__(self, editor: Editor, module: nn.Module, option: str) -> None:
        self.editor, self.module, self.steps = editor, module, steps_of(module)
        self.maps = [i for i, step in enumerate(self.steps) if form_of(step)]
        if not self.maps:
            raise TypeError(
                f"extend cannot see the layers of {editor.describe(module)}: name those to grow "
                f"with {option}=, or pass example= to grow it by side networks"
            )
        self.first, self.last = self.steps[self.maps[0]], self.steps[self.maps[-1]]

    def add_inputs(self, places: Sequence[int]) -> None:
        width, dim = self.editor.widths(self.first)[0], self.editor.form(self.first).data_dim
        for step in self.steps[: self.maps[0]]:
            self.editor.pass_through(step, places, width, dim, raw=True)
        self.editor.add_inputs(self.first, places)

    def widen(self, units: Units) -> None:
        """New units read everything before them, and old units read them with zero weights."""
        editor = self.editor
        counts = per_layer(units, len(self.maps) - 1, editor.describe(self.module))
        for (start, stop), count in zip(pairwise(self.maps), counts, strict=True):
            if not check_count("hidden", count):
                continue
            writer, *between, reader = self.steps[start : stop + 1]
            width, dim = editor.widths(writer)[1], editor.form(writer).data_dim
            editor.add_units(writer, count)
            for step in between:
                if dim != -1 and acts_as(step, nn.Flatten) and step.start_dim == 1:
                    # A convolution's channels come first, so each becomes a run of columns.
                    area = editor.widths(reader)[0] // width
                    width, count, dim = width * area, count * area, -1
                else:
                    editor.pass_through(step, range(width, width + count), width, dim)
            if (editor.widths(reader)[0], editor.form(reader).data_dim) != (width, dim):
                editor.refuse(reader, f"does not read the channels of {editor.describe(writer)}")
            editor.add_inputs(reader, range(width, width + count))

    def kind(self) -> str:
        """What the outputs mean, where the call does not say."""
        if acts_as(self.steps[-1], *_ENDINGS["sigmoid"]):
            return "sigmoid"
        return "regression" if isinstance(self.last, EMBEDDINGS) else "softmax"

    def add_outputs(self, request: Request, kind: str) -> None:
        editor, layer = self.editor, self.last
        width, dim = editor.widths(layer)[1], editor.form(layer).data_dim
        places = range(width, width + request.outputs)
        after = [s for s in self.steps[self.maps[-1] + 1 :] if not acts_as(s, nn.Identity)]
        if after and acts_as(after[-1], *_ENDINGS.get(kind, ())):
            after.pop()
        # Dropout would turn the −∞ of a masked class into NaN.
        after = [step for step in after if request.exact or not acts_as(step, *DROPOUTS)]
        for step in after:
            editor.pass_through(step, places, width, dim)
        if after and (kind != "regression" or request.exact):
            reason = f"follows the last linear map, so new {kind} outputs cannot be held down"
            editor.refuse(after[0], f"{reason} (for plain numbers, pass kind='regression')")
        if after:  # Rows of zeros would get no gradient through a ReLU.
            editor.add_units(layer, request.outputs)
            return
        editor.add_outputs(layer, request, kind, masked_classes(layer))
        if request.exact:
            # A `Dense` reads its linear map's weights, and never calls it.
            owners = [
                m for m in self.module.modules() if isinstance(m, Dense) and m.linear is layer
            ]
            mask_outputs(layer, places, width + request.outputs, dim, *owners)


def grow_stacks(
    root: nn.Module,
    request: Request,
    hidden: Hidden,
    input_layers: Names | Mapping[str, int] | None,
    output_layers: Names | None,
) -> Growth:
    """Grow ``root`` in place."""
    editor, growth = Editor(root), Growth(request.kind or "softmax", outputs=request.outputs)
    if request.inputs:
        _add_inputs(editor, root, request, input_layers, growth)
    for name, units in (hidden if isinstance(hidden, Mapping) else {"": hidden}).items():
        if units:
            Stack(editor, _named(root, name), "hidden").widen(units)
    if request.outputs:
        for name in _names(output_layers):
            stack = Stack(editor, _named(root, name), "output_layers")
            growth.kind = request.kind or stack.kind()
            stack.add_outputs(request, growth.kind)
    for module in root.modules():
        if isinstance(module, pyg.MLP):
            widths = [linear.out_channels for linear in module.lins]
            module.channel_list = [module.lins[0].in_channels, *widths]
    growth.blocks = editor.blocks
    return growth


def _add_inputs(
    editor: Editor,
    root: nn.Module,
    request: Request,
    layers: Names | Mapping[str, int] | None,
    growth: Growth,
) -> None:
    starts = layers if isinstance(layers, Mapping) else dict.fromkeys(_names(layers), 0)
    stacks = {name: Stack(editor, _named(root, name), "input_layers") for name in _names([*starts])}
    widths = {
        name: editor.widths(stack.first)[0] - check_count("a start column", starts[name])
        for name, stack in stacks.items()
    }
    if min(widths.values()) < 1 or (len({*widths.values()}) > 1 and starts is not layers):
        raise ValueError(
            f"the input layers read different widths, {widths}: give the column at which each "
            "starts to read the input, as input_layers={name: column}"
        )
    places = request.places(min(widths.values()))
    for name, stack in stacks.items():
        if not isinstance(stack.first, EMBEDDINGS):
            growth.inputs, growth.input_dim = places, editor.form(stack.first).data_dim
        elif request.at is not None:
            raise ValueError("new tokens come last, so that old ids keep their meaning: drop at")
        stack.add_inputs([starts[name] + place for place in places])


def _names(names: Names | None) -> list[str]:
    if names is None or isinstance(names, str):
        return [names or ""]
    if not names:
        raise ValueError("expected the name of at least one layer, got none")
    return list(names)


def _named(root: nn.Module, name: str) -> nn.Module:
    modules = dict(root.named_modules(remove_duplicate=False))
    if name not in modules:
        maps = [repr(path) for path, module in modules.items() if form_of(module)]
        raise ValueError(
            f"{type(root).__name__} has no layer {name!r}; its linear maps are {', '.join(maps)}"
        )
    return modules[name]


def _dropout(rate: float) -> nn.Module | None:
    """A stand-in for dropout that is run as a function."""
    return nn.Dropout(rate) if rate else None
