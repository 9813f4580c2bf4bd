"""What every model shares: reading a ``Batch``, the head, and the record of its options."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn.inits import reset

from pyg_sets import ops
from pyg_sets.data import SetLayout, element_features
from pyg_sets.nn.dense import SharedMLP, check_channels, join


class Encoding(NamedTuple):
    """What a model's body hands to its head.

    Attributes:
        pooled: One row per set.
        elements: One row per element; needed only with ``level="element"``.
        penalty: A term to add to the training loss.
        scores: Each element's attention weight.
    """

    pooled: Tensor
    elements: Tensor | None = None
    penalty: Tensor | None = None
    scores: Tensor | None = None


class InputSite(NamedTuple):
    """From its column ``start``, ``linear`` reads the model's input channels from ``first`` on."""

    linear: nn.Linear
    start: int = 0
    first: int = 0


class SetModel(nn.Module):
    """A body that encodes sets, and an MLP head that turns the encoding into logits.

    A subclass builds its body, calls :meth:`build_head`, and defines :meth:`encode` and
    :meth:`input_sites`. With ``level="set"`` the head reads ``[pooled, condition]``; with
    ``level="element"`` it reads ``[pooled, condition, element]`` for each element.

    Attributes:
        geometric: Whether the model needs ``pos`` and takes ``pos_channels``.
        name: The name in the registry, if the class has one.
        options: Every argument of the constructor, defaults included.
        metadata: Anything JSON can hold that should be saved with the model. Under ``"masked"``,
            ``[start, stop]`` pairs give the classes whose logits are −∞.
    """

    geometric: ClassVar[bool] = False
    name: str | None = None
    options: dict[str, Any]
    head: SharedMLP

    def __init_subclass__(cls) -> None:
        cls.name = None  # A subclass of a registered model is another model.
        if "__init__" not in vars(cls):
            return
        build, signature = cls.__init__, inspect.signature(cls.__init__)

        @functools.wraps(build)
        def build_and_record(self: SetModel, *args: Any, **kwargs: Any) -> None:
            build(self, *args, **kwargs)
            bound = signature.bind(self, *args, **kwargs)
            bound.apply_defaults()
            given = dict(list(bound.arguments.items())[1:])
            for key, parameter in signature.parameters.items():
                if parameter.kind is parameter.VAR_KEYWORD:
                    given |= given.pop(key)
            self.options = {key: _plain(value) for key, value in given.items()}

        cls.__init__ = build_and_record  # type: ignore[method-assign]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        level: str = "set",
        condition_channels: int = 0,
        pos_channels: int = 0,
    ) -> None:
        super().__init__()
        check_channels(in_channels=in_channels, out_channels=out_channels)
        if level not in ("set", "element"):
            raise ValueError(f"level must be 'set' or 'element', got {level!r}")
        if condition_channels < 0:
            raise ValueError(f"condition_channels must be 0 or more, got {condition_channels}")
        if self.geometric and not 0 < pos_channels <= in_channels:
            raise ValueError(
                f"pos_channels must be from 1 to in_channels ({in_channels}), which counts pos "
                f"too; got {pos_channels}"
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.level = level
        self.condition_channels = condition_channels
        self.pos_channels = pos_channels
        self.metadata: dict[str, Any] = {}

    @property
    def config(self) -> dict[str, Any]:
        """The arguments with which :func:`create_model` builds this architecture again."""
        if self.name is None:
            raise ValueError(
                f"{type(self).__name__} has no name to be rebuilt by: call "
                "pyg_sets.models.register_model on it"
            )
        return {"name": self.name, **self.options}

    def build_head(
        self,
        pooled_channels: int,
        element_channels: int,
        hidden_channels: Sequence[int],
        *,
        norm: str | None = None,
        act: str = "relu",
        dropout: float = 0.0,
    ) -> None:
        """Make the head for an :class:`Encoding` of the given widths."""
        own = element_channels if self.level == "element" else 0
        widths = [pooled_channels + self.condition_channels + own, *hidden_channels]
        self.head = SharedMLP(
            [*widths, self.out_channels], norm=norm, act=act, dropout=dropout, plain_last=True
        )

    def encode(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> Encoding:
        """The body: from ``[elements, in_channels]``, whose rows may be in any order."""
        raise NotImplementedError

    def input_sites(self) -> list[InputSite]:
        """Every place that reads the input, so that it can grow."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def forward(self, data: Data, return_penalty: bool = False) -> Any:
        """Logits, one row per set or per element; with ``return_penalty``, also the loss term."""
        logits, penalty = self.compute(*self.read(data))
        return (logits, penalty) if return_penalty else logits

    def compute(
        self, x: Tensor, sets: SetLayout, condition: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits and the penalty, from what :meth:`read` returns."""
        pooled, elements, penalty, _ = self.encode(x, sets, condition)
        context = join(pooled, condition)
        if self.level == "set":
            logits = self.head(context)
        else:
            assert elements is not None
            table = self.head[0].project(context, elements.size(1))
            logits = self.head(elements, lookup=ops.Lookup(table, sets.batch))
        for start, stop in self.metadata.get("masked", ()):
            hidden = logits.new_full((len(logits), stop - start), -torch.inf)
            logits = logits.slice_scatter(hidden, 1, start, stop)
        return logits, logits.new_zeros(()) if penalty is None else penalty

    def read(self, data: Data) -> tuple[Tensor, SetLayout, Tensor | None]:
        """Check ``data``; return its elements, their layout and its condition.

        Numbers are converted to the model's dtype, so float64 arrays feed a float32 model.
        """
        x = element_features(data)
        if self.geometric and (data.pos is None or data.pos.shape[1:] != (self.pos_channels,)):
            found = "none" if data.pos is None else f"shape {list(data.pos.shape)}"
            raise ValueError(
                f"{type(self).__name__} needs data.pos of shape [elements, {self.pos_channels}], "
                f"got {found}"
            )
        if x.size(1) != self.in_channels:
            raise ValueError(
                f"the model takes {self.in_channels} channels, but pos, normal and x together "
                f"have {x.size(1)}"
            )
        dtype = self.fused("head")[-1].linear.weight.dtype
        sets = SetLayout.from_data(data, x)
        if not self.condition_channels:
            return x.to(dtype), sets, None
        condition, shape = (
            getattr(data, "condition", None),
            [sets.num_sets, self.condition_channels],
        )
        # PyG joins the sets' one-dimensional conditions end to end.
        if condition is None or list(condition.shape) not in (shape, [shape[0] * shape[1]]):
            found = "none" if condition is None else f"shape {list(condition.shape)}"
            raise ValueError(f"the model needs data.condition of shape {shape}, got {found}")
        return x.to(dtype), sets, condition.reshape(shape).to(dtype)

    def fused(self, name: str) -> SharedMLP:
        """The part ``name``, which the model does more with than call."""
        if not isinstance(part := getattr(self, name), SharedMLP):
            raise TypeError(
                f"{name} must be a pyg_sets.nn.SharedMLP, got {type(part).__name__}: for another "
                "network, subclass the model, or put it after model.embed(data)"
            )
        return part

    def split(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """A geometric model's input as positions and the other features, if there are any."""
        if self.pos_channels == self.in_channels:
            return x, None
        return x[:, : self.pos_channels], x[:, self.pos_channels :]

    def encode_data(self, data: Data) -> Encoding:
        """The body's output for ``data``."""
        return self.encode(*self.read(data))

    def embed(self, data: Data) -> Tensor:
        """One vector per set: the pooled row that the head reads."""
        return self.encode_data(data).pooled

    def critical_points(self, data: Data) -> Tensor:
        """Which elements the pooled rows depend on, to first order. Under a max: the winners."""
        with torch.inference_mode(False), torch.enable_grad():
            x, sets, condition = self.read(data.clone())
            x = x.detach().requires_grad_()
            pooled = self.encode(x, sets, condition).pooled
            # Unequal weights, so that the channels' gradients do not cancel.
            weights = torch.linspace(1, 2, pooled.size(1)).to(pooled)
            (slope,) = torch.autograd.grad((pooled * weights).sum(), x)
        return (slope != 0).any(1)


def _plain(value: Any) -> Any:
    """A copy of an option, as JSON would give it back."""
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return value.item() if hasattr(value, "item") else value
