"""What shape is the object nearest to, or farthest from, the red one? Pairs against no pairs."""

import torch
from common import accuracy, batches, data_seeds, parse, report, train

import pyg_sets
from pyg_sets.datasets.tasks import RelationalQuestions
from pyg_sets.training import task_loss

# Both get the same batches, steps and schedule. `simple` has more parameters, and a deeper head,
# since that is where it must compare the objects.
MODELS = {
    "relation": {"pair_channels": [64, 64, 64], "head_channels": [64], "self_pairs": False},
    "simple": {"element_channels": [128, 256], "head_channels": [256, 256]},
}


def main(argv=None):
    args = parse(__doc__, argv, steps=6000, train_sets=400_000, test_sets=5000, lr=5e-3)
    train_seed, test_seed = data_seeds(args)
    task = RelationalQuestions(args.train_sets, seed=train_seed)
    test = RelationalQuestions(args.test_sets, seed=test_seed).to(args.device).batch()

    scores = {}
    for name, options in MODELS.items():
        print(name)
        model = pyg_sets.create_model(
            name,
            task.in_channels,
            task.out_channels,
            condition_channels=task.condition_channels,  # The question: one row per set.
            reduce="max",
            **options,
        ).to(args.device)
        torch.manual_seed(args.seed)
        train(model, task_loss, batches(task, 64, args.device), args.steps, args.lr)
        with torch.no_grad():
            scores[name] = accuracy(model(test).argmax(1), test.y)
    return report(
        "Accuracy", {"relation": scores["relation"], "baseline: simple": scores["simple"]}
    )


if __name__ == "__main__":
    main()
