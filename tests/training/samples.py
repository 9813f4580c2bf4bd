"""Small data, written as users keep it, and small models."""

import numpy as np
import torch
from torch_geometric.data import Data

import pyg_sets

SMALL = {"local_channels": [8], "global_channels": [16], "head_channels": [16]}
SMALL_ARGUMENTS = ["--model=pointnet_vanilla", *(f"--option={k}={v}" for k, v in SMALL.items())]
AXES = {"disc": (1, 1, 0.05), "rod": (0.05, 0.05, 1), "wall": (1, 0.05, 1)}


def small_model(out_channels=3, **options):
    """A PointNet, for its batch norm and dropout. Every call gives the same weights."""
    torch.manual_seed(0)
    return pyg_sets.create_model("pointnet_vanilla", 3, out_channels, **SMALL, **options)


def clouds(count=12, seed=0):
    """Discs, rods and walls of differing sizes."""
    random, axes = np.random.default_rng(seed), list(AXES.values())
    return [
        Data(
            pos=torch.tensor(random.normal(size=(20 + i % 5, 3)) * axes[i % 3]).float(),
            y=torch.tensor([i % 3]),
        )
        for i in range(count)
    ]


def write_clouds(folder, names=tuple(AXES)):
    for seed, (split, count) in enumerate({"train": 24, "test": 9}.items()):
        for i, cloud in enumerate(clouds(count, seed)):
            path = folder / names[i % 3] / split / f"{i:02}.xyz"
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savetxt(path, 50 * cloud.pos.numpy() + 1000)
    return folder


def write_bags(path, count=40):
    """A bag is positive if one of its rows has a large ``a``, and ``mass`` is 1000 + 10 max(a)."""
    random, lines = np.random.default_rng(0), ["bag,label,mass,peak,a,b"]
    for bag in range(count):
        rows = random.normal(size=(3 + bag % 4, 2))
        rows[0, 0] += 8 * (bag % 2)
        mass, label = 1000 + 10 * rows[:, 0].max(), ("no", "yes")[bag % 2]
        lines += [f"b{bag},{label},{mass},{'high' if a > 4 else 'low'},{a},{b}" for a, b in rows]
    path.write_text("\n".join(lines))
    return path


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
