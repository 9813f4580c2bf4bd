"""Attention within and between sets. ``pyg_sets.nn`` exports the layers."""
