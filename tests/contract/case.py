"""How a layer takes part in the contract test. Each `cases_*.py` here lists some in `CASES`."""

from collections.abc import Callable
from dataclasses import dataclass

CHANNELS = 5


def call_on_sets(layer, x, batch, size):
    return layer(x, batch, size=size)


@dataclass
class Case:
    """`call(build(), x, batch, size)` maps `CHANNELS` columns to one row per set or element.

    `batch` may be a tensor in any order, or a `SetLayout`.
    """

    build: Callable
    level: str = "element"
    call: Callable = call_on_sets
