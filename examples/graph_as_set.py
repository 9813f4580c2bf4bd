"""Classify a graph with no message passing, as one set whose elements are vertices and edges."""

import torch
from common import accuracy, batches, data_seeds, parse, report, train
from random_graphs import MAX_VERTICES, RULES, random_graphs
from torch import nn
from torch_geometric.data import Batch, HeteroData

import pyg_sets
from pyg_sets.nn import TypeEncoder


def as_set(graph):
    """A vertex is a random tag and its position. An edge is its two ends' tags and its length."""
    tags = torch.eye(MAX_VERTICES)[torch.randperm(MAX_VERTICES)[: graph.num_nodes]]
    start, end = graph.edge_index[:, graph.edge_index[0] < graph.edge_index[1]]
    length = (graph.pos[start] - graph.pos[end]).norm(dim=1, keepdim=True)
    data = HeteroData(y=graph.y)
    data["vertex"].x = torch.cat([tags, graph.pos], dim=1)
    data["edge"].x = torch.cat([tags[start] + tags[end], length], dim=1)
    return data


def loss(model, data):
    return nn.functional.cross_entropy(model(data), data.y)


def main(argv=None):
    args = parse(__doc__, argv, steps=500, train_graphs=4000, test_graphs=2000, lr=3e-3)
    train_seed, test_seed = data_seeds(args)
    sets = [as_set(graph) for graph in random_graphs(args.train_graphs, train_seed)]
    test = [as_set(graph) for graph in random_graphs(args.test_graphs, test_seed)]
    test = Batch.from_data_list(test).to(args.device)

    width = 64
    encoders = {
        "vertex": nn.Linear(MAX_VERTICES + 2, width),
        "edge": nn.Linear(MAX_VERTICES + 1, width),
    }
    network = pyg_sets.create_model(
        "context",
        width,
        len(RULES),
        stages=2,
        element_channels=[width],
        reduce="mean",
        norm="batch",
    )
    model = nn.Sequential(TypeEncoder(encoders), network).to(args.device)
    train(model, loss, batches(sets, 32, args.device), args.steps, args.lr)

    with torch.no_grad():
        predicted = model(test).argmax(1)
    commonest = torch.cat([data.y for data in sets]).mode().values.item()
    return report(
        "Accuracy",
        {
            "set network": accuracy(predicted, test.y),
            "baseline: commonest class": accuracy(commonest, test.y),
        },
    )


if __name__ == "__main__":
    main()
