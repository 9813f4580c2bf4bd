"""Classify molecules as bags of their conformations, by repeated 10-fold cross-validation.

TABLE has the rows `label,bag,features...` and no header, as MUSK1 and Elephant are passed around.
"""

import numpy as np
import pandas as pd
import torch
from common import parse, report
from sklearn.model_selection import RepeatedStratifiedKFold

import pyg_sets
from pyg_sets.datasets import open_data
from pyg_sets.training import evaluate, fit


def main(argv=None):
    args = parse(__doc__, argv, validate=False, table=None, folds=10, repeats=3, epochs=30, lr=1e-3)
    table = pd.read_csv(args.table, header=None).rename(columns={0: "label", 1: "bag"}).copy()
    labels = table.groupby("bag")["label"].max()
    folds = RepeatedStratifiedKFold(
        n_splits=args.folds, n_repeats=args.repeats, random_state=args.seed
    )

    right = guessed = 0
    for number, (known, held_out) in enumerate(folds.split(labels, labels), start=1):
        # Whole bags are held out, and `open_data` fits its scaling on the training bags alone.
        table["split"] = np.where(table["bag"].isin(labels.index[held_out]), "test", "train")
        data = open_data(table, set_column="bag", label_column="label")
        model = pyg_sets.create_model("attention_mil", data.schema.in_channels, 2, dropout=0.25)
        options = {"epochs": args.epochs, "lr": args.lr, "batch_size": 16, "progress": False}
        fit(model, data.train, device=args.device, **options)

        accuracy = evaluate(model, data.test)["accuracy"]
        print(f"fold {number:>2}  accuracy {accuracy:.3f}")
        right += accuracy * len(held_out)
        guessed += (labels.iloc[held_out] == labels.iloc[known].mode()[0]).sum()

    with torch.no_grad():
        weights = model.scores(data.test.batch([0]))
    print(f"Weights of the instances of bag {data.test.names[0]}:", weights.numpy().round(2))
    total = args.repeats * len(labels)
    return report(
        "Accuracy", {"attention_mil": right / total, "baseline: commonest class": guessed / total}
    )


if __name__ == "__main__":
    main()
