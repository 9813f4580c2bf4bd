"""The record of where a module grew, which freezing and optimisers read afterwards."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor, nn

from pyg_sets.architecture import unwrapped
from pyg_sets.models import SetModel

_ATTRIBUTE = "_pyg_sets_growth"


@dataclass
class Growth:
    """What the last call of :func:`extend` added. A registered model saves it in its ``metadata``.

    Attributes:
        kind: What the outputs mean: ``"softmax"``, ``"sigmoid"`` or ``"regression"``.
        inputs: The places of the new inputs among all inputs.
        input_dim: The axis of the input that holds them.
        outputs: The number of new outputs. They come last.
        blocks: For each tensor that grew or is new, the new places along each of its axes.
        prefix: What a wrapper put before the names of the old tensors.
    """

    kind: str = "softmax"
    inputs: list[int] = field(default_factory=list)
    input_dim: int = -1
    outputs: int = 0
    blocks: dict[str, list[list[int]]] = field(default_factory=dict)
    prefix: str = ""


def growth_of(model: nn.Module) -> Growth:
    """The record of a module that :func:`extend` returned.

    >>> from pyg_sets import extend
    >>> growth_of(extend(torch.nn.Linear(2, 3), inputs=1, outputs=1)).blocks
    {'weight': [[3], [2]], 'bias': [[3]]}
    """
    return _required(model, _own(unwrapped(model)))


def records(model: nn.Module) -> dict[str, Growth]:
    """The records of ``model`` and of parts that grew on their own, by their tensors' prefix."""
    found = {f"{name}." if name else "": _own(part) for name, part in model.named_modules()}
    _required(model, next(filter(None, found.values()), None))
    return {prefix: growth for prefix, growth in found.items() if growth}


def new_blocks(model: nn.Module) -> dict[str, list[list[int]]]:
    """:attr:`Growth.blocks` of all of :func:`records`, by the names that ``model`` uses."""
    return {
        prefix + name: places
        for prefix, growth in records(model).items()
        for name, places in growth.blocks.items()
    }


def attach(model: nn.Module, growth: Growth) -> None:
    """Make ``growth`` the only record in ``model``: what grew earlier is old now."""
    for part in model.modules():
        vars(part).pop(_ATTRIBUTE, None)
        if isinstance(part, SetModel):
            part.metadata.pop("growth", None)
    if isinstance(model, SetModel):
        model.metadata["growth"] = asdict(growth)
    else:
        setattr(model, _ATTRIBUTE, asdict(growth))


def task_of(model: SetModel) -> str:
    """The task that training recorded; a model that it never saw counts as a classifier."""
    return model.metadata.get("schema", model.metadata).get("task", "classification")


def is_new(tensor: Tensor, places: Sequence[Sequence[int]]) -> Tensor:
    """Which entries of ``tensor`` lie in a new row or column: on the CPU, to be broadcast."""
    mask = torch.zeros([1] * tensor.dim(), dtype=torch.bool)
    for dim, new in enumerate(places):
        if new:
            along = torch.zeros(tensor.size(dim), dtype=torch.bool)
            along[list(new)] = True
            mask = mask | along.view([-1 if d == dim else 1 for d in range(tensor.dim())])
    return mask


def runs(places: Iterable[int]) -> list[list[int]]:
    """Rising places as ``[start, stop]`` pairs. Slices need no index tensor on the device.

    >>> runs([3, 4, 7])
    [[3, 5], [7, 8]]
    """
    found: list[list[int]] = []
    for place in places:
        if found and found[-1][1] == place:
            found[-1][1] += 1
        else:
            found.append([place, place + 1])
    return found


def spread(old: Tensor, dim: int, places: Sequence[int], new: Tensor | float) -> Tensor:
    """``old`` with ``new``, which broadcasts, at the given places of the result along ``dim``."""
    shape = list(old.shape)
    shape[dim] = len(places)
    block = new.to(old).expand(shape) if isinstance(new, Tensor) else old.new_full(shape, new)
    parts, taken, placed = [], 0, 0
    for start, stop in runs(places):
        parts += [old.narrow(dim, taken, start - placed - taken)]
        parts += [block.narrow(dim, placed, stop - start)]
        taken, placed = start - placed, placed + stop - start
    return torch.cat([*parts, old.narrow(dim, taken, old.size(dim) - taken)], dim)


def take(x: Tensor, dim: int, places: Iterable[int]) -> Tensor:
    """The slices of ``x`` at rising ``places`` along ``dim``."""
    parts = [x.narrow(dim, start, stop - start) for start, stop in runs(places)]
    return parts[0] if len(parts) == 1 else torch.cat([x.narrow(dim, 0, 0), *parts], dim)


def drop(x: Tensor, dim: int, places: Iterable[int]) -> Tensor:
    """Undo :func:`spread`."""
    return take(x, dim, sorted(set(range(x.size(dim))) - set(places)))


def _own(module: nn.Module) -> Growth | None:
    if isinstance(module, SetModel):
        values = module.metadata.get("growth")
    else:
        values = vars(module).get(_ATTRIBUTE)
    return None if values is None else Growth(**values)


def _required(model: nn.Module, growth: Growth | None) -> Growth:
    if growth is None:
        raise ValueError(
            f"this {type(model).__name__} has not grown: pass the module that extend returned, "
            "as the original stays as it was"
        )
    return growth
