"""What the examples share: options, endless batches, a training loop and the printed result."""

import argparse
from itertools import islice

import torch
from torch_geometric.loader import DataLoader

from pyg_sets.training.recipe import lr_factor


def parse(description, argv, **defaults):
    """Read the command line and seed torch. Each default becomes an option; None must be given."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, value in (defaults | {"seed": 0, "device": device}).items():
        if value is None:
            parser.add_argument(name)
        else:
            kind = positive if type(value) is int and value > 0 else type(value)
            flag = "--" + name.replace("_", "-")
            parser.add_argument(flag, type=kind, default=value, help="default: %(default)s")
    purpose = "score on validation data in place of test data, to choose settings"
    parser.add_argument("--validate", action="store_true", help=purpose)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    return args


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def data_seeds(args):
    """The seeds of generated training and held-out data. No run trains on another's test data."""
    return 3 * args.seed, 3 * args.seed + (1 if args.validate else 2)


def batches(dataset, size, device):
    """Shuffled batches without end, from a generated task or a list of graphs."""
    while True:
        if isinstance(dataset, list):
            yield from (data.to(device) for data in DataLoader(dataset, size, shuffle=True))
        else:
            yield from map(dataset.to(device).batch, torch.randperm(len(dataset)).split(size))


def train(model, loss, stream, steps, lr):
    """Minimise `loss(model, batch)` with Adam, a short warm-up and a cosine. Ends in eval mode."""
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(step / steps))
    model.train()
    recent = []
    for step, batch in enumerate(islice(stream, steps), start=1):
        value = loss(model, batch)
        optimizer.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        recent.append(value.detach())
        if step % max(steps // 5, 1) == 0:
            print(f"step {step:>6}  loss {torch.stack(recent).mean():.4f}", flush=True)
            recent.clear()
    model.eval()


def accuracy(predicted, labels):
    return (predicted == labels).float().mean().item()


def report(title, results):
    """Print the scores under their title, and return them."""
    print(f"\n{title}")
    for name, value in results.items():
        print(f"  {name:<40}{value:8.3f}")
    return {name: float(value) for name, value in results.items()}
