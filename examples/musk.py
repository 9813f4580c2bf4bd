"""Classify molecules as bags of their conformations, by repeated 10-fold cross-validation.

TABLE has the rows `label,bag,features...` and no header, as MUSK1 and Elephant are passed around.
The default network overfits Elephant: give it `--widths 64 --dropout 0.5`.
"""

import numpy as np
import pandas as pd
import torch
from common import parse, report
from sklearn.model_selection import RepeatedStratifiedKFold, train_test_split

import pyg_sets
from pyg_sets.datasets import open_data
from pyg_sets.training import evaluate, fit


def main(argv=None):
    defaults = {"widths": "256,128,64", "dropout": 0.25, "epochs": 30, "lr": 1e-3}
    args = parse(__doc__, argv, table=None, folds=10, repeats=3, **defaults)
    network = {"element_channels": list(map(int, args.widths.split(","))), "dropout": args.dropout}
    table = pd.read_csv(args.table, header=None).rename(columns={0: "label", 1: "bag"}).copy()
    labels = table.groupby("bag")["label"].max()
    folds = RepeatedStratifiedKFold(
        n_splits=args.folds, n_repeats=args.repeats, random_state=args.seed
    )

    counts = []
    for number, (inside, outside) in enumerate(folds.split(labels, labels)):
        known, held_out = labels.iloc[inside], labels.iloc[outside]
        if args.validate:  # Drop the held-out fold, and score a quarter of the other bags.
            known, held_out = train_test_split(known, stratify=known, random_state=number)
        # Whole bags are held out, and `open_data` fits its scaling on the training bags alone.
        table["split"] = np.where(table["bag"].isin(held_out.index), "test", "train")
        rows = table[table["bag"].isin([*known.index, *held_out.index])]
        data = open_data(rows, set_column="bag", label_column="label")
        model = pyg_sets.create_model("attention_mil", data.schema.in_channels, 2, **network)
        options = {"epochs": args.epochs, "lr": args.lr, "batch_size": 16, "progress": False}
        fit(model, data.train, device=args.device, **options)

        accuracy = evaluate(model, data.test)["accuracy"]
        print(f"fold {number + 1:>2}  accuracy {accuracy:.3f} on {len(held_out)} bags")
        counts.append([accuracy * len(held_out), sum(held_out == known.mode()[0]), len(held_out)])

    with torch.no_grad():
        weights = model.scores(data.test.batch([0]))
    print(f"Weights of the instances of bag {data.test.names[0]}:", weights.numpy().round(2))
    right, guessed, total = np.reshape(counts, (args.repeats, args.folds, 3)).sum(1).T
    print("Accuracy of each repeat:", (right / total).round(3))
    scores = {"attention_mil": right / total, "baseline: commonest class": guessed / total}
    return report("Accuracy", {name: repeats.mean() for name, repeats in scores.items()})


if __name__ == "__main__":
    main()
