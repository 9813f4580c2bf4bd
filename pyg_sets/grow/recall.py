"""Stand-ins for old samples that are gone, made from the old model's head."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d
from torch_geometric.data import Data

from pyg_sets.grow.losses import masked_loss
from pyg_sets.models import SetModel
from pyg_sets.nn.dense import join

_STEPS = 100
_RATE = 0.03  # In units of the rows' root mean square.
_SMOOTHING = 0.2  # Or the rows move on until they are surer than any real sample.


def head_inputs(model: SetModel, data: Data) -> Tensor:
    """The rows that ``model.head`` turns into the logits of ``data``."""
    x, sets, condition = model.read(data)
    pooled, elements, *_ = model.encode(x, sets, condition)
    context = join(pooled, condition)
    return context if model.level == "set" else join(context[sets.batch], elements)


def recall(model: SetModel, rows: Tensor, classes: Tensor) -> Tensor:
    """Each of the :func:`head_inputs` ``rows``, moved until ``model`` gives it its class.

    New classes that train alone learn to win everywhere, even if the old logits are frozen. These
    rows show them where the old classes are. Where the head has batch norms, the rows together
    also take on the statistics of the old data, so ``classes`` should have all old classes. The
    rows hold only while the body stays as it is.

    >>> from pyg_sets import create_model
    >>> model = create_model("simple", 3, 4)
    >>> rows = head_inputs(model, Data(x=torch.randn(9, 3))).expand(2, -1)
    >>> model.eval().head(recall(model, rows, torch.tensor([3, 1]))).argmax(1)
    tensor([3, 1])
    """
    head: Any = copy.deepcopy(model.head).eval().requires_grad_(False)
    rows = rows.detach()
    scale, shift = rows.square().mean().sqrt(), torch.zeros_like(rows, requires_grad=True)
    optimizer = torch.optim.Adam([shift], _RATE)
    with torch.enable_grad():
        for _ in range(_STEPS):
            optimizer.zero_grad()
            x, loss = rows + scale * shift, rows.new_zeros(())
            for layer in head.layers:
                if isinstance(layer.norm, BatchNorm1d):
                    loss = loss + _mismatch(layer.linear(x), layer.norm)
                x = layer(x)
            (loss + masked_loss(x, classes, label_smoothing=_SMOOTHING)).backward()
            optimizer.step()
    return rows + scale * shift.detach()


def _mismatch(x: Tensor, norm: Any) -> Tensor:
    """How far the mean and spread of ``x`` are from those that ``norm`` saw, in its units."""
    x = (x - norm.running_mean) * (norm.running_var + norm.eps).rsqrt()
    spread = (x.var(0, correction=0) + norm.eps).sqrt()
    return (x.mean(0).square() + (spread - 1).square()).mean()
