"""Whether a model is still what its options build, which saving and growing rely on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

# These change no output in eval mode.
_PASSING = {"training", "momentum", "dropout", "p", "inplace", "radius_checked", "name"}
# The attributes of other classes may be state, such as a count of calls.
_KNOWN_PACKAGES = ("pyg_sets", "torch", "torch_geometric")


def unwrapped(model: nn.Module) -> nn.Module:
    """What ``torch.compile`` wrapped, or ``model``."""
    return getattr(model, "_orig_mod", model)


def check_same_layers(model: nn.Module, rebuilt: nn.Module) -> None:
    """Raise if ``model`` was changed by hand, in a layer or a setting such as a radius."""
    found, wanted = dict(_description(model)), dict(_description(rebuilt))
    layers = (name for name, _ in model.named_modules())
    for name in (*wanted, *filter(None, layers)):
        if found.get(name) != wanted.get(name):
            raise ValueError(
                f"{name} is {found.get(name)}, but the model's options give {wanted.get(name)}. "
                "Make the change in the constructor of a subclass, and register that"
            )


def _description(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The class of each layer, and its settings."""
    for path, module in model.named_modules(remove_duplicate=False):
        kind = type(module)
        if path:  # Training on several cards may swap one class of batch norm for another.
            yield path, "BatchNorm" if "BatchNorm" in kind.__name__ else kind.__name__
        if kind.__module__.partition(".")[0] in _KNOWN_PACKAGES:
            for name, value in vars(module).items():
                if name[0] != "_" and name not in _PASSING and (text := _setting(value)):
                    yield f"{path}.{name}".lstrip("."), text


def _setting(value: Any) -> str | None:
    """A number, a word, ``None`` or a list of those as text, whichever library's type it has."""
    if isinstance(value, np.generic | np.ndarray | Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, list | tuple):
        entries = [*map(_setting, value)]
        return None if None in entries else f"[{', '.join(map(str, entries))}]"
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value) if value is None or isinstance(value, int | str) else None
