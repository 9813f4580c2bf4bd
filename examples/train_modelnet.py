"""Train a point-cloud classifier on ModelNet, score it once on the test set, and save it.

python examples/train_modelnet.py --name 10 --minutes 3
"""

import argparse
from pathlib import Path

import torch

import pyg_sets
from pyg_sets.datasets import ModelNet
from pyg_sets.training import evaluate, fit


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--name", default="10", choices=["10", "40"])
    parser.add_argument("--source", help="a local archive or folder, in place of the download")
    parser.add_argument("--root", type=Path, default="datasets", help="for downloads and the cache")
    parser.add_argument("--model", default="pointnet2_lite", choices=pyg_sets.list_models())
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--out", type=Path, default="runs/modelnet.safetensors")
    args = parser.parse_args(argv)
    if args.out.exists():
        parser.error(f"{args.out} exists: choose another --out")

    root = args.root / f"ModelNet{args.name}"
    train = ModelNet(root, args.name, train=True, source=args.source)
    test = ModelNet(root, args.name, train=False, source=args.source)

    torch.manual_seed(0)
    model = pyg_sets.create_model(args.model, train.schema.in_channels, train.num_classes)
    fit(model, train, minutes=args.minutes)
    pyg_sets.save(model, args.out)

    scores = evaluate(model, test)
    print(f"accuracy {scores['accuracy']:.1%} on {scores['sets']} test clouds; saved {args.out}")


if __name__ == "__main__":
    main()
