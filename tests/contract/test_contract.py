"""The promises that hold for every public layer and every registered model."""

import copy
import pickle

import pytest
import torch

import pyg_sets
from pyg_sets.ops.backend import portable
from pyg_sets.testing import assert_set_function, random_sets
from tests.contract.case import CHANNELS
from tests.contract.subjects import LAYERS, SIZES, run


def test_every_public_layer_has_a_case():
    exported = [getattr(pyg_sets.nn, name) for name in pyg_sets.nn.__all__]
    layers = {c for c in exported if isinstance(c, type) and issubclass(c, torch.nn.Module)}
    covered = {type(part) for case in LAYERS.values() for part in case.build().modules()}
    assert not layers - covered


def test_treats_its_input_as_sets(case, module):
    assert_set_function(lambda *args: case.call(module, *args), CHANNELS, level=case.level)


@pytest.mark.parametrize("sizes", [(1,), (2,), (40,), (1, 1), (0, 3, 0)], ids=str)
def test_tiny_batches_train(case, module, sizes):
    results = run(case, module.train(), *random_sets(sizes, CHANNELS), len(sizes))
    assert len(results[0]) == (len(sizes) if case.level == "set" else sum(sizes))
    assert all(tensor.isfinite().all() for tensor in [*results, *module.buffers()])


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_gradients(case, module, training):
    module.double().train(training)
    x, batch = random_sets((140, 0, 9, 20), CHANNELS, dtype=torch.float64)
    # One random direction per tensor: their sum checks every gradient in three runs.
    tensors = [x, *module.parameters()]
    out, *gradients = run(case, module, x, batch, 4)
    assert out.dtype == torch.float64
    steps = [torch.randn_like(tensor) for tensor in tensors]
    mix = torch.arange(out.numel()).double().view(out.shape).cos()
    values = []
    for move in (1e-8, -2e-8):
        with torch.no_grad():
            for tensor, step in zip(tensors, steps, strict=True):
                tensor.add_(move * step)
            torch.manual_seed(1)
            values.append((case.call(module, x, batch, 4) * mix).sum())
    terms = torch.stack([(g * step).sum() for g, step in zip(gradients, steps, strict=True)])
    assert abs(terms.sum() - (values[0] - values[1]) / 2e-8) < 1e-5 * (1 + terms.abs().sum())


@pytest.mark.parametrize("sizes", [SIZES, (70, 70, 70)], ids=["mixed", "equal"])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_code_for_other_devices_agrees(case, module, training, sizes):
    module.double().train(training)
    twin = copy.deepcopy(module)
    x, batch = random_sets(sizes, CHANNELS, dtype=torch.float64)
    expected = run(case, module, x, batch, len(sizes))
    with portable():
        actual = run(case, twin, x, batch, len(sizes))
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(twin.state_dict(), module.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("other_devices", [False, True], ids=["cpu", "portable"])
def test_autocast(case, module, dtype, other_devices):
    x, batch = random_sets(SIZES, CHANNELS)
    expected = case.call(module, x, batch, len(SIZES))
    with portable(other_devices):
        with torch.autocast("cpu", dtype):
            actual = case.call(module, x, batch, len(SIZES))
            trained = case.call(module.train(), x, batch, len(SIZES))
        if trained.requires_grad:
            trained.float().square().mean().backward()
    assert (actual - expected).abs().max() <= 0.1 * expected.abs().max()
    assert all(p.grad is None or p.grad.isfinite().all() for p in module.parameters())


def test_copies_and_pickles_after_a_step(case, module):
    x, batch = random_sets(SIZES, CHANNELS)
    run(case, module.train(), x, batch, len(SIZES))
    expected = case.call(module.eval(), x, batch, len(SIZES))
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(case.call(twin, x, batch, len(SIZES)), expected)
