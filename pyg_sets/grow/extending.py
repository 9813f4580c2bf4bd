"""The one call that grows a network, and the choice of how."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn

from pyg_sets.architecture import unwrapped
from pyg_sets.grow.models import grow_model
from pyg_sets.grow.record import attach
from pyg_sets.grow.request import Hidden, Request
from pyg_sets.grow.side import SideNetworks
from pyg_sets.grow.stacks import Names, grow_stacks
from pyg_sets.models import SetModel

Module = TypeVar("Module", bound=nn.Module)


@overload
def extend(
    model: Module, inputs: int = 0, outputs: int = 0, *, example: None = None, **options: Any
) -> Module: ...
@overload
def extend(
    model: nn.Module, inputs: int = 0, outputs: int = 0, *, example: Any, **options: Any
) -> SideNetworks: ...
def extend(  # type: ignore[misc]
    model: nn.Module,
    inputs: int = 0,
    outputs: int = 0,
    *,
    at: int | Sequence[int] | None = None,
    hidden: Hidden = 0,
    kind: str | None = None,
    mass: float = 1e-3,
    exact: bool = False,
    input_layers: Names | Mapping[str, int] | None = None,
    output_layers: Names | None = None,
    example: Any = None,
    side_channels: int = 64,
    channel_dim: int = -1,
) -> nn.Module:
    r"""A copy of ``model`` with more inputs, outputs or width, whose old outputs are unchanged.

    A map :math:`y = Ax + b` becomes :math:`y = Ax + Bu + b` and :math:`v = Cx + Du + c`, with
    :math:`B = 0`. The copy has the class, device, dtype and mode of ``model``. What cannot grow
    exactly raises, and names the layer.

    Args:
        model: A model of this package; a linear layer, convolution, embedding, MLP or
            ``Sequential``; or any module, given its layers' names or an ``example``.
        inputs: How many input channels to add; for an embedding, how many tokens.
        outputs: How many outputs to add, after the old ones.
        at: The place of the first new input, or of each, among all inputs. By default, last.
        hidden: How many units to add to every hidden layer, or to each. Of this package's models
            the head widens. A mapping chooses by name: options such as ``"global_channels"`` for
            those models, and MLPs within any other module.
        kind: ``"softmax"``, ``"sigmoid"`` or ``"regression"``. By default ``"softmax"``, unless the
            model records a regression task or ends in a sigmoid.
        mass: The most probability that the new classes hold together, for any input.
        exact: Give the new classes the logit −∞ until :func:`unmask` switches them on.
        input_layers: The names of the layers that read the input. A mapping also gives the column
            at which each starts to read it, for layers that read more; one must end with it.
        output_layers: The names of the layers that write the outputs.
        example: An input of ``model``, or a tuple of its arguments. The result is then
            :class:`SideNetworks` around it, which is exact whatever ``model`` does inside.
        side_channels: The hidden width of the side networks.
        channel_dim: The axis of ``example`` that holds its channels.

    >>> from pyg_sets import create_model
    >>> from pyg_sets.data import from_list
    >>> old, x = create_model("simple", 3, 10), torch.randn(50, 4)
    >>> new = extend(old, inputs=1, outputs=2)
    >>> logits = new(from_list([x]))
    >>> torch.allclose(logits[:, :10], old(from_list([x[:, :3]])), atol=1e-6)
    True
    >>> bool(logits.softmax(1)[:, 10:].sum() <= 1e-3)
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    request = Request(inputs, outputs, at, kind, mass, exact)
    named = input_layers is not None or output_layers is not None
    # Tensors that are made in inference mode could not train.
    with torch.inference_mode(False), torch.no_grad():
        grown = copy.deepcopy(unwrapped(model))
        if example is not None:
            if named or hidden:
                raise ValueError(
                    "side networks leave the module as it is: give example=, or else hidden, "
                    "input_layers and output_layers"
                )
            grown = SideNetworks(grown, example, request, side_channels, channel_dim)
            growth = grown.growth()
        elif isinstance(grown, SetModel):
            if named:
                raise ValueError(
                    f"{type(grown).__name__} knows its own layers: drop input_layers and "
                    "output_layers"
                )
            grown, growth = grow_model(grown, request, hidden)
        else:
            growth = grow_stacks(grown, request, hidden, input_layers, output_layers)
    attach(grown, growth)
    return grown
