"""Transforms, the trainer and growth together, on each device."""

import pytest
import torch
from torch_geometric.data import Batch, Data

import pyg_sets
from pyg_sets.training import evaluate, fit
from pyg_sets.transforms import Augment
from tests.devices import needs_card


def train_and_grow(device, precision):
    flat = torch.tensor([1, 1, 0.05])
    clouds = [
        Data(pos=(torch.rand(60, 3) - 0.5) * flat ** (i % 2), y=torch.tensor([i % 2]))
        for i in range(16)
    ]
    model = pyg_sets.create_model(
        "pointnet2_lite", 3, 2, num_samples=[12, 4], r=[0.4, 0.8], local_channels=[[8, 8], [16]],
        global_channels=[32], head_channels=[],
    )  # fmt: skip
    options = {"augment": Augment(50, rotate=180, jitter=0.01), "device": device, "lr": 0.02}
    fit(model, clouds, epochs=30, trainer_options={"precision": precision}, **options)
    assert evaluate(model.to(device), clouds)["accuracy"] > 0.9

    data = Batch.from_data_list(clouds).to(device)
    expected, data.x = model(data), torch.randn_like(data.pos)
    torch.testing.assert_close(pyg_sets.extend(model, 3, 1)(data)[:, :2], expected)


def test_on_the_cpu():
    train_and_grow("cpu", "32-true")


@needs_card
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_on_cuda(precision):
    train_and_grow("cuda", precision)
