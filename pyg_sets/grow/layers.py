"""Rows and columns for single layers, and what is known about the layers between them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from pyg_sets.grow.masking import MASK, layer_mask
from pyg_sets.grow.record import spread
from pyg_sets.grow.request import Request
from pyg_sets.ops.library import at_least_float32


class Form(NamedTuple):
    """A linear map's size attributes, the axes of its weight, and the channel axis of its data."""

    reads: str
    writes: str
    in_axis: int = 1
    out_axis: int = 0
    data_dim: int = -1


_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_CHANNELS = "in_channels", "out_channels"
_FORMS: dict[type, Form] = {
    nn.Linear: Form("in_features", "out_features"),
    pyg.Linear: Form(*_CHANNELS),
    **{cls: Form("num_embeddings", "embedding_dim", 0, 1) for cls in EMBEDDINGS},
    **{cls: Form(*_CHANNELS, 1, 0, -2 - i) for i, cls in enumerate(_CONVOLUTIONS)},
    **{cls: Form(*_CHANNELS, 0, 1, -2 - i) for i, cls in enumerate(_TRANSPOSED)},
}
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_ELEMENTWISE = (
    *(nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU),
    *(nn.SiLU, nn.Mish, nn.Tanh, nn.Hardtanh, nn.Sigmoid, nn.Hardsigmoid, nn.Hardswish),
    *(nn.LogSigmoid, nn.Softplus, nn.Softsign, nn.Tanhshrink, *DROPOUTS),
)
# These keep a convolution's channels apart, but would mix a linear layer's.
_SPATIAL = (
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d),
    *(nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d, nn.Upsample),
    *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
)
# Layers with numbers of their own for each channel, and the attribute that counts the channels.
_PER_CHANNEL: dict[type, str] = {
    **dict.fromkeys((nn.BatchNorm1d, nn.SyncBatchNorm, pyg.InstanceNorm), "num_features"),
    **dict.fromkeys((pyg.BatchNorm, pyg.GraphNorm), "in_channels"),
    nn.PReLU: "num_parameters",
}
_PER_SPATIAL_CHANNEL = dict.fromkeys(
    (nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    "num_features",
)
_ACROSS_CHANNELS = (
    *(nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.LocalResponseNorm, pyg.LayerNorm),
    *(nn.Softmax, nn.LogSoftmax, nn.GLU),
)
_FEWEST_TO_CENTRE = 16


def acts_as(layer: Any, *classes: type) -> bool:
    """Whether ``layer`` is one of ``classes``, or of a subclass that computes the same."""
    return any(isinstance(layer, cls) and type(layer).forward is cls.forward for cls in classes)  # type: ignore[attr-defined]


def form_of(layer: Any) -> Form | None:
    """The form of a linear map; ``None`` for any other layer."""
    return next((form for cls, form in _FORMS.items() if acts_as(layer, cls)), None)


class Editor:
    """Grows the layers of ``root`` in place, and notes each tensor's new places in ``blocks``."""

    def __init__(self, root: nn.Module) -> None:
        self.blocks: dict[str, list[list[int]]] = {}
        self._names = {id(module): name for name, module in root.named_modules()}
        self._uses = Counter(id(p) for _, p in root.named_parameters(remove_duplicate=False))

    def describe(self, layer: Any) -> str:
        name = self._names.get(id(layer))
        return f"{name!r} ({type(layer).__name__})" if name else type(layer).__name__

    def refuse(self, layer: Any, reason: str) -> NoReturn:
        raise ValueError(
            f"cannot grow exactly: {self.describe(layer)} {reason}. Side networks grow any module: "
            "pass example="
        )

    def form(self, layer: Any) -> Form:
        """The form of a linear map that can grow."""
        form = form_of(layer)
        assert form is not None
        if isinstance(layer.weight, nn.UninitializedParameter):
            raise ValueError(f"{self.describe(layer)} has no weights yet: run it once first")
        if not isinstance(layer.weight, nn.Parameter):
            self.refuse(layer, "computes its weight from other tensors")
        if getattr(layer, "groups", 1) != 1:
            self.refuse(layer, "has groups, which more channels would regroup")
        if getattr(layer, "max_norm", None) is not None:
            self.refuse(layer, "rescales its rows in place, by max_norm")
        return form

    def widths(self, layer: Any) -> tuple[int, int]:
        form = self.form(layer)
        return layer.weight.size(form.in_axis), layer.weight.size(form.out_axis)

    def add_inputs(self, layer: Any, places: Sequence[int]) -> None:
        """Columns of zeros. An embedding's new tokens start at the mean token."""
        form = self.form(layer)
        new: Tensor | float = 0.0
        if isinstance(layer, EMBEDDINGS):
            new = _mean(layer.weight, 0, [] if layer.padding_idx is None else [layer.padding_idx])
        self._insert(layer, "weight", form.in_axis, places, new)
        setattr(layer, form.reads, layer.weight.size(form.in_axis))

    def add_units(self, layer: Any, count: int) -> None:
        """Random rows on the scale of the old ones."""
        form = self.form(layer)
        old = at_least_float32(layer.weight.detach()).movedim(form.out_axis, 0)
        rows = torch.randn(count, old[0].numel(), dtype=old.dtype, device=old.device)
        if rows.size(1) >= _FEWEST_TO_CENTRE:
            # After a ReLU all inputs are positive, and a row with a negative sum would start dead.
            rows -= rows.mean(1, keepdim=True)
        scale = old.square().mean().sqrt()
        rows *= torch.where(scale > 0, scale, rows.size(1) ** -0.5)
        self._add_rows(layer, count, rows.view(-1, *old.shape[1:]).movedim(0, form.out_axis), 0.0)

    def add_outputs(self, layer: Any, request: Request, kind: str, masked: Sequence[int]) -> None:
        """Rows that leave the old outputs their meaning. ``masked`` classes are not in the mean."""
        form, width = self.form(layer), self.widths(layer)[1]
        offset = request.offset(kind, width - len(masked))
        if kind != "regression" and getattr(layer, "bias", None) is None:
            if isinstance(layer, EMBEDDINGS):
                self.refuse(layer, f"has no bias to hold new {kind} outputs down")
            layer.bias = nn.Parameter(layer.weight.new_zeros(width))
        if kind == "softmax":
            rows = _mean(layer.weight, form.out_axis, masked)
            self._add_rows(layer, request.outputs, rows, _mean(layer.bias, 0, masked) + offset)
        else:
            self._add_rows(layer, request.outputs, 0.0, offset)

    def pass_through(
        self, layer: Any, places: Sequence[int], width: int, dim: int, *, raw: bool = False
    ) -> None:
        """Let ``layer``, which had ``width`` channels on axis ``dim``, take more at ``places``.

        ``raw`` channels are inputs, taken to be standardised; others resemble the old ones.
        """
        spatial = dim != -1
        if acts_as(layer, *_ELEMENTWISE) or (spatial and acts_as(layer, *_SPATIAL)):
            return
        if acts_as(layer, nn.PReLU) and layer.num_parameters == 1:
            return
        known = _PER_CHANNEL | (_PER_SPATIAL_CHANNEL if spatial else {})
        size = next((name for cls, name in known.items() if acts_as(layer, cls)), None)
        if size is None:
            mixes = isinstance(layer, _ACROSS_CHANNELS)
            self.refuse(layer, f"{'works' if mixes else 'may work'} across the axis that grows")
        if getattr(layer, size) != width:
            self.refuse(layer, f"has {getattr(layer, size)} channels, but {width} grow")
        setattr(layer, size, width + len(places))
        for inner in layer.children():
            self.pass_through(inner, places, width, dim, raw=raw)
        for name, old in [*layer.named_parameters(recurse=False), *layer.named_buffers("", False)]:
            if old.dim():
                like_old = isinstance(layer, nn.PReLU) or (name == "running_var" and not raw)
                start = float(name not in ("bias", "running_mean"))
                self._insert(layer, name, 0, places, _mean(old, 0, []) if like_old else start)

    def _add_rows(self, layer: Any, count: int, rows: Tensor | float, bias: Tensor | float) -> None:
        form, width = self.form(layer), self.widths(layer)[1]
        places = range(width, width + count)
        self._insert(layer, "weight", form.out_axis, places, rows)
        if getattr(layer, "bias", None) is not None:
            self._insert(layer, "bias", 0, places, bias)
        if (mask := layer_mask(layer)) is not None:
            setattr(layer, MASK, spread(mask, 0, places, False))
        setattr(layer, form.writes, width + count)

    def _insert(
        self, layer: Any, name: str, dim: int, places: Sequence[int], new: Tensor | float
    ) -> None:
        old = getattr(layer, name)
        path = ".".join(filter(None, (self._names[id(layer)], name)))
        block = self.blocks.setdefault(path, [[] for _ in old.shape])
        if self._uses.pop(id(old), 0) > 1 or block[dim]:
            self.refuse(layer, f"uses its {name} in more than one place")
        block[dim] = list(places)
        grown = spread(old.detach(), dim, places, new)
        setattr(layer, name, nn.Parameter(grown) if isinstance(old, nn.Parameter) else grown)


def _mean(tensor: Tensor, dim: int, without: Sequence[int]) -> Tensor:
    kept = sorted(set(range(tensor.size(dim))) - set(without)) or [0]
    index = torch.tensor(kept, device=tensor.device)
    return at_least_float32(tensor.detach()).index_select(dim, index).mean(dim, keepdim=True)
