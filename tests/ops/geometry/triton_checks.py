"""Checks of the Triton kernels without a card, each run as ``python -m`` in a process of its own.

Triton chooses between its compiler and its interpreter when it is imported.
"""

import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from pyg_sets.ops import geometry
from pyg_sets.ops.cuda import neighbours, sample
from pyg_sets.ops.geometry import operators
from tests.ops.geometry import twins

# Bytes that a program may use without asking the driver for more.
SHARED_MEMORY = 48 * 1024


def use_triton_for_cpu_tensors():
    operators.backend = lambda device: "cuda"


def interpret():
    """Tiles of 4 make a few dozen points reach every level and loop."""
    sample.TILE = neighbours.TILE = neighbours.SLOTS = 4
    cases = [
        ("grid", 3, torch.float32, 0, [3, 0, 75]),
        ("grid", 2, torch.float64, 99, [0, 1, 21, 0]),
        ("strided", 5, torch.float32, 99, [9, 0, 14]),
        ("broken", 3, torch.float64, 0, [6, 1, 19]),
        ("broken", 3, torch.float32, 99, [6, 1, 11]),
        ("identical", 3, torch.float32, 0, [2, 2, 9]),
        ("grid", 3, torch.float32, 99, [7, 7, 7]),
        ("random", 3, torch.float32, 0, [0, 0]),
    ]
    for kind, dim, dtype, limit, sizes in cases:
        sample.SCAN_LIMIT = neighbours.SCAN_LIMIT = limit
        pos, sets = twins.cloud(kind, sizes, dim, dtype)
        centres, centre_sets = twins.cloud(kind, [1] * len(sizes), dim, dtype)
        features = torch.randint(2, (len(pos), 2)).to(dtype)
        samples = geometry.sample_sizes(sets, num_samples=6)
        for name, arguments in [
            ("canonical_order", (pos, sets, features)),
            ("farthest_points", (pos, sets, samples)),
            ("ball_neighbours", (pos, centres, sets, centre_sets, 0.75, 5)),
            ("nearest_neighbours", (pos, centres, sets, centre_sets, 5)),
        ]:
            result, expected = getattr(geometry, name)(*arguments), getattr(twins, name)(*arguments)
            torch.testing.assert_close(result, expected, msg=f"{name}, {kind}: {result} {expected}")


def compile_launches(capability):
    """From now on a launch only compiles, as the first on a card would, into the returned dict."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    built = {}

    def warm_up(kernel, grid, *args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        built[compiled.hash] = compiled

    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(warm_up, kernel, grid)
    return built


def build(capability):
    built = compile_launches(capability)
    for dtype in torch.float32, torch.float64, torch.float16, torch.bfloat16:
        for sizes, k in ([1], 1), ([16, 16], 16), ([5, 0, 1001], 70), ([20_000], 3):
            pos, sets = twins.cloud("random", sizes, 3, dtype)
            pos = torch.cat([pos[:k], pos])[min(k, len(pos)) :]  # Changes the alignment.
            geometry.canonical_order(pos, sets)
            geometry.farthest_points(pos, sets, geometry.sample_sizes(sets, num_samples=k))
            geometry.ball_neighbours(pos, pos, sets, sets, 0.1, k)
            geometry.nearest_neighbours(pos, pos, sets, sets, k)

    # Four searches, in float32 (to which halves are widened) and float64.
    assert len(built) == 8, [compiled.name for compiled in built.values()]
    for compiled in built.values():
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY
        assert "fma." not in compiled.asm["ptx"], "a fused multiply-add rounds unlike the CPU"


if __name__ == "__main__":
    torch.manual_seed(0)
    use_triton_for_cpu_tensors()
    if sys.argv[1] == "interpret":
        interpret()
    for capability in sys.argv[2:]:
        build(int(capability))
