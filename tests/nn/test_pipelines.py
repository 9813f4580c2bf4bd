"""Our layers among PyG's own tools."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import to_torch_csc_tensor

from pyg_sets import nn

EDGES = torch.tensor([[3, 0, 1, 3, 0, 4], [0, 1, 1, 1, 2, 2]])
LAYERS = {
    "Relation": lambda: nn.Relation(nn.SharedMLP([8, 4, 4])),
    "SelfAttention": lambda: nn.SelfAttention(4, heads=2),
    "CrossAttention": lambda: nn.CrossAttention(4, heads=2),
    "InducedAttention": lambda: nn.InducedAttention(4, inducing_points=2),
}
CONVOLUTIONS = {
    "GCNConv": lambda aggr: pyg.GCNConv(4, 4, aggr=aggr),
    "GINConv": lambda aggr: pyg.GINConv(torch.nn.Identity(), aggr=aggr),
    "EdgeConv": lambda aggr: pyg.EdgeConv(torch.nn.Linear(8, 4), aggr=aggr),
    "TransformerConv": lambda aggr: pyg.TransformerConv(4, 4, heads=2, aggr=aggr),
    "a list of pools": lambda aggr: pyg.SAGEConv(4, 4, aggr=[aggr, "max"]),
}


def on_graph(layer, x, edges):
    sources = [x] if isinstance(layer, nn.CrossAttention) else []
    return layer(x, *sources, edge_index=edges)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_pool_replaces_pygs_in_any_convolution(name):
    ours, theirs = (CONVOLUTIONS[name](aggr) for aggr in (nn.TreePool(torch.add), "sum"))
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(5, 4)
    torch.testing.assert_close(ours(x, EDGES), theirs(x, EDGES))


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:There exist node types")
def test_a_pool_serves_sparse_and_heterogeneous_graphs():
    conv, x = pyg.SAGEConv(4, 4, aggr=nn.AttentionPool(4, gated=True)), torch.randn(5, 4)
    expected = conv(x, EDGES)
    torch.testing.assert_close(conv(x, to_torch_csc_tensor(EDGES, size=5).t()), expected)
    kind = "author", "writes", "paper"
    found = pyg.HeteroConv({kind: conv})({"author": x, "paper": x[:3]}, {kind: EDGES})
    torch.testing.assert_close(found["paper"], expected[:3])


@pytest.mark.parametrize("name", LAYERS)
def test_an_explainers_mask_reaches_every_edge(name):
    nn.AttentionBlock(4)  # PyG generates code for this class, which its subclasses could inherit.
    layer, x = LAYERS[name](), torch.randn(5, 4)
    expected = on_graph(layer, x, EDGES)
    mask = torch.ones(EDGES.size(1), requires_grad=True)
    set_masks(layer, mask, EDGES, apply_sigmoid=False)
    masked = on_graph(layer, x, EDGES)
    torch.testing.assert_close(masked, expected)
    assert torch.autograd.grad(masked.square().sum(), mask)[0].all()
    clear_masks(layer)
    torch.testing.assert_close(on_graph(layer, x, EdgeIndex(EDGES)), expected)
