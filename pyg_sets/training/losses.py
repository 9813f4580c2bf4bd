"""Losses that leave out masked classes and missing labels, without waiting for the device."""

from torch import Tensor
from torch_geometric.data import Batch

from pyg_sets.grow import masked_loss
from pyg_sets.models import SetModel


def task_loss(model: SetModel, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
    """The default loss: cross-entropy for integer ``y``, else squared error, plus any penalty."""
    check_labels(model, batch)
    outputs, penalty = model(batch, return_penalty=True)
    if batch.y.is_floating_point():
        return squared_error(outputs, batch.y) + penalty
    return cross_entropy(outputs, batch.y.reshape(-1).long(), label_smoothing) + penalty


def check_labels(model: SetModel, batch: Batch) -> None:
    """Raise unless ``batch.y`` suits the model's outputs. Only values on the host are read."""
    y, level, width = batch.y, model.level, model.out_channels
    if not isinstance(y, Tensor):
        raise ValueError(f"expected labels as a tensor y, got data with {sorted(batch.keys())}")
    rows = len(batch.batch) if level == "element" else batch.num_graphs
    if y.numel() != rows * (width if y.is_floating_point() else 1):
        wanted = f"{width} floating-point targets" if y.is_floating_point() else "one class id"
        raise ValueError(
            f"a model with level={level!r} needs {wanted} per {level}, "
            f"got y of shape {list(y.shape)} for {rows} {level}s"
        )
    if y.is_cpu and not y.is_floating_point() and y.numel() and y.max() >= width:
        raise ValueError(f"the model has {width} classes, but y has the class id {int(y.max())}")


def cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Mean cross-entropy over the rows whose label is not negative.

    Smoothing spreads only over classes whose logit is above −∞, so a masked class adds nothing.

    >>> logits = torch.tensor([[0.0, 0.0, -torch.inf], [9.0, 0.0, 0.0]])
    >>> cross_entropy(logits, torch.tensor([0, -1]), label_smoothing=0.2).exp().item()
    2.0
    """
    return masked_loss(logits, labels, label_smoothing=label_smoothing)


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Mean squared error over the targets that are not NaN.

    >>> squared_error(torch.zeros(2, 1), torch.tensor([3.0, torch.nan])).item()
    9.0
    """
    return masked_loss(outputs, targets.reshape(outputs.shape), "regression")
