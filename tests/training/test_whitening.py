import copy

import pytest
import torch
from torch import nn

import pyg_sets
from pyg_sets.grow import carry_optimizer
from pyg_sets.training import Recipe, WhitenedAdamW, fit, make_optimizer
from pyg_sets.training.whitening import _inverse_root, _iterated_root
from tests.devices import needs_card
from tests.training.samples import clouds, small_model


def whitening(weight, lr=1.0, **options):
    return WhitenedAdamW([{"params": [weight], "whiten": True}], lr, **options)


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_first_update_is_the_gradient_with_equal_singular_values(shape, scale):
    weight = nn.Parameter(torch.ones(shape))
    weight.grad = scale * torch.randn(shape)
    left, _, right = torch.linalg.svd(weight.grad, full_matrices=False)
    whitening(weight, 0.5, weight_decay=0.2).step()
    expected = 0.9 - 0.5 * 0.2 * 20**0.5 * left @ right
    torch.testing.assert_close(weight.data, expected, atol=2e-3, rtol=0)


def test_other_groups_follow_adamw():
    ours, theirs = nn.Parameter(torch.ones(3, 4)), nn.Parameter(torch.ones(3, 4))
    optimizers = WhitenedAdamW([ours], 0.1, 0.3), torch.optim.AdamW([theirs], 0.1, weight_decay=0.3)
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(3, 4)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_no_gradient_moves_nothing_and_a_nan_shows():
    weight = nn.Parameter(torch.ones(4, 5))
    optimizer, weight.grad = whitening(weight), torch.zeros(4, 5)
    optimizer.step()
    assert (weight == 1).all()
    weight.grad[0, 0] = torch.nan
    optimizer.step()
    assert weight.isnan().any()


def test_saved_state_goes_on_exactly():
    grads, weight = torch.randn(30, 4, 5), nn.Parameter(torch.ones(4, 5))
    optimizer = whitening(weight)
    for weight.grad in grads[:10]:
        optimizer.step()
    twin = nn.Parameter(weight.detach().clone())
    resumed = whitening(twin)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for grad in grads[10:]:
        weight.grad = twin.grad = grad
        optimizer.step()
        resumed.step()
    assert torch.equal(weight, twin)


def test_its_state_grows_with_the_model():
    old = small_model()
    optimizer = fit(old, clouds(), epochs=1, whiten=True, progress=False).optimizer
    model = pyg_sets.extend(old, hidden=3)
    carried = carry_optimizer(optimizer, model, old)
    history = fit(model, clouds(), epochs=2, optimizer=carried, progress=False).history
    assert carried.param_groups[2]["params"] and history[-1]["loss"] < 2


@pytest.mark.parametrize(
    ("name", "lr", "decay"), [("pointnet2_lite", 6e-3, 0.2), ("simple", 2e-3, 0.05)]
)
def test_the_model_decides_the_default(name, lr, decay):
    model = pyg_sets.create_model(name, 3, 20)
    optimizer = make_optimizer(model, Recipe())
    assert isinstance(optimizer, WhitenedAdamW) == (name == "pointnet2_lite")
    assert {group["lr"] for group in optimizer.param_groups} == {lr}
    assert {group["weight_decay"] for group in optimizer.param_groups} == {decay, 0}
    assert make_optimizer(model, Recipe(weight_decay=0)).param_groups[0]["weight_decay"] == 0
    assert any(p is model.head[-1].linear.weight for p in optimizer.param_groups[0]["params"])
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(
        [*model.parameters()]
    )


@pytest.mark.parametrize("rank", [0, 1, 20, 300])
def test_the_iteration_finds_the_same_root(rank):
    side = torch.randn(200, rank).double() * torch.logspace(0, -3, 200).unsqueeze(1)
    gram = (side @ side.T / side.square().sum().clamp(min=1e-9)).float()
    ours, exact = _iterated_root(gram), _inverse_root(gram)
    assert (ours - exact).norm() <= 1e-3 * exact.norm()


@needs_card
def test_cuda_takes_the_same_steps_without_waiting():
    weights = [torch.zeros(48, 20, device=device) for device in ("cpu", "cuda")]
    grads = torch.randn(25, 48, 20)
    for weight in weights:
        optimizer = WhitenedAdamW([{"params": [weight], "whiten": True}], 0.01, 0.1)
        for grad in grads.to(weight.device):
            weight.grad = grad
            try:
                torch.cuda.set_sync_debug_mode("error")
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(*weights, rtol=1e-2, atol=1e-4, check_device=False)
