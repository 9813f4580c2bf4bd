"""Triton kernels. Nothing here checks its arguments."""
