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

__all__ = [
    "SetLayout",
    "Sets",
    "element_features",
    "from_list",
    "from_padded",
    "make_batch",
    "to_list",
    "to_padded",
]
