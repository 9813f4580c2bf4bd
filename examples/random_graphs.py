"""The data of the two graph examples: graphs in the plane, to be classified by how they grew."""

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

RULES = ("any vertex", "near vertices", "old vertices")
MAX_VERTICES = 24


def random_graphs(count, seed):
    """Graphs of 12 to 24 vertices, each of which links to two earlier ones that its rule prefers.

    The numbers of vertices and edges, the positions and the order of rows say nothing of the rule.
    """
    random, graphs = np.random.default_rng(seed), []
    for _ in range(count):
        size, rule = random.integers(12, MAX_VERTICES + 1), random.integers(len(RULES))
        pos, age = random.uniform(-1, 1, (size, 2)), random.permutation(size)
        distance = np.linalg.norm(pos[:, None] - pos, axis=2)
        liking = [0, -4 * distance, -2 * np.log1p(age)][rule] + random.gumbel(size=(size, size))
        chosen = np.where(age < age[:, None], liking, -np.inf).argsort(1)[:, -2:]
        late = np.flatnonzero(age >= 2)
        edges = torch.from_numpy(np.stack([late.repeat(2), chosen[late].ravel()]))
        pos, y = torch.from_numpy(pos).float(), torch.tensor([rule])
        graphs.append(Data(pos=pos, edge_index=to_undirected(edges), y=y))
    return graphs
