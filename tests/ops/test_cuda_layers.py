"""The Triton kernels for a linear map and a norm, with and without a maximum."""

import pytest
import torch

from pyg_sets.ops import linear, linear_max, pool
from tests.devices import needs_card, needs_triton, run_module
from tests.ops import test_dense

LARGE = [
    ((32,) * 3000, 64, 128, "norm max mask"),
    ((70_000, 3, 0, 900), 128, 256, "norm max"),
    ((1024,) * 40, 259, 96, "norm"),
    ((64,) * 2000, 3, 64, "norm mask lookup"),
]


@pytest.fixture
def checks():
    return pytest.importorskip("tests.ops.triton_layers")


@needs_triton
def test_match_their_twins_in_the_interpreter():
    run_module("tests.ops.triton_layers", "interpret", TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.parametrize(
    "target", ["80 float32", "86 float32", "90 float32", "80 float16", "90 bfloat16"]
)
def test_compile_once_for_all_sizes(target):
    run_module("tests.ops.triton_layers", "build", *target.split(), TRITON_INTERPRET="0")


@needs_card
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("first", range(4))
def test_cuda_matches_its_twins(checks, first, dtype):
    for case in checks.CASES[first::4]:
        checks.compare(*case, dtype, "cuda")


@needs_card
@pytest.mark.parametrize("case", LARGE, ids=lambda case: case[3])
def test_cuda_matches_its_twins_on_many_rows(checks, case):
    checks.compare(*case, torch.float32, "cuda")


@needs_card
def test_cuda_winners_and_operators(checks):
    checks.compare_winners("cuda")
    checks.compare_unusual_norms("cuda")
    checks.check_operators("cuda")


@needs_card
@pytest.mark.parametrize("kind", ["far from zero", "cancelling"])
@pytest.mark.parametrize("pooled", [False, True])
def test_cuda_keeps_the_digits_of_float32(kind, pooled):
    modules = test_dense.layer(16, 48, momentum=1.0)
    x, batch = test_dense.hard_inputs(kind, modules).cuda(), torch.arange(40000).cuda() // 10000
    weight, norm = modules.cuda()[0].weight, modules[1]
    ours = linear_max(x, weight, None, batch, norm=norm) if pooled else linear(x, weight, norm=norm)
    variance, exact = norm.running_var.double(), norm.double()(x.double() @ weight.double().T)
    exact = pool(exact, batch) if pooled else exact
    assert (ours - exact).abs().max() <= 2e-3 * exact.abs().max()
    torch.testing.assert_close(variance, norm.running_var, rtol=1e-3, atol=0)
