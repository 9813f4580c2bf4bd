"""Sets as packed tensors: their layout, and conversions to and from a PyG ``Batch``."""

from pyg_sets.data.convert import (
    element_features,
    from_list,
    from_padded,
    make_batch,
    to_list,
    to_padded,
)
from pyg_sets.data.layout import SetLayout, Sets
from pyg_sets.data.nested import from_nested, nested_layouts

__all__ = [
    "SetLayout",
    "Sets",
    "element_features",
    "from_list",
    "from_nested",
    "from_padded",
    "make_batch",
    "nested_layouts",
    "to_list",
    "to_padded",
]
