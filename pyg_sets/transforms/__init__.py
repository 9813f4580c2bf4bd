"""Sampling, normalising and augmenting, for one ``Data`` or a whole ``Batch`` on any device.

Each set of a batch gets its own random draw, from torch's generator. Given a batch from
``SetDataset.batch`` or ``pyg_sets.data``, no transform waits for the device.
"""

from pyg_sets.transforms.augment import Augment, Jitter, RandomRotate, RandomScale, RandomShift
from pyg_sets.transforms.normalize import Normalize
from pyg_sets.transforms.sampling import RandomPoints, SampleMesh

__all__ = [
    "Augment",
    "Jitter",
    "Normalize",
    "RandomPoints",
    "RandomRotate",
    "RandomScale",
    "RandomShift",
    "SampleMesh",
]
