"""More inputs, outputs and width for a trained network, and the means to train it afterwards."""

from pyg_sets.grow.extending import extend
from pyg_sets.grow.freezing import frozen
from pyg_sets.grow.losses import distillation_loss, masked_loss
from pyg_sets.grow.masking import masked_classes, unmask
from pyg_sets.grow.optimizers import carry_optimizer
from pyg_sets.grow.record import Growth, growth_of
from pyg_sets.grow.samples import old_inputs, pad_inputs, pad_sample, pad_targets
from pyg_sets.grow.side import SideNetworks

__all__ = [
    "Growth",
    "SideNetworks",
    "carry_optimizer",
    "distillation_loss",
    "extend",
    "frozen",
    "growth_of",
    "masked_classes",
    "masked_loss",
    "old_inputs",
    "pad_inputs",
    "pad_sample",
    "pad_targets",
    "unmask",
]
