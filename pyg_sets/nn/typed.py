"""Sets whose elements are of several types, each with its own width."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn.inits import reset

from pyg_sets.data import SetLayout, element_features, make_batch
from pyg_sets.data.convert import ELEMENT_KEYS
from pyg_sets.ops.merge import merge_rows


class TypeEncoder(nn.Module):
    r"""Brings every type of element in a ``HeteroData`` to one width, as one ordinary set.

    .. math:: y_i = f_{\operatorname{type}(i)}(x_i)

    ``encoders`` maps each node type to a module, which reads that type's ``pos``, ``normal`` and
    ``x`` side by side; a lone ``x`` goes in as it is, so an ``Embedding`` can read ids. A set
    without some type gives it a tensor of no rows.

    The result is a ``Batch`` for any model or layer, with the input's ``y`` and ``condition``.
    Its ``element_type`` is the position of each row's type in ``encoders``, and
    ``out[result.element_type == k]`` has the rows of type ``k`` in the order that they came in.

    >>> data = HeteroData()
    >>> data["atom"].x, data["bond"].x = torch.randn(3, 9), torch.randn(2, 4)
    >>> mixed = TypeEncoder({"atom": nn.Linear(9, 16), "bond": nn.Linear(4, 16)})(data)
    >>> mixed.x.shape, mixed.element_type
    (torch.Size([5, 16]), tensor([0, 0, 0, 1, 1]))
    """

    def __init__(self, encoders: Mapping[str, nn.Module]) -> None:
        super().__init__()
        if not encoders:
            raise ValueError("expected an encoder for each type of element, got none")
        # A list, since a type may have a name that a `ModuleDict` refuses, such as "items".
        self.types = list(encoders)
        self.encoders = nn.ModuleList(encoders.values())

    def reset_parameters(self) -> None:
        reset(self.encoders)

    def forward(self, data: HeteroData) -> Batch:
        if not isinstance(data, HeteroData):
            raise TypeError(f"expected a HeteroData or a batch of them, got {type(data).__name__}")
        if set(data.node_types) != set(self.types):
            raise ValueError(
                f"expected elements of the types {self.types}, got {data.node_types}: each type "
                "needs an encoder, and in every set a tensor, if only one of no rows"
            )
        size = data.num_graphs if isinstance(data, Batch) else 1
        parts = [_elements(name, data[name], size) for name in self.types]
        rows = [encoder(x) for encoder, (x, _) in zip(self.encoders, parts, strict=True)]
        if any(part.dim() != 2 or part.size(1) != rows[0].size(-1) for part in rows):
            shapes = {name: list(part.shape) for name, part in zip(self.types, rows, strict=True)}
            raise ValueError(f"the encoders must give [elements, channels] of one width: {shapes}")

        batch = torch.cat([batch for _, batch in parts])
        sets = SetLayout.of(batch, batch, size=size)
        kinds = torch.cat([torch.full_like(batch, k) for k, (_, batch) in enumerate(parts)])
        mixed = make_batch(sets.grouped(), x=merge_rows(rows, sets))
        mixed.element_type = sets.sort(kinds)
        mixed.y, mixed.condition = getattr(data, "y", None), getattr(data, "condition", None)
        return mixed


def _elements(name: str, store: Any, size: int) -> tuple[Tensor, Tensor]:
    """One type's features, and the set of each of its rows."""
    found = {key: store[key] for key in ELEMENT_KEYS if key in store}
    if not found:
        raise ValueError(f"type {name!r} needs pos, normal or x, but has {sorted(store.keys())}")
    x = found["x"] if list(found) == ["x"] else element_features(Data(**found))
    if "ptr" in store and len(store.ptr) != size + 1:
        raise ValueError(
            f"only {len(store.ptr) - 1} of {size} sets have the type {name!r}, and PyG does not "
            "record which: give the others a tensor of no rows"
        )
    return x, SetLayout.of(x, store.get("batch"), size=size).batch
