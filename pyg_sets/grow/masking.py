"""The exact mode: new classes have the logit −∞ until they are switched on."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyg_sets.grow.record import runs
from pyg_sets.models import SetModel

MASK = "masked_outputs"


def masked_classes(model: nn.Module) -> list[int]:
    """The classes that are switched off."""
    return sorted({i for part in model.modules() for i in _masked(part)})


def unmask(model: nn.Module, classes: Iterable[int] | None = None) -> None:
    """Switch on the given masked classes, or all of them, in place.

    >>> from pyg_sets import extend
    >>> layer = extend(torch.nn.Linear(2, 3), outputs=2, exact=True)
    >>> unmask(layer, [3])
    >>> masked_classes(layer), layer(torch.ones(2)).isfinite().tolist()
    ([4], [True, True, True, True, False])
    """
    masked = masked_classes(model)
    chosen = set(masked if classes is None else map(int, classes))
    if unknown := sorted(chosen.difference(masked)):
        raise ValueError(f"the classes {unknown} are not masked: the masked ones are {masked}")
    for part in model.modules():
        if own := _masked(part):
            set_masked(part, [i for i in own if i not in chosen])


def set_masked(module: nn.Module, classes: Sequence[int]) -> None:
    if not isinstance(module, SetModel):
        mask = torch.zeros_like(getattr(module, MASK))
        mask[list(classes)] = True
        setattr(module, MASK, mask)
    elif classes:
        module.metadata["masked"] = runs(classes)
    else:
        module.metadata.pop("masked", None)


def layer_mask(layer: nn.Module) -> Tensor | None:
    return getattr(layer, MASK, None)


def mask_outputs(
    layer: nn.Module, classes: Iterable[int], width: int, dim: int, *callers: nn.Module
) -> None:
    """Mask ``classes`` on axis ``dim`` of the outputs of ``layer``, and of ``callers`` that use it.

    The mask is a buffer, so it moves and saves with the layer.
    """
    if layer_mask(layer) is None:
        device = next(layer.parameters()).device
        layer.register_buffer(MASK, torch.zeros(width, dtype=torch.bool, device=device))
        layer.register_state_dict_post_hook(_save_mask)
        for module in (layer, *callers):
            module.register_forward_hook(partial(_apply_mask, layer, dim))
    set_masked(layer, [*_masked(layer), *classes])


def _save_mask(layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    state[prefix + MASK] = getattr(layer, MASK)  # PyG's `Linear` leaves its buffers out.


def _apply_mask(layer: nn.Module, dim: int, _: nn.Module, __: Any, outputs: Tensor) -> Tensor:
    mask = getattr(layer, MASK).view(-1, *[1] * (-1 - dim))
    return outputs.masked_fill(mask, -torch.inf)


def _masked(module: nn.Module) -> list[int]:
    if isinstance(module, SetModel):
        return [i for run in module.metadata.get("masked", ()) for i in range(*run)]
    mask = layer_mask(module)
    return [] if mask is None else mask.nonzero().flatten().tolist()
