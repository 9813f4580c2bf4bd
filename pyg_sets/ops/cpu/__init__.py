"""Numba kernels. Nothing here checks its arguments."""
