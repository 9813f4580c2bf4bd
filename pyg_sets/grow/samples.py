"""Old samples in the shape that a grown model takes, and new ones in the old model's."""

import copy

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_sets.data import element_features
from pyg_sets.grow.record import drop, growth_of, spread


def pad_inputs(model: nn.Module, x: Tensor) -> Tensor:
    """Old inputs with zeros in the places of the new ones. Do it after any scaling.

    >>> from pyg_sets import extend
    >>> pad_inputs(extend(torch.nn.Linear(2, 3), inputs=1, at=1), torch.ones(2))
    tensor([1., 0., 1.])
    """
    growth = growth_of(model)
    return spread(x, growth.input_dim, growth.inputs, 0)


def old_inputs(model: nn.Module, x: Tensor) -> Tensor:
    """The inputs of a grown model without the new ones, as the old model takes them."""
    growth = growth_of(model)
    return drop(x, growth.input_dim, growth.inputs)


def pad_targets(model: nn.Module, y: Tensor) -> Tensor:
    """Old targets, with NaN along the last axis for the new outputs. Class ids stay as they are."""
    if not y.is_floating_point():
        return y
    places = range(y.size(-1), y.size(-1) + growth_of(model).outputs)
    return spread(y, -1, places, torch.nan)


def pad_sample(model: nn.Module, data: Data, like: Data) -> Data:
    """An old sample or batch that can share a batch with the new sample ``like``.

    ``like`` shows how the inputs are divided into ``pos``, ``normal`` and ``x``, and the shape
    of floating-point targets. Apply it last, so that the zeros are not scaled.

    >>> from pyg_sets import create_model, extend
    >>> model = extend(create_model("simple", 3, 2), inputs=3)
    >>> new = Data(pos=torch.rand(9, 3), normal=torch.rand(9, 3))
    >>> pad_sample(model, Data(pos=torch.rand(5, 3)), like=new)
    Data(pos=[5, 3], normal=[5, 3])
    """
    growth, x, wanted = growth_of(model), element_features(data), element_features(like).size(1)
    if x.size(1) + len(growth.inputs) != wanted:
        raise ValueError(
            f"the model gained {len(growth.inputs)} inputs, but data has {x.size(1)} and like has "
            f"{wanted}: expected an old sample and a new one"
        )
    x, padded = pad_inputs(model, x), copy.copy(data)
    for key in ("pos", "normal", "x"):
        part = getattr(like, key, None)
        if part is None:
            setattr(padded, key, None)
        else:
            width = part.shape[1:].numel()
            padded[key], x = x[:, :width].reshape(-1, *part.shape[1:]).to(part.dtype), x[:, width:]
    if isinstance(data.y, Tensor) and data.y.is_floating_point() and growth.outputs:
        if not isinstance(like.y, Tensor) or like.y.dim() == 0:
            raise ValueError("like needs targets y, to show their shape")
        y = pad_targets(model, data.y.reshape(-1, like.y.size(-1) - growth.outputs))
        padded.y = y if like.y.dim() > 1 else y.flatten()
    return padded
