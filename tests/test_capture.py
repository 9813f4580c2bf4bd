"""Replayed calls against plain ones."""

import copy

import pytest
import torch
from torch import nn

import pyg_sets
from pyg_sets.capture import Captured, _Shape
from pyg_sets.data import from_list, from_padded
from pyg_sets.grow import unmask
from pyg_sets.training import fit, task_loss
from tests.devices import needs_card


def clouds(count=6, device="cuda"):
    labels = torch.arange(count) % 4
    return from_padded(torch.rand(count, 300, 3, device=device) - 0.5, labels, key="pos")


def twins(name="pointnet_vanilla", **options):
    model = pyg_sets.create_model(name, 3, 4, **options).cuda()
    return model, copy.deepcopy(model)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.fixture
def repeatable(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_on_the_cpu_it_is_the_model():
    model, data = pyg_sets.create_model("simple", 3, 4), clouds(device="cpu")
    fast = Captured(model, task_loss)
    assert all(torch.equal(fast(data), task_loss(model, data)) for _ in range(4))
    assert fast.replays == 0


CHANGES = {
    "mode": lambda model: model.head[0].norm.eval(),
    "attribute": lambda model: setattr(model.head[0], "dropout", 0.9),
    "layer": lambda model: setattr(model.head[0], "act", nn.Tanh()),
    "parameter": lambda model: setattr(model.head[0].norm, "bias", nn.Parameter(torch.ones(512))),
    "storage": lambda model: model.double(),
    "frozen": lambda model: model.head.requires_grad_(False),
    "hook": lambda model: model.head.register_forward_hook(print),
    "unmasked": lambda model: unmask(model, [4]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_of_the_model_is_seen_and_a_step_is_not(change):
    model = pyg_sets.extend(pyg_sets.create_model("pointnet_vanilla", 3, 4), outputs=2, exact=True)
    shape = _Shape(model.train())
    task_loss(model, clouds(device="cpu")).backward()
    torch.optim.SGD(model.parameters()).step()
    assert shape.is_current() and not shape.hooked
    change(model)
    assert not shape.is_current()


@needs_card
@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["pointnet", "pointnet2_lite", "set_transformer"])
def test_training_takes_the_same_steps(name, half):
    model, twin = twins(name)
    fast, batches = Captured(model), [clouds(6 - step % 2) for step in range(12)]
    results = []
    for module, call in (model, fast), (twin, twin):
        optimizer, outputs = torch.optim.SGD(module.parameters(), lr=1e-3), []
        for step, data in enumerate(batches):
            torch.manual_seed(step)
            with torch.autocast("cuda", torch.bfloat16, enabled=half):
                outputs.append(call(data))
            nn.functional.cross_entropy(outputs[-1].float(), data.y).backward()
            if step % 3 == 2:  # Gradients add up in between.
                optimizer.step()
                optimizer.zero_grad()
        results.append([outputs, module.state_dict()])
    assert fast.replays >= 7, fast.refusal
    torch.testing.assert_close(*results)


@needs_card
def test_inference_follows_the_weights_and_the_mode():
    model = twins()[0].eval()
    fast = Captured(model)
    for step in range(10):
        model.head[-1].linear.weight.data.mul_(2)
        model.head[0].act = nn.Tanh() if step == 5 else model.head[0].act
        with torch.inference_mode():
            data = clouds()
            torch.testing.assert_close(fast(data), model(data))
    assert fast.replays == 6, fast.refusal


@needs_card
def test_two_calls_before_one_backward_pass():
    model, twin = twins(dropout=0.0)
    fast = Captured(model)
    for _ in range(3):
        first, second = clouds(), clouds()
        for module, call in (model, fast), (twin, twin):
            module.zero_grad()
            (call(first) * call(second)).sum().backward()
        torch.testing.assert_close(gradients(model), gradients(twin), rtol=1e-2, atol=1e-3)
    assert fast.replays == 2, fast.refusal
    loss = fast(first).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        loss.backward()


@needs_card
def test_what_cannot_be_replayed_runs_as_usual():
    model, seen = twins()[0].eval(), []
    ragged = from_list([torch.rand(size, 3, device="cuda") for size in (5, 9)], key="pos")
    waits = Captured(model, lambda model, data: model(data) * float(data.pos[0, 0]))
    fast = Captured(model)
    for _ in range(4):
        data = clouds()
        torch.testing.assert_close(waits(data), model(data) * data.pos[0, 0])
        torch.testing.assert_close(fast(ragged), model(ragged))
    model.head.register_forward_hook(lambda *_: seen.append(1))
    for _ in range(4):
        fast(data)
    assert (waits.replays, fast.replays, len(seen)) == (0, 0, 4)
    assert "synchroniz" in waits.refusal


@needs_card
@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("name", ["pointnet2_lite", "relation"])
def test_the_trainer_replays_to_the_same_weights(name, monkeypatch):
    replayed, run = [], pyg_sets.capture._Recording.run
    monkeypatch.setattr("pyg_sets.capture._Recording.run", lambda r: replayed.append(1) or run(r))
    (model, twin), data = twins(name), clouds(23, "cpu").to_data_list()
    options = {"epochs": 40, "batch_size": 6, "seed": 0, "label_smoothing": 0, "progress": False}
    fit(model, data, **options)
    count = len(replayed)
    fit(twin, data, loss=task_loss, **options)
    assert len(replayed) == count
    assert count > 100 or name == "relation"  # Its tiles are checkpointed, which torch may refuse.
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
