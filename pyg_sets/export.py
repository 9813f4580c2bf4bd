"""Models as programs on plain tensors, for ``torch.export`` and ONNX."""

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from pyg_sets.data import SetLayout
from pyg_sets.data.tracing import is_exporting
from pyg_sets.models import SetModel

__all__ = ["TensorModel", "export"]


class TensorModel(nn.Module):
    """A model that takes ``x``, ``sizes`` and any ``condition`` in place of a ``Batch``.

    ``x`` is ``pos``, ``normal`` and ``x`` side by side, with one set after another. ``sizes`` has
    the number of rows of each set.
    """

    def __init__(self, model: SetModel) -> None:
        super().__init__()
        self.model = model
        self.training = model.training

    def forward(self, x: Tensor, sizes: Tensor, condition: Tensor | None = None) -> Tensor:
        if not is_exporting():
            sets = SetLayout.of(x, SetLayout.from_sizes(sizes, x.device))
            return self.model.compute(x, sets, condition)[0]
        if self.model.training:
            raise ValueError("only a model in eval mode can be exported: call model.eval() first")
        # An exported program cannot raise our errors, but searches must not get bad sizes.
        valid = (sizes.sum() == x.size(0)) & (sizes.min() >= 0)
        torch._assert_async(valid, "sizes must be 0 or more, and add up to the rows of x")
        return self.model.compute(x, SetLayout.traced(sizes, x.size(0)), condition)[0]


def export(model: SetModel) -> ExportedProgram:
    """Trace :class:`TensorModel` for any number of sets of any sizes.

    Pass the result to ``torch.export.save`` or, for a model without searches, to
    ``torch.onnx.export``.

    >>> from pyg_sets import create_model
    >>> program = export(create_model("simple", 3, 4).eval())
    >>> program.module()(torch.randn(9, 3), torch.tensor([2, 7])).shape
    torch.Size([2, 4])
    """
    like = next(model.parameters()).detach()
    sizes = torch.tensor([20, 10, 7], device=like.device)
    inputs = [like.new_zeros(37, model.in_channels), sizes]
    if model.condition_channels:
        inputs.append(like.new_zeros(3, model.condition_channels))
    shapes = tuple({0: Dim.DYNAMIC} for _ in inputs)
    return torch.export.export(TensorModel(model), tuple(inputs), dynamic_shapes=shapes)
