"""Models under ``torch.compile``. Tracing is slow, so each test takes only what is new to it."""

import copy

import pytest
import torch

from pyg_sets.data import SetLayout
from pyg_sets.ops.backend import portable
from pyg_sets.testing import random_sets
from tests.contract.case import CHANNELS
from tests.contract.subjects import MODELS

SET_LEVEL = [name for name in MODELS if name.endswith("-set")]


def assert_compiles(name, sizes, **options):
    torch.compiler.reset()
    model = MODELS[name].build()
    twin, sets = copy.deepcopy(model), SetLayout.from_sizes(sizes)
    x, results = random_sets(sizes, CHANNELS)[0], []
    for module, compute in (model, model.compute), (twin, torch.compile(twin.compute, **options)):
        torch.manual_seed(1)
        logits, penalty = compute(x, sets)
        (logits.cos().sum() + penalty).backward()
        results.append([logits, [p.grad for p in module.parameters()], module.state_dict()])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", SET_LEVEL)
def test_a_step_on_equal_sets_is_one_graph_on_other_devices(name):
    with portable():
        assert_compiles(name, (70, 70, 70), backend="eager", fullgraph=True)


@pytest.mark.parametrize("name", ["deep_sets-set", "pointnet2_ssg-set", "relation-element"])
def test_mixed_sizes_on_the_cpu(name):
    assert_compiles(name, (150, 0, 9), backend="aot_eager")


def test_inductor_calls_the_kernels():
    torch.compiler.reset()
    x, batch = random_sets((150, 0, 9), CHANNELS)
    layer = MODELS["pointnet_vanilla-set"].build().local_mlp[0]
    actual = torch.compile(layer.pool)(x, SetLayout.of(x, batch))
    expected = layer.pool(x, batch)
    gradients = (
        torch.autograd.grad(y.cos().sum(), layer.linear.weight) for y in (actual, expected)
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
