import torch
from torch_geometric.nn import MLP

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.nn import (
    AttentionPool,
    CrossAttention,
    DeepSetsPool,
    InducedAttention,
    MultiPool,
    Pool,
    SeedPool,
    SelfAttention,
    SetAggregation,
    SharedMLP,
    TreePool,
)
from tests.contract.case import CHANNELS, Case


def pool(build):
    return Case(build, "set", lambda layer, x, batch, size: layer(x, batch, dim_size=size))


def own_pool():
    layer = SetAggregation()
    layer.pool = ops.pool
    return layer


def crossed(layer, x, batch, size):
    sets = SetLayout.of(x, batch, size=size)
    return layer(x, x[:, :3].flip(0), sets, sets.batch.flip(0))


def on_complete_graphs(layer, x, batch, size):
    batch = SetLayout.of(x, batch, size=size).batch
    return layer(x, edge_index=(batch[:, None] == batch).nonzero().T)


CASES = {
    "SetAggregation": pool(own_pool),
    "Pool": pool(lambda: Pool("logsumexp")),
    "MultiPool": pool(lambda: MultiPool(["mean", "max", "std"], CHANNELS, 4)),
    "DeepSetsPool": pool(lambda: DeepSetsPool(SharedMLP([CHANNELS, 8]), SharedMLP([8, 4]))),
    "DeepSetsPool-layer-norm": pool(
        lambda: DeepSetsPool(
            MLP([CHANNELS, 8, 8], norm="layer_norm"), MLP([8, 6, 4], norm="layer_norm")
        )
    ),
    "AttentionPool": pool(lambda: AttentionPool(CHANNELS, heads=CHANNELS, gated=True)),
    "TreePool": pool(lambda: TreePool(torch.logaddexp)),
    "SeedPool": pool(lambda: SeedPool(CHANNELS, 4, seeds=2)),
    "SelfAttention": Case(lambda: SelfAttention(CHANNELS, 8, heads=2)),
    "SelfAttention-graph": Case(
        lambda: SelfAttention(CHANNELS, 4, heads=2, form="bare"), call=on_complete_graphs
    ),
    "CrossAttention": Case(
        lambda: CrossAttention(CHANNELS, 6, source_channels=3, heads=3, norm="post"), call=crossed
    ),
    "InducedAttention": Case(lambda: InducedAttention(CHANNELS, 8, inducing_points=3, heads=2)),
}
