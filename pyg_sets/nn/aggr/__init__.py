"""Pools, as PyG ``Aggregation``s. ``pyg_sets.nn`` exports them."""
