"""The loss that trains a grown model of this package, and keeps what the old one knew."""

import copy

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch

from pyg_sets.grow.losses import distillation_loss, masked_loss
from pyg_sets.grow.masking import masked_classes
from pyg_sets.grow.record import growth_of
from pyg_sets.grow.samples import old_inputs
from pyg_sets.models import SetModel


def rarity(counts: Tensor, old: int) -> Tensor:
    """For each of the first ``old`` classes, its count over that of the median new one, up to 1.

    >>> rarity(torch.tensor([5, 300, 100]), old=2)
    tensor([0.0500, 1.0000, 1.0000])
    """
    shares, new = torch.ones(len(counts)), counts[old:]
    if new.any():
        shares[:old] = (counts[:old].clamp(min=1) / new[new > 0].median()).clamp(max=1)
    return shares


class GrownLoss(nn.Module):
    """``loss(model, batch)``. A batch with ``encoded``, the head's inputs, skips the body.

    Args:
        model: The grown model.
        old: The teacher. It sees each batch without the new inputs.
        label_smoothing: The share of a label that is spread over all classes.
        distill: The weight of the teacher.
        shares: The :func:`rarity` of each class. Its log is added to the logits, so that a few old
            samples do not teach the model that their classes are rare.
        recalled: Inputs of the head from :func:`recall`, and their classes.
        recalled_weight: Their part of the task's loss.
    """

    offsets: Tensor
    mask: Tensor
    rows: Tensor | None
    classes: Tensor

    def __init__(
        self,
        model: SetModel,
        old: SetModel,
        label_smoothing: float,
        distill: float,
        shares: Tensor,
        recalled: tuple[Tensor, Tensor] | None = None,
        recalled_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.kind, self.label_smoothing = growth_of(model).kind, label_smoothing
        self.distill, self.recalled_weight = distill, recalled_weight
        self.teacher = copy.deepcopy(old).eval().requires_grad_(False) if distill else None
        mask = torch.zeros(model.out_channels)
        mask[masked_classes(model)] = -torch.inf
        rows, classes = recalled or (None, None)
        buffers = {"offsets": shares.log(), "mask": mask, "rows": rows, "classes": classes}
        for name, values in buffers.items():
            self.register_buffer(name, values)

    def forward(self, model: SetModel, batch: Batch) -> Tensor:
        x, sets, condition = model.read(batch)
        if self.offsets.device != x.device:
            self.to(x.device)
        if encoded := "encoded" in batch:
            outputs, penalty = model.head(batch.encoded) + self.mask, x.new_zeros(())
        else:
            outputs, penalty = model.compute(x, sets, condition)
        loss = self._task(outputs, batch.y)
        if self.rows is not None:
            count = min(len(outputs), len(self.rows))
            chosen = torch.randint(len(self.rows), (count,), device=x.device)
            recalled = self._task(model.head(self.rows[chosen]) + self.mask, self.classes[chosen])
            loss = loss.lerp(recalled, self.recalled_weight)
        if self.teacher is not None:
            if encoded:
                taught = self.teacher.head(batch.encoded)
            else:
                taught, _ = self.teacher.compute(old_inputs(model, x), sets, condition)
            loss = loss + self.distill * distillation_loss(outputs, taught, self.kind)
        return loss + penalty

    def _task(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self.kind != "softmax":
            return masked_loss(outputs, y, self.kind)
        # Smoothing the shifted logits would lift the rare classes on every input.
        even = masked_loss(outputs, y, label_smoothing=1)
        return masked_loss(outputs + self.offsets, y).lerp(even, self.label_smoothing)
