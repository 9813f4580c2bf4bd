"""What every transform needs to know about its input."""

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from pyg_sets.data import SetLayout, make_batch

_STRUCTURE = ("batch", "ptr", "face", "edge_index", "edge_attr", "edge_weight", "num_nodes")
_PER_SET = ("condition", "category")


def positions(data: Data) -> tuple[Tensor, SetLayout]:
    """``data.pos`` and its division into sets."""
    pos = data.pos
    if pos is None:
        raise ValueError(f"this transform needs pos, but data has only {sorted(data.keys())}")
    if pos.dim() != 2 or not pos.is_floating_point():
        raise ValueError(
            f"pos must be floating point [points, dimensions], got {pos.dtype} {list(pos.shape)}"
        )
    return pos, SetLayout.from_data(data, pos)


def widest(x: Tensor) -> torch.dtype:
    """The most precise floating-point type of the device of ``x``."""
    return torch.float32 if x.device.type == "mps" else torch.float64


def per_element(data: Data, sets: SetLayout) -> dict[str, Tensor]:
    """The attributes with one row per element."""
    return {
        key: value
        for key, value in data.items()
        if isinstance(value, Tensor)
        and value.shape[:1] == (sets.num_elements,)
        and key not in _STRUCTURE + _PER_SET
        and (key in ("pos", "normal", "x") or sets.num_elements != sets.num_sets)
    }


def with_elements(data: Data, sets: SetLayout, elements: dict[str, Tensor]) -> Data:
    """``data`` with new elements, and without the faces and edges that joined the old ones."""
    kept = {key: value for key, value in data.items() if key not in _STRUCTURE} | elements
    if data.batch is None and not isinstance(data, Batch) and "ptr" not in data:
        return Data(**kept)
    rows = ((sets.num_sets,), (sets.num_elements,))
    packed = {k: v for k, v in kept.items() if isinstance(v, Tensor) and v.shape[:1] in rows}
    batch = make_batch(sets, **packed)
    for key in kept.keys() - packed.keys():
        batch[key] = kept[key]
    return batch
