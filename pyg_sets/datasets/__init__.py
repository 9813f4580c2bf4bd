"""Everything between files and batches: readers, the cache, splits and preprocessing."""

from pyg_sets.datasets.cloud import Cloud
from pyg_sets.datasets.dataset import SetDataset
from pyg_sets.datasets.inputs import open_inputs
from pyg_sets.datasets.inspection import inspect_data
from pyg_sets.datasets.messages import BadFilesError, DataWarning
from pyg_sets.datasets.opening import Splits, open_data
from pyg_sets.datasets.published import ModelNet, ShapeNetPart
from pyg_sets.datasets.readers import read_cloud
from pyg_sets.datasets.schema import Schema

__all__ = [
    "BadFilesError",
    "Cloud",
    "DataWarning",
    "ModelNet",
    "Schema",
    "SetDataset",
    "ShapeNetPart",
    "Splits",
    "inspect_data",
    "open_data",
    "open_inputs",
    "read_cloud",
]
