"""Carrying an optimiser's state over to a grown model."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from pyg_sets.architecture import unwrapped
from pyg_sets.grow.record import new_blocks, records, spread
from pyg_sets.ops.library import at_least_float32

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_FIRST_MOMENTS = ("momentum_buffer", "exp_avg", "grad_avg")
# The step count is shared with the old entries, so no bias correction would make up for zeros
# here: Adam's steps would reach 3 to 7 times the learning rate.
_SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "acc_delta", "sum")
# `WhitenedAdamW` makes these again when they are missing.
_REBUILT = ("gram", "whitener")


def carry_optimizer(optimizer: AnyOptimizer, model: nn.Module, old: nn.Module) -> AnyOptimizer:
    """An optimiser for ``model``, with the groups, settings and state of the one for ``old``.

    Old entries keep their state. New first moments start at 0, and new second moments at the mean
    of their tensor's old ones. A gained bias joins its weight's group, and side networks the first.
    ``optimizer`` is left as it is; a scheduler has to be made again.

    >>> from pyg_sets import extend
    >>> old = torch.nn.Linear(2, 3)
    >>> optimizer = torch.optim.Adam(old.parameters())
    >>> old(torch.ones(2)).sum().backward()
    >>> optimizer.step()
    >>> new = extend(old, outputs=1)
    >>> carry_optimizer(optimizer, new, old).state[new.bias]["exp_avg"]
    tensor([0.1000, 0.1000, 0.1000, 0.0000])
    """
    old, grown = unwrapped(old), unwrapped(model)
    blocks, sources = new_blocks(grown), _sources(old, grown)
    parameters = dict(grown.named_parameters())
    heirs = {id(source): name for name, source in sources.items()}
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if not held & heirs.keys():
        raise ValueError("the optimiser holds no parameter of old: pass the model that it trained")

    carried = copy.copy(optimizer)  # Without hooks, and without a scheduler's wrapper.
    carried.defaults = copy.deepcopy(optimizer.defaults)
    carried.param_groups, carried.state = [], defaultdict(dict)
    homes: dict[str, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
        carried.param_groups.append(own := {**settings, "params": []})
        for source in group["params"]:
            name = heirs.get(id(source), "")  # A parameter from outside the model stays as it is.
            heir = parameters.get(name, source)
            own["params"].append(heir)
            homes[name] = own
            for key, value in optimizer.state.get(source, {}).items():
                places = blocks[name] if heir.shape != source.shape else []
                if not (places and key in _REBUILT):
                    carried.state[heir][key] = _grown_state(key, value, places, optimizer)
    for name in filter(blocks.__contains__, parameters):
        weight = name.removesuffix("bias") + "weight"
        trained = any(n in sources and sources[n].requires_grad for n in (name, weight))
        # What trained before, but not here, belongs to another optimiser.
        if name not in homes and (weight in homes or not trained):
            home = homes.get(weight, carried.param_groups[0])
            home["params"].append(parameters[name])
            home.get("param_names", []).append(name)
    return carried


def _sources(old: nn.Module, grown: nn.Module) -> dict[str, nn.Parameter]:
    """The parameter of ``old`` that each of ``grown`` came from, if there is one."""
    blocks, found = new_blocks(grown), {}
    left = dict(old.named_parameters())
    wrappers = [(path, growth.prefix) for path, growth in records(grown).items() if growth.prefix]
    for name, parameter in grown.named_parameters():
        earlier = name
        for path, prefix in wrappers:
            if name.startswith(path):
                inside = name.startswith(path + prefix)
                earlier = path + name.removeprefix(path + prefix) if inside else ""
        if earlier not in left:
            continue
        found[name] = source = left.pop(earlier)
        places = blocks.get(name, [[]] * parameter.dim())
        before = [size - len(new) for size, new in zip(parameter.shape, places, strict=True)]
        if list(source.shape) not in (before, list(parameter.shape)):
            left[earlier] = source
    if left:
        raise ValueError(
            f"model did not come from old in one call of extend: {next(iter(left))!r} does not "
            "fit. Carry the optimiser over after each call"
        )
    return found


def _grown_state(key: str, value: Any, places: Sequence[Sequence[int]], optimizer: Any) -> Any:
    if not (places and isinstance(value, Tensor) and value.dim()):
        return copy.deepcopy(value)
    if key not in _FIRST_MOMENTS + _SECOND_MOMENTS:
        raise ValueError(
            f"cannot grow the state {key!r} of {type(optimizer).__name__}: make a new optimiser"
        )
    value = value.to_dense()
    start = at_least_float32(value).mean() if key in _SECOND_MOMENTS else 0.0
    for dim, new in enumerate(places):
        value = spread(value, dim, new, start)
    return value
