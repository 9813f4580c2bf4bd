"""Neural networks on sets, on PyTorch Geometric."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyg_sets.grow import extend
    from pyg_sets.models import create_model, list_models
    from pyg_sets.storage import load, save

__version__ = "0.1.0"
__all__ = ["create_model", "extend", "list_models", "load", "save"]

# Everything loads on first use, so that the command can answer without importing torch.
_HOMES = {
    "create_model": "models",
    "extend": "grow",
    "list_models": "models",
    "load": "storage",
    "save": "storage",
}
_MODULES = (
    "capture",
    "data",
    "datasets",
    "export",
    "grow",
    "models",
    "nn",
    "ops",
    "testing",
    "training",
    "transforms",
    "viz",
)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"pyg_sets.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"pyg_sets.{name}")
    raise AttributeError(f"module 'pyg_sets' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
