from torch import nn
from torch_geometric.data import Batch, HeteroData

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.nn import (
    ContextLinear,
    Relation,
    SetNorm,
    SetsOfSets,
    SetStandardize,
    SharedMLP,
    Stage,
    StageNetwork,
    TypeEncoder,
)
from tests.contract.case import CHANNELS, Case


def given_mean(name, pick=lambda out: out):
    """Call with each set's mean as its context or condition."""

    def call(layer, x, batch, size):
        return pick(layer(x, batch, **{name: ops.pool(x, batch, "mean", size=size)}))

    return call


def on_complete_graph(layer, x, batch, size):
    owner = SetLayout.of(x, batch, size=size).batch
    return layer(x, batch, edge_index=(owner[:, None] == owner).nonzero().T, size=size)


def split_by_sign(layer, x, batch, size):
    """Each set as two inner sets."""
    inner = 2 * SetLayout.of(x, batch, size=size).batch + (x[:, 1] > 0)
    return layer(x, [SetLayout.of(x, inner, size=2 * size), SetLayout.equal(size, 2, x.device)])


def typed_by_sign(layer, x, batch, size):
    owner, wide = SetLayout.of(x, batch, size=size).batch, x[:, 1] > 0
    items = [HeteroData() for _ in range(size)]
    for index, item in enumerate(items):
        item["wide"].x = x[(owner == index) & wide]
        item["narrow"].x = x[(owner == index) & ~wide][:, [0, 2, 4]]
    mixed = layer(Batch.from_data_list(items))
    return ops.pool(mixed.x, ptr=mixed.ptr, reduce="mean")


def pair_mlp(*widths, extra=0, **options):
    return SharedMLP([2 * CHANNELS + extra, *widths], **options)


CASES = {
    "Relation": Case(
        lambda: Relation(pair_mlp(8, 9, 7, extra=CHANNELS, plain_last=True), reduce="sum"),
        call=given_mean("condition"),
    ),
    "Relation-max-batch-norm": Case(
        lambda: Relation(pair_mlp(8, 7, norm="batch"), reduce="max", level="set", self_pairs=False),
        "set",
    ),
    "Relation-own-network": Case(
        lambda: Relation(nn.Sequential(nn.Linear(2 * CHANNELS, 4), nn.Tanh()), self_pairs=False)
    ),
    "Relation-graph": Case(lambda: Relation(pair_mlp(6, 4), level="set"), "set", on_complete_graph),
    "ContextLinear": Case(
        lambda: ContextLinear(CHANNELS, CHANNELS, 7, norm="batch"), call=given_mean("context")
    ),
    "SetStandardize": Case(lambda: SetStandardize(CHANNELS)),
    "SetNorm": Case(lambda: SetNorm(CHANNELS, act="relu")),
    "Stage": Case(
        lambda: Stage([CHANNELS, 8, 7], context_channels=CHANNELS, norm="batch"),
        "set",
        given_mean("context", lambda out: out[1]),
    ),
    "StageNetwork": Case(
        lambda: StageNetwork(
            CHANNELS,
            [[8, 8]] * 3,
            sources=[0, 0, 1],
            condition_channels=CHANNELS,
            residual=True,
            norm="set",
            reduce="mean",
        ),
        call=given_mean("condition", lambda out: out[0]),
    ),
    "SetsOfSets": Case(
        lambda: SetsOfSets([SharedMLP([CHANNELS, 8]), Stage([8, 6], reduce="mean")]),
        "set",
        split_by_sign,
    ),
    "TypeEncoder": Case(
        lambda: TypeEncoder({"wide": nn.Linear(CHANNELS, 6), "narrow": nn.Linear(3, 6)}),
        "set",
        typed_by_sign,
    ),
}
