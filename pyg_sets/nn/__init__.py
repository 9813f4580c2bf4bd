"""Layers on packed sets: plain modules, and PyG's ``Aggregation`` and ``MessagePassing``."""

from pyg_sets.nn.abstraction import MultiScaleSetAbstraction, Points, SetAbstraction
from pyg_sets.nn.aggr.attention import AttentionPool
from pyg_sets.nn.aggr.base import SetAggregation
from pyg_sets.nn.aggr.deep_sets import DeepSetsPool
from pyg_sets.nn.aggr.multi import MultiPool
from pyg_sets.nn.aggr.reduction import Pool
from pyg_sets.nn.aggr.seeds import SeedPool
from pyg_sets.nn.aggr.tree import TreePool
from pyg_sets.nn.attention.block import AttentionBlock
from pyg_sets.nn.attention.cross import CrossAttention
from pyg_sets.nn.attention.induced import InducedAttention
from pyg_sets.nn.attention.self_attention import SelfAttention
from pyg_sets.nn.context import ContextLinear
from pyg_sets.nn.dense import Dense, SharedMLP
from pyg_sets.nn.nested import SetsOfSets
from pyg_sets.nn.propagation import FeaturePropagation
from pyg_sets.nn.relation import Relation
from pyg_sets.nn.set_norm import SetNorm, SetStandardize
from pyg_sets.nn.stages import Stage, StageNetwork
from pyg_sets.nn.subtract import SubtractContext
from pyg_sets.nn.tnet import TNet, orthogonality_penalty
from pyg_sets.nn.typed import TypeEncoder

__all__ = [
    "AttentionBlock",
    "AttentionPool",
    "ContextLinear",
    "CrossAttention",
    "DeepSetsPool",
    "Dense",
    "FeaturePropagation",
    "InducedAttention",
    "MultiPool",
    "MultiScaleSetAbstraction",
    "Points",
    "Pool",
    "Relation",
    "SeedPool",
    "SelfAttention",
    "SetAbstraction",
    "SetAggregation",
    "SetNorm",
    "SetStandardize",
    "SetsOfSets",
    "SharedMLP",
    "Stage",
    "StageNetwork",
    "SubtractContext",
    "TNet",
    "TreePool",
    "TypeEncoder",
    "orthogonality_penalty",
]
