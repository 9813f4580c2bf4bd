"""Whole networks, and the registry that finds them by name."""

from pyg_sets.models.attention_mil import AttentionMIL
from pyg_sets.models.base import Encoding, InputSite, SetModel
from pyg_sets.models.context import ContextNetwork
from pyg_sets.models.deep_sets import DeepSets
from pyg_sets.models.hierarchy import HierarchicalModel, Partition
from pyg_sets.models.matching import MatchingNetwork
from pyg_sets.models.pointnet import PointNet, PointNetVanilla
from pyg_sets.models.pointnet2 import PointNet2
from pyg_sets.models.pointnet2_lite import PointNet2Lite
from pyg_sets.models.pointnext import PointNeXt
from pyg_sets.models.registry import create_model, list_models, model_class, register_model
from pyg_sets.models.relation import RelationNetwork
from pyg_sets.models.set_transformer import SetTransformer
from pyg_sets.models.simple import Simple
from pyg_sets.models.statistician import Elbo, NeuralStatistician

__all__ = [
    "AttentionMIL",
    "ContextNetwork",
    "DeepSets",
    "Elbo",
    "Encoding",
    "HierarchicalModel",
    "InputSite",
    "MatchingNetwork",
    "NeuralStatistician",
    "Partition",
    "PointNeXt",
    "PointNet",
    "PointNet2",
    "PointNet2Lite",
    "PointNetVanilla",
    "RelationNetwork",
    "SetModel",
    "SetTransformer",
    "Simple",
    "create_model",
    "list_models",
    "model_class",
    "register_model",
]
