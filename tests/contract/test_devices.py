"""The contract off the CPU: what can be shown without a card, and what needs one."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pyg_sets.data import SetLayout
from pyg_sets.ops import backend
from pyg_sets.testing import assert_set_function, random_sets
from tests.contract.case import CHANNELS
from tests.contract.subjects import CASES, MODELS, SIZES, run
from tests.devices import needs_card

every_model = pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)
# These cases make or check an edge list or a second `batch`, which reads it.
READERS = "-graph", "-own-network", "CrossAttention", "SetsOfSets", "TypeEncoder"
LAYOUT_ONLY = {name: case for name, case in CASES.items() if not name.endswith(READERS)}


class OneDevice(TorchDispatchMode):
    """Refuses what CUDA refuses: an operation on tensors of two devices, scalars aside."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        operands = [*args, *(kwargs or {}).values()]
        operands += [part for parts in operands if isinstance(parts, list) for part in parts]
        devices = {t.device for t in operands if isinstance(t, torch.Tensor) and t.dim()}
        assert len(devices) <= 1, f"{operation} mixes {devices}"
        return operation(*args, **kwargs or {})


def test_mixed_devices_are_noticed():
    with OneDevice(), pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, device="meta")[torch.tensor([0])]


@pytest.mark.parametrize("case", LAYOUT_ONLY.values(), ids=LAYOUT_ONLY)
@pytest.mark.parametrize("sizes", [(140, 140), SIZES], ids=["equal", "mixed"])
def test_a_step_stays_on_its_device_and_reads_nothing_back(case, module, sizes):
    """Meta tensors have no values, so whatever would wait for a device raises."""
    x, sets = torch.empty(sum(sizes), CHANNELS, device="meta"), SetLayout.from_sizes(sizes, "meta")
    module.to("meta").train()
    with OneDevice():
        results = run(case, module, x, sets, len(sizes))
    assert all(tensor.is_meta for tensor in results)


@needs_card
def test_cuda_agrees_with_the_cpu(case, module):
    x, batch = random_sets(SIZES, CHANNELS, dtype=torch.float64)
    with backend.portable():  # Other tests hold it to the Numba kernels, which are slow to compile.
        expected = run(case, module.double(), x, batch, len(SIZES))
    actual = run(case, module.cuda(), x.cuda(), batch.cuda(), len(SIZES))
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7, check_device=False)
    # The Triton layers take no float64.
    narrow = run(case, module.float(), x.float().cuda(), batch.cuda(), len(SIZES))
    for ours, theirs in zip(narrow, expected, strict=True):
        assert (ours.cpu() - theirs).norm() <= 0.05 * theirs.norm() + 1e-3
    assert_set_function(
        lambda *args: case.call(module, *args), CHANNELS, level=case.level, device="cuda"
    )


@needs_card
@pytest.mark.parametrize("name", ["pointnet-set", "pointnet2_ssg-element", "pointnext_s-set"])
@pytest.mark.parametrize("backend_name", ["triton", "aot_eager"])
def test_cuda_training_agrees_with_plain_torch(name, backend_name):
    case, results = MODELS[name], []
    x, sets = torch.rand(8 * 200, CHANNELS, device="cuda") / 2, SetLayout.equal(8, 200, "cuda")
    model = case.build().cuda()
    for plain, twin in (False, copy.deepcopy(model)), (True, model):
        if not plain and backend_name != "triton":
            torch.compiler.reset()
            twin.compute = torch.compile(twin.compute, backend=backend_name, fullgraph=True)
        with backend.portable(plain):
            results.append([*run(case, twin, x, sets, 8), *twin.buffers()])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).float().norm() <= 0.03 * theirs.float().norm() + 1e-2


@needs_card
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cuda_autocast(case, module, dtype):
    x, batch = random_sets(SIZES, CHANNELS, device="cuda")
    expected = case.call(module.cuda(), x, batch, len(SIZES))
    with torch.autocast("cuda", dtype):
        actual = case.call(module, x, batch, len(SIZES))
        results = run(case, module.train(), x, batch, len(SIZES))
    assert (actual - expected).abs().max() <= 0.1 * expected.abs().max()
    assert all(tensor.isfinite().all() for tensor in results)


@needs_card
@every_model
def test_cuda_steps_do_not_wait_and_repeat_exactly(case, module, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    x, sets = random_sets((140, 140), CHANNELS, device="cuda")[0], SetLayout.equal(2, 140, "cuda")
    twins = [copy.deepcopy(module).cuda().train() for _ in range(3)]
    try:
        torch.cuda.set_sync_debug_mode("error")
        run(case, twins[0], x, sets, 2)
        torch.cuda.set_sync_debug_mode("default")
        torch.use_deterministic_algorithms(True)
        first, second = (run(case, twin, x, sets, 2) for twin in twins[1:])
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@needs_card
@every_model
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_cuda_graphs_take_a_step_whole(case, module, training):
    x, sets = random_sets((140, 140), CHANNELS, device="cuda")[0], SetLayout.equal(2, 140, "cuda")
    parameters = list(module.cuda().train(training).parameters())

    def step():
        out = case.call(module, x, sets, 2)
        return out, torch.autograd.grad(out.sum(), parameters, materialize_grads=True)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    x.mul_(0.9)
    graph.replay()
    if training:  # Dropout and sampling differ from step to step.
        assert all(tensor.isfinite().all() for tensor in (replayed[0], *replayed[1]))
    else:
        torch.testing.assert_close(replayed, step(), rtol=1e-3, atol=1e-4)
