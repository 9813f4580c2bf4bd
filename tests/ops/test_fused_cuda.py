"""The Triton kernel for linear + max."""

from tests.devices import needs_card, needs_triton, run_module


@needs_triton
def test_matches_its_twin_in_the_interpreter():
    run_module("tests.ops.triton_linear_max", "interpret", TRITON_INTERPRET="1")


@needs_triton
def test_compiles_once_for_all_sizes_on_sm_80_and_sm_90():
    run_module("tests.ops.triton_linear_max", "build", "80", "90", TRITON_INTERPRET="0")


@needs_card
def test_cuda_matches_its_twin():
    run_module("tests.ops.triton_linear_max", "cuda", TRITON_INTERPRET="0")
