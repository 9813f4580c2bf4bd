"""Activations on vectors, and their gradients.

A ``slope`` of 0 or more stands for a leaky ReLU, and ``TANH`` for tanh.
"""

import math
from typing import Any

from numba import njit

from pyg_sets.ops.cpu.simd import fma, full, where_positive
from pyg_sets.ops.cpu.simd_math import exp2, reciprocal

TANH = -1.0
_BITS = math.log2(math.e)

_inline = njit(forceinline=True, error_model="numpy")


@_inline
def sigmoid(x: Any, like: Any) -> Any:
    """``like`` is an array of the vector's dtype."""
    x, one = x * full(like, _BITS), full(like, 1)
    power = exp2(where_positive(x, full(like, 0) - x, x))
    return where_positive(x, one, power) * reciprocal(one + power)


@_inline
def tanh(x: Any, like: Any) -> Any:
    # Near 0 the sigmoid's form cancels, so a series takes over where it is right to rounding.
    square, series = x * x, full(like, 62 / 2835)
    for term in (-17 / 315, 2 / 15, -1 / 3, 1.0):
        series = fma(series, square, full(like, term))
    near = full(like, 0.1 if like.itemsize == 4 else 0.002) - square
    far = fma(sigmoid(x + x, like), full(like, 2), full(like, -1))
    return where_positive(near, x * series, far)


@_inline
def activated(x: Any, slope: float, like: Any) -> Any:
    if slope == TANH:
        return tanh(x, like)
    zero = full(like, 0)
    return where_positive(zero - x, zero if slope == 0 else x * full(like, slope), x)


@_inline
def before_activation(grad: Any, out: Any, slope: float, like: Any) -> Any:
    """The gradient before an activation whose output was ``out``."""
    if slope == TANH:
        return grad * (full(like, 1) - out * out)
    return where_positive(out, grad, grad * full(like, slope))
