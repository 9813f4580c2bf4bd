from torch import nn

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.nn import (
    Dense,
    FeaturePropagation,
    MultiScaleSetAbstraction,
    SetAbstraction,
    SharedMLP,
    SubtractContext,
    TNet,
)
from tests.contract.case import CHANNELS, Case


def pooled(reduce):
    return lambda layer, x, batch, size: layer.pool(x, SetLayout.of(x, batch, size=size), reduce)


def abstracted(layer, x, batch, size):
    centres = layer(x[:, 3:], x[:, :3], batch, size=size)
    return ops.pool(centres.x + centres.pos.sum(1, keepdim=True), centres.batch, "mean")


def down_and_up(layers, x, batch, size):
    sets = SetLayout.of(x, batch, size=size)
    centres = layers[0](x[:, 3:], x[:, :3], sets)
    return layers[1](*centres[:3], x, x[:, :3], sets)


def mlp(*widths):
    return SharedMLP([CHANNELS, *widths], norm="batch")


CASES = {
    "Dense": Case(lambda: Dense(CHANNELS, 7, norm="batch"), call=lambda f, x, batch, size: f(x)),
    "Dense-max": Case(lambda: Dense(CHANNELS, 40, norm="batch"), "set", pooled("max")),
    "Dense-sum": Case(lambda: Dense(CHANNELS, 7, act=None), "set", pooled("sum")),
    "SharedMLP": Case(lambda: mlp(8, 9), "set", pooled("max")),
    "SharedMLP-layer-norm": Case(
        lambda: SharedMLP([CHANNELS, 8, 9], norm="layer", act="gelu"), "set", pooled("max")
    ),
    "SubtractContext": Case(lambda: SubtractContext(CHANNELS, 7)),
    "SubtractContext-max": Case(
        lambda: SubtractContext(CHANNELS, 4, reduce="mean", act="tanh"), "set", pooled("max")
    ),
    "TNet": Case(lambda: TNet(CHANNELS, element_channels=[8, 16], head_channels=[8])),
    "SetAbstraction": Case(
        lambda: SetAbstraction(mlp(8, 9), ratio=0.5, r=0.3, k=6), "set", abstracted
    ),
    "SetAbstraction-nearest-own-network": Case(
        lambda: SetAbstraction(nn.Linear(CHANNELS, 9), num_samples=20, k=4), "set", abstracted
    ),
    "MultiScaleSetAbstraction": Case(
        lambda: MultiScaleSetAbstraction([mlp(8), mlp(6, 4)], ratio=0.5, r=[0.3, None], k=[6, 3]),
        "set",
        abstracted,
    ),
    "FeaturePropagation": Case(
        lambda: nn.ModuleList(
            [SetAbstraction(mlp(8), ratio=0.3, k=4), FeaturePropagation(nn.Linear(8 + CHANNELS, 6))]
        ),
        call=down_and_up,
    ),
}
