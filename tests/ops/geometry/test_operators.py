"""The searches as operators: compilers, devices, threads and processes."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

from pyg_sets.data.layout import SetLayout
from pyg_sets.ops import geometry
from pyg_sets.ops.geometry import operators
from tests.devices import needs_card, needs_triton, run_module
from tests.ops.geometry import twins


def tables(pos, sets, random_start=False):
    """What a model asks for."""
    pos = pos[geometry.canonical_order(pos, sets, pos)]
    samples = geometry.sample_sizes(sets, 0.25)
    centres = pos[geometry.farthest_points(pos, sets, samples, random_start)]
    balls = geometry.ball_neighbours(pos, centres, sets, samples, 0.3, 40)
    nearest = geometry.nearest_neighbours(pos, centres, sets, samples, 40)
    return centres, *balls, *nearest, geometry.interpolate(centres, centres, pos, samples, sets)


def edges(pos, batch):
    return geometry.radius_graph(pos, 0.2, batch), geometry.knn(pos, pos, 3, batch, batch)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def test_opcheck():
    pos, sets = twins.cloud("strided", [5, 0, 9])
    ptr, rows = sets.ptr, torch.arange(14)
    table = geometry.nearest_neighbours(pos, pos, sets, sets, 3)
    for operator, arguments in [
        (operators.canonical_rows, (pos, pos, ptr, 0)),
        (operators.farthest_rows, (pos, ptr, torch.tensor([0, 2, 2, 5]), rows[:3], 5, 9)),
        (operators.neighbour_rows, (pos, pos, ptr, ptr, 3, 0.5, 9)),
        (operators.neighbour_rows, (pos, pos, ptr, ptr, 3, None, 9)),
        (operators.edge_rows, (*table, rows, rows, False, True)),
    ]:
        torch.library.opcheck(operator, arguments)


def test_equal_sizes_compile_into_one_graph():
    def run(pos):
        return tables(pos, SetLayout.equal(3, 20))

    pos = torch.rand(60, 3)
    torch.testing.assert_close(
        torch.compile(run, fullgraph=True, backend="aot_eager")(pos), run(pos)
    )


def test_the_public_functions_run_under_compile():
    def run(pos, batch):
        chosen = geometry.fps(pos, batch, random_start=False)
        return chosen, *edges(pos, batch), geometry.knn_interpolate(pos, pos, pos, batch, batch)

    pos, sets = twins.cloud("random", [9, 20])
    compiled = torch.compile(run, backend="eager")
    torch.testing.assert_close(compiled(pos, sets.batch), run(pos, sets.batch))


def test_tables_stay_on_the_device_and_read_nothing_from_it():
    with FakeTensorMode():
        results = tables(torch.empty(60, 3, device="meta"), SetLayout.equal(3, 20, "meta"), True)
    assert {result.device.type for result in results} == {"meta"}


def test_devices_without_kernels_hop_to_the_cpu(monkeypatch):
    assert operators.backend(torch.device("mps")) is None
    pos, sets = twins.cloud("grid", [30, 0, 9])
    expected = tables(pos, sets)
    monkeypatch.setattr(operators, "find_spec", lambda name: None)
    assert operators.backend.__wrapped__(torch.device("cuda")) is None
    monkeypatch.setattr(operators, "backend", lambda device: None)
    torch.testing.assert_close(tables(pos, sets), expected)


@pytest.mark.parametrize("skip_self", [False, True])
@pytest.mark.parametrize("flip", [False, True])
def test_edge_lists_on_other_devices_match_the_kernel(skip_self, flip):
    pos, sets = twins.cloud("grid", [90, 1, 5], dim=2)
    index, count = geometry.nearest_neighbours(pos, pos, sets, sets, 4)
    names = torch.randperm(96)
    arguments = index, count - int(skip_self), names, names, skip_self, flip
    assert torch.equal(operators.masked_edges(*arguments), operators.edge_rows(*arguments))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_workers_agree(two_threads):
    pos, sets = twins.cloud("random", [3000, 0, 9000, 40])

    def work(_=None):
        return *tables(pos, sets), *edges(pos, sets)

    torch.set_num_threads(1)
    expected = work()
    torch.set_num_threads(2)
    torch.testing.assert_close(work(), expected)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(work, range(8)):
            torch.testing.assert_close(result, expected)
    loader = torch.utils.data.DataLoader(
        [0],
        collate_fn=work,
        num_workers=1,
        multiprocessing_context=multiprocessing.get_context("fork"),
        timeout=120,
    )
    torch.testing.assert_close(next(iter(loader)), expected)


@needs_triton
def test_triton_kernels_match_the_twins_in_the_interpreter():
    run_module("tests.ops.geometry.triton_checks", "interpret", TRITON_INTERPRET="1")


@needs_triton
def test_triton_kernels_compile_once_for_all_sizes_on_sm_80_and_sm_90():
    run_module("tests.ops.geometry.triton_checks", "build", "80", "90", TRITON_INTERPRET="0")


@needs_card
@pytest.mark.parametrize("kind", twins.KINDS)
@pytest.mark.parametrize("sizes", [[0, 1, 17, 1500, 0, 300], [5, 40_000, 0, 200]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_cuda_chooses_the_same_points_as_the_cpu(kind, sizes, dtype):
    pos, sets = twins.cloud(kind, sizes, dtype=dtype)
    results, expected = tables(pos.cuda(), sets.to("cuda")), tables(pos, sets)
    options = {"check_device": False, "equal_nan": True}
    torch.testing.assert_close(results[:-1], expected[:-1], rtol=0, atol=0, **options)
    torch.testing.assert_close(results[-1], expected[-1], **options)
    if kind != "broken":
        results = edges(pos.cuda(), sets.batch.cuda())
        torch.testing.assert_close(results, edges(pos, sets.batch), **options)


@needs_card
def test_cuda_tables_never_wait_for_the_device():
    pos, sets = torch.rand(4 * 256, 3, device="cuda"), SetLayout.equal(4, 256, "cuda")
    expected = tables(pos, sets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = tables(pos, sets)
    graph.replay()
    torch.testing.assert_close(results, expected)


@needs_card
def test_cuda_tables_past_two_billion_entries():
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB free on the card")
    pos, centres = torch.rand(8, 3, device="cuda"), torch.zeros(2**21 + 1, 3, device="cuda")
    near = geometry.ball_neighbours(pos, centres, SetLayout.of(pos), SetLayout.of(centres), 2, 1024)
    assert near.index[-1, :9].tolist() == [*range(8), 0]


@pytest.mark.parametrize("kind", twins.KINDS)
def test_threads_share_the_order_of_one_large_set(kind, two_threads):
    pos, sets = twins.cloud(kind, [20_000])
    shared = geometry.canonical_order(pos, sets)
    torch.set_num_threads(1)
    alone = geometry.canonical_order(pos, sets)
    torch.set_num_threads(2)
    torch.testing.assert_close(shared, alone)
