"""Small versions of the models, each as wide as a common number of parameters allows."""

from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from pyg_sets import create_model
from pyg_sets.data import SetLayout, to_padded
from pyg_sets.models import Encoding, SetModel
from pyg_sets.nn import Dense

PARAMETERS = 6000
HEADS = 2


class Recurrent(SetModel):
    """The baseline that depends on order: an LSTM reads the rows, and its last output is the pool.

    With ``level="element"`` the head also reads the output at each row.
    """

    def __init__(self, in_channels: int, out_channels: int, *, width: int, level: str) -> None:
        super().__init__(in_channels, out_channels, level)
        self.stem = Dense(in_channels, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.build_head(width, width, [width])

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        padded, real = to_padded(self.stem(x), sets)
        states = self.lstm(padded)[0][real]  # Padding comes last, so it reaches none of these.
        return Encoding(states[sets.ptr[1:] - 1], sets.unsort(states))


# The options that the study varies are spelled out, so that results outlive a change of default.
_PLAIN = {"reduce": "max", "act": "relu", "norm": None}
_STAGES = {"stages": 3, "sources": "previous", "residual": True}
SHAPES: dict[str, Callable[[int], dict[str, Any]]] = {
    "simple": lambda w: {"element_channels": [w] * 3} | _PLAIN,
    "context": lambda w: {"element_channels": [w] * 2} | _PLAIN | _STAGES,
    "deep_sets": lambda w: {"element_channels": [w] * 3, "dropout": 0.0},
    "relation": lambda w: {"pair_channels": [w] * 3} | _PLAIN | {"reduce": "mean"},
    "set_transformer": lambda w: {"width": w - w % HEADS, "heads": HEADS, "inducing_points": 8},
}
MODELS = (*SHAPES, "LSTM")


def parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def build(name: str, in_channels: int, out_channels: int, **options: Any) -> SetModel:
    """The model at the width that brings it nearest to ``PARAMETERS``."""
    width = _width(name, in_channels, out_channels, **options)
    return _at_width(name, in_channels, out_channels, width=width, **options)


def _at_width(name: str, *channels: int, width: int, **options: Any) -> SetModel:
    if name == "LSTM":
        return Recurrent(*channels, width=width, **options)
    return create_model(name, *channels, head_channels=[width], **SHAPES[name](width) | options)


@cache
def _width(name: str, *channels: int, **options: Any) -> int:
    excess: dict[int, int] = {}
    with torch.random.fork_rng(devices=[]):  # A run draws the same numbers when this is cached.
        for width in count(12):
            model = _at_width(name, *channels, width=width, **options)
            excess[width] = parameters(model) - PARAMETERS
            if excess[width] > 0:
                break
    return min(excess, key=lambda width: abs(excess[width]))
