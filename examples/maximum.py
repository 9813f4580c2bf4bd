"""Find the largest of 1 to 10 integers under 100: one network, with each of four pools."""

import torch
from common import batches, data_seeds, parse, report, train
from torch.nn.functional import l1_loss

from pyg_sets.datasets.tasks import Maximum
from pyg_sets.nn import AttentionPool, Pool, SharedMLP


class Network(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.before = SharedMLP([1, 64, 64])
        self.pool = pool
        self.after = SharedMLP([64, 64, 1], plain_last=True)

    def forward(self, data):
        x = self.before(data.x / 50 - 1)
        return 50 * (self.after(self.pool(x, ptr=data.ptr)) + 1)


def error(model, data):
    return l1_loss(model(data), data.y)


def main(argv=None):
    args = parse(__doc__, argv, steps=3000, train_sets=100_000, test_sets=5000, lr=5e-3)
    train_seed, test_seed = data_seeds(args)
    task = Maximum(args.train_sets, seed=train_seed)
    test = Maximum(args.test_sets, seed=test_seed).to(args.device).batch()

    pools = {name: Pool(name) for name in ("max", "mean", "sum")} | {"attention": AttentionPool(64)}
    results = {}
    for name, pool in pools.items():
        print(f"{name} pool")
        model = Network(pool).to(args.device)
        train(model, error, batches(task, 64, args.device), args.steps, args.lr)
        results[f"{name} pool"] = error(model, test).item()
    results["baseline: median answer"] = (test.y - task.batch().y.median().item()).abs().mean()
    return report("Mean absolute error", results)


if __name__ == "__main__":
    main()
