"""``pyg-sets train FOLDER --epochs 1`` as a plain torch script, with PointNet on dense tensors."""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn


def mlp(*widths: int, dropout: float = 0) -> nn.Sequential:
    layers = nn.Sequential()
    for a, b in pairwise(widths):
        layers.extend([nn.Linear(a, b, False), nn.BatchNorm1d(b), nn.ReLU(True)])
        layers.extend([nn.Dropout(dropout)] if dropout else [])
    return layers


def main(folder: Path, out: Path) -> None:
    names = sorted(path.name for path in folder.iterdir())

    def load(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        files = sorted(folder.glob(f"*/{split}/*.npy"))
        clouds = torch.from_numpy(np.stack([np.load(path) for path in files])).float()
        return clouds, torch.tensor([names.index(path.parents[1].name) for path in files])

    body, head = mlp(3, 64, 64, 64, 128, 1024), mlp(1024, 512, 256, dropout=0.3)
    model = nn.ModuleList([body, head.append(nn.Linear(256, len(names)))])

    def logits(clouds: torch.Tensor) -> torch.Tensor:
        return head(body(clouds.flatten(0, 1)).unflatten(0, clouds.shape[:2]).max(1).values)

    (clouds, labels), optimizer = load("train"), torch.optim.AdamW(model.parameters(), fused=True)
    for rows in torch.randperm(len(clouds)).split(32):
        scale, shift = torch.rand(2, len(rows), 1, 3)
        out_rows = logits(clouds[rows] * (0.8 + 0.45 * scale) + 0.2 * shift - 0.1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(out_rows, labels[rows], label_smoothing=0.2).backward()
        optimizer.step()
    torch.save(model.eval().state_dict(), out)
    clouds, labels = load("test")
    with torch.inference_mode():
        print((torch.cat([*map(logits, clouds.split(32))]).argmax(1) == labels).float().mean())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
