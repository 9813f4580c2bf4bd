"""A PyG graph network with our blocks: a relation layer, pools as `aggr`, and a pool as readout."""

import torch
from common import accuracy, batches, data_seeds, parse, report, train
from random_graphs import RULES, random_graphs
from torch.nn.functional import cross_entropy
from torch_geometric.data import Batch
from torch_geometric.nn import SAGEConv

from pyg_sets.nn import AttentionPool, MultiPool, Relation, SharedMLP


class GNN(torch.nn.Module):
    def __init__(self, classes, width=32):
        super().__init__()
        self.relation = Relation(SharedMLP([2 * 2, width, width]), reduce="sum")
        self.conv = SAGEConv(width, width, aggr=MultiPool(["mean", "max"]))
        self.readout = MultiPool(["mean", AttentionPool(width, heads=4, gated=True)])
        self.head = SharedMLP([2 * width, width, classes], plain_last=True)

    def forward(self, data):
        # Without `edge_index`, the same layer would relate every pair of a graph's vertices.
        x = self.relation(data.pos, data.batch, edge_index=data.edge_index)
        x = self.conv(x, data.edge_index).relu()
        return self.head(self.readout(x, data.batch))


def loss(model, data):
    return cross_entropy(model(data), data.y)


def main(argv=None):
    args = parse(__doc__, argv, steps=500, train_graphs=4000, test_graphs=2000, lr=5e-3)
    train_seed, test_seed = data_seeds(args)
    graphs = random_graphs(args.train_graphs, train_seed)
    test = Batch.from_data_list(random_graphs(args.test_graphs, test_seed)).to(args.device)

    model = GNN(len(RULES)).to(args.device)
    train(model, loss, batches(graphs, 32, args.device), args.steps, args.lr)

    with torch.no_grad():
        predicted = model(test).argmax(1)
    commonest = torch.cat([graph.y for graph in graphs]).mode().values.item()
    return report(
        "Accuracy",
        {
            "graph network": accuracy(predicted, test.y),
            "baseline: commonest class": accuracy(commonest, test.y),
        },
    )


if __name__ == "__main__":
    main()
