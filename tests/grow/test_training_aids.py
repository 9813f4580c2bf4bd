"""Freezing, optimiser state, old samples and losses."""

import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch_geometric.data import Batch, Data

from pyg_sets import extend
from pyg_sets.grow import (
    carry_optimizer,
    distillation_loss,
    frozen,
    growth_of,
    masked_loss,
    pad_inputs,
    pad_sample,
    pad_targets,
)
from pyg_sets.grow.record import drop
from tests.grow.common import assert_equal, mlp, randn, small_model

OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
    "Adam": lambda p: optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True),
    "AdamW": lambda p: optim.AdamW(p, 0.01, weight_decay=0.1, fused=True),
    "Adamax": lambda p: optim.Adamax(p, 0.01, weight_decay=0.1),
    "RMSprop": lambda p: optim.RMSprop(p, 0.01, momentum=0.5, centered=True),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def train(model, optimizer, x, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model.train()(x)
        masked_loss(logits, torch.arange(len(x)) % logits.size(1)).backward()
        optimizer.step()


def old_part(tensor, places):
    for dim, new in enumerate(places):
        tensor = drop(tensor, dim, new)
    return tensor


@every_optimizer
def test_frozen_entries_keep_every_bit(make):
    old = mlp()
    optimizer = make(old.parameters())
    train(old, optimizer, randn(20, 5))
    new = extend(old, inputs=2, outputs=3, at=1, hidden=2)
    optimizer, start = carry_optimizer(optimizer, new, old), copy.deepcopy(new.state_dict())
    with frozen(new):
        train(new, optimizer, randn(20, 7))
        assert not new[3].weight.grad[:4, :8].any()
    blocks = growth_of(new).blocks
    for name, tensor in new.state_dict().items():
        assert torch.equal(old_part(tensor, blocks.get(name, [])), old.state_dict()[name])
    assert not any(torch.equal(p, start[name]) for name, p in new.named_parameters())
    train(new, optimizer, randn(20, 7))
    assert not torch.equal(new[3].weight[:4, :8], old[3].weight)


def test_frozen_leaves_nothing_behind():
    new = extend(mlp(), outputs=1)
    with pytest.raises(KeyError), frozen(new):
        twin = copy.deepcopy(new.train())
        assert not (new[1].training or new[0].weight.requires_grad)
        raise KeyError
    assert new[1].training and all(p.requires_grad for p in new.parameters())
    assert twin.train()[1].training


def test_freezes_around_a_part_that_grew_alone():
    old = mlp()
    new = nn.Sequential(*copy.deepcopy(old[:3]), extend(old[3], outputs=1))
    with frozen(new):
        train(new, OPTIMIZERS["AdamW"](new.parameters()), randn(20, 5))
    x = randn(9, 5)
    assert_equal(new.eval()(x)[:, :4], old(x))
    with pytest.raises(ValueError, match="has not grown"), frozen(old):
        pass


@every_optimizer
@pytest.mark.parametrize("side", [False, True], ids=["layers", "side"])
def test_old_entries_train_on_as_if_nothing_had_grown(make, side):
    old, x = mlp(), randn(20, 5)
    optimizer = make(
        [{"params": old[:3].parameters()}, {"params": old[3].parameters(), "lr": 0.02}]
    )
    train(old, optimizer, x)
    new = extend(old, inputs=2, at=1, example=x if side else None)
    carried = carry_optimizer(optimizer, new, old)
    assert {*new.parameters()} == {p for group in carried.param_groups for p in group["params"]}
    train(old, optimizer, x)
    train(new, carried, pad_inputs(new, x))
    torch.testing.assert_close(new(pad_inputs(new, x)), old(x))
    make([{"params": g["params"]} for g in carried.param_groups]).load_state_dict(
        carried.state_dict()
    )


def test_new_entries_take_steps_of_the_usual_size():
    old = nn.Linear(4, 4)
    optimizer = optim.Adam(old.named_parameters(), lr=0.01)
    old.weight.grad = torch.ones(4, 4)
    optimizer.step()
    state = optimizer.state[old.weight]  # As after a long run with gradients of 1.
    state["step"].fill_(10_000), state["exp_avg_sq"].fill_(1)
    new = extend(old, outputs=1)
    carried = carry_optimizer(optimizer, new, old)
    for _ in range(20):
        before, new.weight.grad = new.weight.detach().clone(), torch.ones(5, 4)
        carried.step()
        assert 0 < (before - new.weight)[4].max() <= 0.01
    assert state["step"] == 10_000


def test_a_gained_bias_joins_its_weight_and_no_other_optimiser():
    old = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2, bias=False))
    new = extend(old, outputs=1)
    body, head = (carry_optimizer(optim.SGD(part.parameters()), new, old) for part in old)
    assert {*body.param_groups[0]["params"]} == {*new[0].parameters()}
    assert {*head.param_groups[0]["params"]} == {*new[1].parameters()}


