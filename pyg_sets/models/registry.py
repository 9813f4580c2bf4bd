"""Models by name."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from pyg_sets.models.base import SetModel

Model = TypeVar("Model", bound=type[SetModel])

_MODELS: dict[str, tuple[type[SetModel], dict[str, Any]]] = {}


def register_model(name: str, **preset: Any) -> Callable[[Model], Model]:
    """A class decorator that makes a model, with ``preset`` as its defaults, reachable by name."""

    def register(cls: Model) -> Model:
        taken = _MODELS.get(name, (cls,))[0]
        # A notebook may define the same class again.
        if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"the name {name!r} belongs to {taken.__name__}")
        _MODELS[name] = cls, preset
        cls.name = cls.name or name
        return cls

    return register


def list_models() -> list[str]:
    """The names that :func:`create_model` takes."""
    return sorted(_MODELS)


def model_class(name: str) -> type[SetModel]:
    """The class that a name stands for."""
    if name not in _MODELS:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join(list_models())}")
    return _MODELS[name][0]


def create_model(name: str, in_channels: int, out_channels: int, **options: Any) -> SetModel:
    """Build a model by name. ``in_channels`` counts ``pos``, ``normal`` and ``x`` together.

    >>> from pyg_sets.data import from_list
    >>> model = create_model("pointnet_vanilla", 3, 10)
    >>> model(from_list([torch.randn(50, 3), torch.randn(7, 3)], key="pos")).shape
    torch.Size([2, 10])
    """
    cls = model_class(name)
    parameters = inspect.signature(cls).parameters
    known, open_ended = [*parameters][2:], any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not open_ended and (unknown := sorted(set(options) - set(known))):
        raise ValueError(f"{name} has no option {unknown[0]!r}: it takes {', '.join(known)}")
    model = cls(in_channels, out_channels, **{**_MODELS[name][1], **options})
    model.name = name
    return model
