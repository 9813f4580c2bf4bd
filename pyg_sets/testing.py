"""Assertions that a function treats its input as sets. Run them on your own layers.

Each takes ``function(x, batch, size)``, where ``batch`` gives the set of each row of ``x`` in any
order and ``size`` is the number of sets. ``level`` says whether the function returns one row per
``"set"`` or per ``"element"``. Put modules in eval mode first.

>>> from pyg_sets.ops import pool
>>> assert_set_function(lambda x, batch, size: pool(x, batch, size=size), channels=3)
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "assert_nan_shows",
    "assert_order_free",
    "assert_set_function",
    "assert_sets_independent",
    "random_sets",
]

SetFunction = Callable[[Tensor, Tensor, int], Tensor]


def random_sets(
    sizes: Sequence[int], channels: int, *, tied: bool = False, seed: int = 0, **like: Any
) -> tuple[Tensor, Tensor]:
    """``x`` in ±0.5 and its ``batch``. With ``tied``, on a coarse grid full of repeats.

    Further keywords, ``dtype`` and ``device``, describe ``x``.
    """
    x = torch.rand(sum(sizes), channels, generator=torch.Generator().manual_seed(seed)) - 0.5
    x = ((x * 8).round() / 8 if tied else x).to(**like)
    return x, torch.repeat_interleave(torch.tensor(sizes)).to(x.device)


def _assert_close(actual: Tensor, expected: Tensor, fault: str, tolerance: float) -> None:
    scale = float(expected.abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * scale, msg=lambda text: f"{fault}\n{text}"
    )


def _owners(batch: Tensor, size: int, level: str) -> Tensor:
    """The set that each row of the output belongs to."""
    if level not in ("set", "element"):
        raise ValueError(f"level must be 'set' or 'element', got {level!r}")
    return batch if level == "element" else torch.arange(size, device=batch.device)


@torch.no_grad()
def assert_order_free(
    function: SetFunction,
    x: Tensor,
    batch: Tensor,
    size: int,
    *,
    level: str = "set",
    tolerance: float = 1e-4,
) -> None:
    """A second run changes nothing, and shuffling the rows only shuffles outputs per element."""
    expected = function(x, batch, size)
    _assert_close(function(x, batch, size), expected, "two runs differ", tolerance)
    mixed = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).to(x.device)
    within = mixed[batch[mixed].argsort(stable=True)]
    for order, fault in ((within, "the order of a set's elements"), (mixed, "an unsorted batch")):
        moved = expected[order] if level == "element" else expected
        actual = function(x[order], batch[order], size)
        _assert_close(actual, moved, f"{fault} changes the output", tolerance)


@torch.no_grad()
def assert_sets_independent(
    function: SetFunction,
    x: Tensor,
    batch: Tensor,
    size: int,
    *,
    level: str = "set",
    tolerance: float = 1e-4,
) -> None:
    """Every set, empty ones too, has finite outputs that are the same when it comes alone."""
    together, owners = function(x, batch, size), _owners(batch, size, level)
    if len(together) != len(owners):
        raise AssertionError(f"expected {len(owners)} rows, one per {level}, got {len(together)}")
    if not together.isfinite().all():
        raise AssertionError("the output is not finite")
    apart = torch.empty_like(together)
    for index in range(size):
        own = batch == index
        apart[owners == index] = function(x[own], batch[own] * 0, 1)
    _assert_close(apart, together, "a set's output depends on the other sets", tolerance)


@torch.no_grad()
def assert_nan_shows(
    function: SetFunction,
    x: Tensor,
    batch: Tensor,
    size: int,
    *,
    level: str = "set",
    tolerance: float = 1e-4,
) -> None:
    """A NaN raises ``ValueError``, or shows in its own set's output and in no other's."""
    clean, owners = function(x, batch, size), _owners(batch, size, level)
    for row, column in ((0, 0), (len(x) // 2, -1), (len(x) - 1, 0)):
        spoiled = x.clone()
        spoiled[row, column] = torch.nan
        try:
            out = function(spoiled, batch, size)
        except ValueError:
            continue
        own = owners == batch[row]
        if not out[own].isnan().any():
            raise AssertionError(f"a NaN in row {row} does not show in its set's output")
        _assert_close(out[~own], clean[~own], "a NaN reaches another set", tolerance)


def assert_set_function(
    function: SetFunction,
    channels: int,
    *,
    level: str = "set",
    sizes: Sequence[int] = (150, 0, 1, 37, 2, 0),
    tolerance: float = 1e-4,
    **like: Any,
) -> None:
    """The three other assertions, on random sets of the given ``sizes`` and on sets full of ties.

    ``tolerance`` is relative to the largest output. ``dtype`` and ``device`` describe the input.
    """
    for tied in (False, True):
        x, batch = random_sets(sizes, channels, tied=tied, **like)
        for check in (assert_sets_independent, assert_order_free, assert_nan_shows):
            check(function, x, batch, len(sizes), level=level, tolerance=tolerance)
