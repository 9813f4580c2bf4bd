"""Losses for a grown model: labels that are partly missing, and the old model as a teacher."""

import torch
from torch import Tensor
from torch.nn import functional

from pyg_sets.grow.request import check_kind
from pyg_sets.ops.library import at_least_float32


def masked_loss(
    outputs: Tensor,
    targets: Tensor,
    kind: str = "softmax",
    *,
    known: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The mean loss over what is labelled. Masked classes, whose logits are −∞, are left out.

    Args:
        outputs: ``[..., outputs]``.
        targets: For ``"softmax"`` a class id per row, negative where there is none. Otherwise a
            number per output, NaN where there is none.
        kind: Cross-entropy for ``"softmax"``, binary cross-entropy for ``"sigmoid"``, squared error
            for ``"regression"``.
        known: Booleans that broadcast to ``outputs``: those that a row's label says anything about.
            An old sample that may belong to a new class knows only the old ones.
        label_smoothing: The share of a label that is spread over the classes that count.

    >>> masked_loss(torch.zeros(1, 2), torch.tensor([[3.0, torch.nan]]), "regression").item()
    9.0
    """
    check_kind(kind)
    expected = outputs.shape[:-1] if kind == "softmax" else outputs.shape
    if targets.shape != expected or (kind == "softmax" and targets.is_floating_point()):
        what = "integer class ids" if kind == "softmax" else "targets"
        raise ValueError(
            f"a {kind} loss needs {what} of shape {list(expected)}, got {targets.dtype} "
            f"{list(targets.shape)}; pad_targets widens old targets"
        )
    outputs = at_least_float32(outputs)
    counted = torch.ones_like(outputs, dtype=torch.bool) if known is None else known
    if kind != "regression":
        counted = counted & ~outputs.isneginf()
    if kind == "softmax":
        surprise = -_log_softmax(outputs, counted)
        ids = targets.long().clamp(min=0).unsqueeze(-1)
        even = surprise.sum(-1, keepdim=True) / counted.sum(-1, keepdim=True).clamp(min=1)
        losses = surprise.gather(-1, ids).lerp(even, label_smoothing)
        return _mean(losses, counted.gather(-1, ids) & (targets >= 0).unsqueeze(-1))
    counted = counted & ~targets.isnan()
    outputs, targets = (torch.where(counted, t, 0).to(outputs.dtype) for t in (outputs, targets))
    if kind == "regression":
        return _mean((outputs - targets).square(), counted)
    targets = targets + label_smoothing * (0.5 - targets)
    losses = functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
    return _mean(losses, counted)


def distillation_loss(
    outputs: Tensor, old_outputs: Tensor, kind: str = "softmax", *, temperature: float = 2.0
) -> Tensor:
    """How far a grown model's old outputs are from the old model's (Hinton et al., 2015).

    It needs no labels, so new samples serve as well as old ones (Li and Hoiem, 2016). It is 0
    straight after growth. For classes it is the Kullback–Leibler divergence over the old classes
    at ``temperature``, times its square; for regression, the squared error.

    >>> distillation_loss(torch.tensor([[1.0, 2.0, 9.0]]), torch.tensor([[1.0, 2.0]])).item()
    0.0
    """
    check_kind(kind)
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    if outputs.shape[:-1] != old_outputs.shape[:-1] or outputs.size(-1) < old_outputs.size(-1):
        raise ValueError(
            "expected the grown model's outputs and then the old model's for the same rows, got "
            f"shapes {list(outputs.shape)} and {list(old_outputs.shape)}"
        )
    student = at_least_float32(outputs[..., : old_outputs.size(-1)])
    teacher = old_outputs.detach().to(student.dtype)
    if kind == "regression":
        return (student - teacher).square().sum() / max(teacher.numel(), 1)
    counted = ~(teacher.isneginf() | student.isneginf())
    if kind == "sigmoid":  # Each output is a softmax over itself and 0.
        student, teacher = (
            functional.pad(torch.where(counted, t, 0).unsqueeze(-1), (0, 1))
            for t in (student, teacher)
        )
        counted = counted.unsqueeze(-1).expand_as(student)
    log_q, log_p = (_log_softmax(t / temperature, counted) for t in (student, teacher))
    return temperature**2 * _mean((log_p.exp() * (log_p - log_q)).sum(-1), counted.any(-1))


def _log_softmax(logits: Tensor, counted: Tensor) -> Tensor:
    """Over the classes that count, and 0 for the others. A row without any stays finite."""
    lowest = torch.finfo(logits.dtype).min
    return torch.where(counted, torch.where(counted, logits, lowest).log_softmax(-1), 0)


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return torch.where(counted, values, 0).sum() / counted.sum().clamp(min=1)
