"""Checks of the fused CUDA kernel, each run as ``python -m`` in its own process."""

import sys

import torch

from pyg_sets.data import SetLayout
from pyg_sets.ops import products
from pyg_sets.ops.affine import _triton_linear_max as fused
from pyg_sets.ops.cuda import linear_max as kernel
from tests.ops.geometry.triton_checks import SHARED_MEMORY, compile_launches

FLOAT, HALF, BRAIN = torch.float32, torch.float16, torch.bfloat16
# The dtypes of the rows and of the weights, without and with autocast.
PAIRS = (FLOAT, FLOAT), (FLOAT, HALF), (HALF, HALF), (FLOAT, BRAIN), (BRAIN, BRAIN)


def operands(sizes, depth, width, x_dtype=FLOAT, dtype=FLOAT, device="cpu"):
    """Small whole numbers: products are exact in every dtype, and full of ties."""
    x = torch.randint(-2, 3, (depth, sum(sizes)), device=device).T.to(x_dtype)
    weight = torch.randint(-1, 2, (width, depth), device=device).to(dtype)
    return x, torch.ones(depth, device=device), weight, SetLayout.from_sizes(sizes, device)


def compare(device, dtypes):
    kernel.PIECE = 16
    for sizes, depth, width in ([3, 0, 70, 1, 0], 35, 130), ([8, 8], 3, 5), ([0, 0], 2, 2):
        for pair in dtypes:
            x, centre, weight, sets = operands(sizes, depth, width, *pair, device)
            x[40:41, 1] = x[60:61, 0] = torch.nan
            x[:3, 0] = -torch.inf
            actual = fused(x, centre, weight, sets.ptr, sets.max_size)
            expected = products.affine_max(x, centre, weight, sets)
            torch.testing.assert_close(actual, expected, equal_nan=True, rtol=0, atol=0)
    torch.library.opcheck(fused, (x, centre, weight, sets.ptr, sets.max_size))


def build(capability):
    built = compile_launches(capability)
    for pair in PAIRS:
        for sizes, depth, width in ([1], 1, 1), ([16, 16], 64, 128), ([5, 0, 1001], 131, 1000):
            x, centre, weight, sets = operands(sizes, depth, width, *pair)
            fused(x, centre, weight, sets.ptr, sets.max_size)
    assert len(built) == len(PAIRS), "a change of size must not compile again"
    for compiled in built.values():
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "interpret":
        compare("cpu", PAIRS[:3])  # The interpreter has no bfloat16.
    if sys.argv[1] == "cuda":
        compare("cuda", PAIRS)
    for capability in sys.argv[2:]:
        build(int(capability))
