"""Lists and padded tensors to and from a PyG ``Batch``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from pyg_sets.data.layout import SetLayout, Sets

ELEMENT_KEYS = ("pos", "normal", "x")


def make_batch(sets: SetLayout, **attributes: Tensor | None) -> Batch:
    """A ``Batch`` of packed tensors that remembers its layout, so models need not read ``batch``.

    Each attribute has one row per element or one per set; ``None`` is left out.

    >>> make_batch(SetLayout.from_sizes([2, 1]), x=torch.zeros(3, 4), y=torch.tensor([0, 1]))[0]
    Data(x=[2, 4], y=[1])
    """
    if sets.order is not None:
        raise ValueError("a Batch keeps each set's rows together: use sets.sort and sets.grouped")
    tensors = {key: value for key, value in attributes.items() if value is not None}
    by_element, by_set = torch.from_numpy(sets.host_ptr), torch.arange(sets.num_sets + 1)
    slices = {}
    for key, value in tensors.items():
        if key not in ELEMENT_KEYS and len(value) == sets.num_sets:
            slices[key] = by_set
        elif len(value) == sets.num_elements:
            slices[key] = by_element
        else:
            raise ValueError(
                f"{key} has {len(value)} rows, but there are {sets.num_elements} elements in "
                f"{sets.num_sets} sets"
            )
    data = Batch(**tensors, batch=sets.batch, ptr=sets.ptr)
    # What `Batch.from_data_list` would record, without a `Data` per set: indexing needs it.
    data._num_graphs = sets.num_sets
    data._slice_dict = slices
    data._inc_dict = dict.fromkeys(slices)
    data._layout = sets
    return data


def element_features(data: Data) -> Tensor:
    """A model's input: ``pos``, ``normal`` and ``x`` side by side, whichever exist."""
    if not isinstance(data, Data):
        raise TypeError(
            f"expected a PyG Data or Batch, got {type(data).__name__}: "
            "pyg_sets.data.from_list and from_padded make one"
        )
    parts = {key: getattr(data, key, None) for key in ELEMENT_KEYS}
    found = {key: part for key, part in parts.items() if part is not None}
    if not found:
        raise ValueError(f"data needs pos, normal or x, but has only {sorted(data.keys())}")
    columns = [part.unsqueeze(1) if part.dim() == 1 else part for part in found.values()]
    if any(part.dim() != 2 or len(part) != len(columns[0]) for part in columns):
        shapes = ", ".join(f"{key} {list(part.shape)}" for key, part in found.items())
        raise ValueError(f"expected [elements, channels] with the same elements, got {shapes}")
    return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)


def from_list(sets: Sequence[Any], y: Any = None, *, key: str = "x") -> Batch:
    """Pack tensors or arrays of shape ``[elements, channels]`` as the attribute ``key``.

    One-dimensional sets count as one channel. Tensors and arrays keep their dtype.

    >>> from_list([torch.zeros(2, 3), torch.ones(1, 3)], y=[0, 1], key="pos").batch
    tensor([0, 0, 1])
    """
    if len(sets) == 0:
        raise ValueError("expected at least one set, got an empty list")
    parts = [_tensor(part) for part in sets]
    filled = [part for part in parts if part.shape != (0,)] or parts  # `[]` has no width.
    filled = [part.unsqueeze(1) if part.dim() == 1 else part for part in filled]
    for part in filled:
        if part.dim() == 0 or part.shape[1:] != filled[0].shape[1:]:
            raise ValueError(
                "every set must be [elements, channels] with the same channels, got "
                f"{list(filled[0].shape)} and {list(part.shape)}"
            )
    packed = torch.cat(filled)
    return _labelled(packed, [len(part) for part in parts], y, key)


def from_padded(
    padded: Any, y: Any = None, *, mask: Any = None, lengths: Any = None, key: str = "x"
) -> Batch:
    """Pack ``[sets, slots, channels]``, given a ``mask`` (true for elements) or ``lengths``.

    With neither, every slot is an element: values are never taken for padding.

    >>> from_padded(torch.zeros(2, 4, 3), lengths=[1, 3]).ptr
    tensor([0, 1, 4])
    """
    padded = _tensor(padded)
    if padded.dim() < 2:
        raise ValueError(f"expected [sets, slots, channels], got shape {list(padded.shape)}")
    padded = padded.unsqueeze(2) if padded.dim() == 2 else padded
    num_sets, slots = padded.shape[:2]
    if mask is not None and lengths is not None:
        raise ValueError("give mask or lengths, not both")
    if lengths is not None:
        sizes = SetLayout.from_sizes(lengths, padded.device).sizes
        if len(sizes) != num_sets or (sizes > slots).any():
            raise ValueError(
                f"expected {num_sets} lengths of at most {slots}, got {sizes.tolist()}"
            )
        mask = torch.arange(slots, device=padded.device) < sizes.unsqueeze(1)
    if mask is None:
        return _labelled(padded.flatten(0, 1), [slots] * num_sets, y, key)
    mask = _tensor(mask).to(padded.device)
    if mask.shape != (num_sets, slots):
        raise ValueError(f"mask must have shape {[num_sets, slots]}, got {list(mask.shape)}")
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"mask must be true or 1 for elements, else 0, got {mask.unique()}")
    mask = mask.bool()
    return _labelled(padded[mask], mask.sum(1).tolist(), y, key)


def to_list(
    x: Tensor | Data, batch: Sets = None, *, ptr: Tensor | None = None, size: int | None = None
) -> list[Tensor]:
    """One tensor per set, from packed rows or from the input features of a ``Batch``."""
    x, sets = _packed(x, batch, ptr, size)
    return list(sets.sort(x).split(sets.host_sizes.tolist())) if sets.num_sets else []


def to_padded(
    x: Tensor | Data,
    batch: Sets = None,
    *,
    ptr: Tensor | None = None,
    size: int | None = None,
    fill: float = 0,
) -> tuple[Tensor, Tensor]:
    """``[sets, largest size, channels]``, and the mask that is true for elements.

    >>> to_padded(torch.tensor([10, 20, 30]), torch.tensor([1, 1, 0]))[0].tolist()
    [[30, 0], [10, 20]]
    """
    x, sets = _packed(x, batch, ptr, size)
    owner = sets.grouped().batch
    slot = torch.arange(len(x), device=x.device) - sets.ptr[owner]
    padded = x.new_full((sets.num_sets, sets.max_size, *x.shape[1:]), fill)
    mask = torch.arange(sets.max_size, device=x.device) < sets.sizes.unsqueeze(1)
    return padded.index_put_((owner, slot), sets.sort(x)), mask


def _tensor(values: Any) -> Tensor:
    if isinstance(values, np.ndarray):  # It may be read-only, reversed or big-endian.
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    return torch.as_tensor(values)


def _labelled(packed: Tensor, sizes: list[int], y: Any, key: str) -> Batch:
    labels = None if y is None else _tensor(y).to(packed.device)
    return make_batch(SetLayout.from_sizes(sizes, packed.device), **{key: packed, "y": labels})


def _packed(
    x: Tensor | Data, batch: Sets, ptr: Tensor | None, size: int | None
) -> tuple[Tensor, SetLayout]:
    if isinstance(x, Tensor):
        return x, SetLayout.of(x, batch, ptr, size)
    if batch is not None or ptr is not None or size is not None:
        raise ValueError("a Data or Batch names its own sets: leave out batch, ptr and size")
    features = element_features(x)
    return features, SetLayout.from_data(x, features)