def test_carrying_refuses_what_does_not_fit():
    old = mlp()
    new, optimizer = extend(old, outputs=1), optim.Rprop(old.parameters())
    train(old, optimizer, randn(20, 5))
    with pytest.raises(ValueError, match="'prev' of Rprop"):
        carry_optimizer(optimizer, new, old)
    with pytest.raises(ValueError, match="in one call"):
        carry_optimizer(optimizer, extend(new, outputs=1), old)
    with pytest.raises(ValueError, match="no parameter of old"):
        carry_optimizer(optim.SGD(new.parameters()), new, old)


def test_old_samples_share_a_batch_with_new_ones():
    old = small_model("simple", 4, 1)
    new = extend(old, inputs=3, at=3, outputs=2, kind="regression")
    earlier = Data(pos=randn(6, 3), x=randn(6, 1), y=randn(1, 1))
    later = Data(pos=randn(5, 3), normal=randn(5, 3), x=randn(5, 1), y=randn(1, 3))
    batch = Batch.from_data_list([pad_sample(new, earlier, like=later), later])
    assert not batch.normal[:6].any() and torch.equal(batch.x[:6], earlier.x)
    outputs = new(batch)
    errors = torch.cat([old(earlier) - earlier.y, outputs[1:] - later.y], 1)
    assert_equal(masked_loss(outputs, batch.y, "regression"), errors.square().mean())
    assert "normal" not in earlier and pad_targets(new, torch.tensor([1])).tolist() == [1]
    with pytest.raises(ValueError, match="an old sample and a new one"):
        pad_sample(new, later, like=later)


def test_masked_loss_leaves_out_what_is_unknown():
    logits = randn(4, 4).index_fill(1, torch.tensor([3]), -torch.inf).requires_grad_()
    known = torch.tensor([[True, True, False, False], *[[True] * 4] * 3])
    loss = masked_loss(logits, torch.tensor([1, 2, -1, 3]), known=known, label_smoothing=0.1)
    rows = [(logits[0, :2], 1), (logits[1, :3], 2)]
    each = [functional.cross_entropy(z, torch.tensor(y), label_smoothing=0.1) for z, y in rows]
    assert_equal(loss, sum(each) / 2)
    targets = torch.tensor([[1, 0, torch.nan, 1]] * 4, dtype=torch.float64)
    binary = masked_loss(logits, targets, "sigmoid")
    assert_equal(binary, functional.binary_cross_entropy_with_logits(logits[:, :2], targets[:, :2]))
    (loss + binary).backward()
    assert logits.grad.isfinite().all() and not logits.grad[0, 2:].any()
    assert masked_loss(torch.tensor([[torch.nan, 0.0]]), torch.tensor([1])).isnan()
    with pytest.raises(ValueError, match="pad_targets"):
        masked_loss(logits, targets[:, :2], "regression")


def test_distillation_by_hand():
    teacher = torch.tensor([[2 * math.log(3), 0, -torch.inf]])
    student = torch.tensor([[0, 0, -torch.inf, 9]], requires_grad=True)
    divergence = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    for kind, expected in [("softmax", divergence), ("sigmoid", divergence / 2)]:
        loss = distillation_loss(student, teacher, kind)
        assert loss.item() == pytest.approx(expected, rel=1e-5)
        assert torch.autograd.grad(loss, student)[0].isfinite().all()
    assert distillation_loss(torch.zeros(1, 3), torch.tensor([[1.0, 3.0]]), "regression") == 5


def test_a_step_never_reads_a_value_from_the_device():
    old = mlp().to("meta")  # Reading a meta tensor raises, and so does mixing it with the CPU's.
    new, x = extend(old, inputs=1, outputs=1, hidden=1), randn(9, 6).to("meta")
    optimizer = optim.SGD(new.parameters(), momentum=0.9)
    with frozen(new):
        logits, labels = new(x), torch.zeros(9, dtype=torch.long, device="meta")
        loss = masked_loss(logits, labels) + distillation_loss(logits, old(x[:, :5]))
        loss.backward()
        optimizer.step()
    assert optimizer.state[new[0].weight]["momentum_buffer"].is_meta
