"""Sets of sets, to any depth: words in sentences in documents.

An item is a ``Data`` whose ``x`` packs the innermost elements, and whose ``set_sizes`` lists one
tensor per level, the innermost first: the words in each sentence, then the sentences in the
document. Sizes, unlike indices, need no offset when PyG joins items, and they keep empty sets.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sets.data.convert import from_list
from pyg_sets.data.layout import SetLayout


def from_nested(
    items: Sequence[Any], y: Any = None, *, depth: int = 2, key: str = "x"
) -> list[Data]:
    """One ``Data`` per item, ready for PyG's ``DataLoader``.

    An item is ``depth`` levels of sets. An innermost set is what :func:`from_list` takes, and any
    other is a list of the sets in it. Any of them may be empty. ``y`` has one entry per item.

    >>> documents = [[torch.ones(2, 3), []], [torch.ones(1, 3)]]
    >>> from_nested(documents)[0].set_sizes
    [tensor([2, 0]), tensor([2])]
    """
    if depth < 1:
        raise ValueError(f"depth must be 1 or more, got {depth}")
    levels: list[list[int]] = []
    sets = list(items)
    for _ in range(depth - 1):
        levels.insert(0, [_size(outer, depth) for outer in sets])
        sets = [inner for outer in sets for inner in outer]
    if not sets:
        raise ValueError(f"found no set at depth {depth}, so the elements' width is unknown")
    packed = from_list(sets, key=key)
    sizes = [packed.ptr.diff().cpu(), *(torch.tensor(level, dtype=torch.int64) for level in levels)]
    labels = None if y is None else torch.as_tensor(y)
    if labels is not None and labels.shape[:1] != (len(items),):
        raise ValueError(
            f"y needs an entry for each of {len(items)} items, got {list(labels.shape)}"
        )

    # From the outermost level in: how many of a level's entries each item owns.
    counts = [1] * len(items)
    owned: list[Any] = []
    for level in reversed(sizes):
        owned.insert(0, level.split(counts))
        counts = [int(part.sum()) for part in owned[0]]
    return [
        Data(
            **{key: rows.clone()},
            set_sizes=[parts[k].to(rows.device, copy=True) for parts in owned],
            y=None if labels is None else labels[k : k + 1].clone(),
        )
        for k, rows in enumerate(packed[key].split(counts))
    ]


def _size(outer: Any, depth: int) -> int:
    try:
        return len(outer)
    except TypeError:
        raise ValueError(
            f"expected {depth} levels of sets, but found {outer!r} for a set"
        ) from None


def nested_layouts(set_sizes: Sequence[Tensor | SetLayout]) -> list[SetLayout]:
    """The checked layout of each level, from the ``set_sizes`` of a ``Data`` or ``Batch``.

    >>> nested_layouts([torch.tensor([2, 0, 1]), torch.tensor([2, 1])])
    [SetLayout(num_sets=3, num_elements=3), SetLayout(num_sets=2, num_elements=3)]
    """
    if not isinstance(set_sizes, Sequence) or not all(
        isinstance(level, Tensor | SetLayout) for level in set_sizes
    ):
        raise TypeError(f"set_sizes must be a list with a tensor per level, got {set_sizes!r}")
    layouts = [level if isinstance(level, SetLayout) else _read(level) for level in set_sizes]
    for level in range(1, len(layouts)):
        inner, outer = layouts[level - 1], layouts[level]
        if inner.num_sets != outer.num_elements:
            raise ValueError(
                f"set_sizes[{level}] adds up to {outer.num_elements}, but set_sizes[{level - 1}] "
                f"lists {inner.num_sets} sets: the innermost level comes first"
            )
    return layouts


@torch.compiler.disable
def _read(sizes: Tensor) -> SetLayout:
    return SetLayout.from_sizes(sizes, sizes.device)
