"""Stages that pass a pooled context on, and networks of them."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest

from torch import Tensor, nn
from torch_geometric.nn.inits import reset

from pyg_sets import ops
from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.context import layout_with, with_context
from pyg_sets.nn.dense import Dense, check_channels, join
from pyg_sets.nn.set_norm import SetNorm
from pyg_sets.ops.pooling import check_reduction
from pyg_sets.ops.residual import add_residual


class Stage(nn.Module):
    r"""A context layer, further element layers, and a pool that gives the next context.

    .. math:: y_i = \operatorname{skip}(x_i) + \operatorname{mlp}([c, x_i]), \qquad
        c' = \operatorname{pool}_i y_i

    Args:
        channels: The widths of the elements, the input's first.
        context_channels: The width of :math:`c`; 0 for a stage without one.
        reduce: The pool, as in :func:`pyg_sets.ops.pool`.
        norm: ``"batch"``, ``"layer"``, ``"set"`` or ``None``, after each linear map.
        act: The activation after each norm.
        skip: ``None``, ``"identity"`` or ``"linear"``. With a skip the last layer is a bare linear
            map, so that nothing stands in the way of the sum or its gradient.

    >>> stage = Stage([3, 16, 8], context_channels=4)
    >>> y, c = stage(torch.randn(5, 3), torch.tensor([0, 0, 0, 1, 1]), context=torch.randn(2, 4))
    >>> y.shape, c.shape
    (torch.Size([5, 8]), torch.Size([2, 8]))
    """

    def __init__(
        self,
        channels: Sequence[int],
        *,
        context_channels: int = 0,
        reduce: str = "max",
        norm: str | None = None,
        act: str | nn.Module | None = "relu",
        skip: str | None = None,
    ) -> None:
        super().__init__()
        _check_stage(channels, context_channels, norm, skip)
        check_reduction(reduce)
        self.context_channels = context_channels
        self.reduce = reduce
        self.layers, self.set_norms = nn.ModuleList(), nn.ModuleList()
        shapes = list(pairwise([context_channels + channels[0], *channels[1:]]))
        for shape in shapes if skip is None else shapes[:-1]:
            if norm == "set":
                self.layers.append(Dense(*shape, act=None))
                self.set_norms.append(SetNorm(shape[1], act=act))
            else:
                self.layers.append(Dense(*shape, norm=norm, act=act))
        self.skip: nn.Module | None = None
        if skip is not None:
            self.layers.append(Dense(*shapes[-1], act=None))
            linear = skip == "linear"
            self.skip = Dense(channels[0], channels[-1], act=None) if linear else nn.Identity()

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def forward(
        self,
        x: Tensor,
        batch: Sets = None,
        *,
        context: Tensor | None = None,
        ptr: Tensor | None = None,
        size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The new elements and the next context."""
        sets = layout_with(context, x, batch, ptr, size)
        y, _ = self._run(None, x, sets, context)
        y = y if self.skip is None else add_residual(self.skip(x), y)
        return y, ops.pool(y, sets, self.reduce)

    def pool(self, x: Tensor, batch: Sets = None, *, context: Tensor | None = None) -> Tensor:
        """The next context alone, for which the last layer and the pool can be one operation."""
        sets = layout_with(context, x, batch, None, None)
        if self.skip is not None or self.set_norms:
            return self(x, sets, context=context)[1]
        x, lookup = self._run(-1, x, sets, context)
        return self._layer(-1).pool(x, sets, self.reduce, lookup=lookup)

    def element_readers(self) -> list[tuple[nn.Linear, int]]:
        """Each linear map that reads ``x``, and the column from which it does."""
        skips = [(self.skip.linear, 0)] if isinstance(self.skip, Dense) else []
        return [(self._layer(0).linear, self.context_channels), *skips]

    def _layer(self, position: int) -> Dense:
        return self.layers[position]  # type: ignore[return-value]

    def _run(
        self, count: int | None, x: Tensor, sets: SetLayout, context: Tensor | None
    ) -> tuple[Tensor, ops.Lookup | None]:
        """The layers ``[:count]``, and the context's term if none of them took it."""
        layers: list[Dense] = list(self.layers)  # type: ignore[arg-type]
        x, lookup = with_context(layers[0], self.context_channels, x, sets, context)
        for layer, norm in zip_longest(layers[:count], self.set_norms):
            x, lookup = layer(x, lookup=lookup), None
            x = x if norm is None else norm(x, sets)
        return x, lookup


def _check_stage(
    channels: Sequence[int], context_channels: int, norm: str | None, skip: str | None
) -> None:
    if len(channels) < (2 if skip is None else 3):
        needed = "an output width" if skip is None else "a hidden and an output width, for a skip"
        raise ValueError(f"a stage needs an input width and {needed}; got {list(channels)}")
    check_channels(in_channels=channels[0])
    if context_channels < 0:
        raise ValueError(f"context_channels must be 0 or more, got {context_channels}")
    if norm not in (None, "batch", "layer", "set"):
        raise ValueError(f"norm must be 'batch', 'layer', 'set' or None, got {norm!r}")
    if skip not in (None, "identity", "linear"):
        raise ValueError(f"skip must be 'identity', 'linear' or None, got {skip!r}")
    if skip == "identity" and channels[0] != channels[-1]:
        raise ValueError(
            f"an identity skip needs equal widths, got {channels[0]} and {channels[-1]}: "
            "use skip='linear'"
        )


class StageNetwork(nn.Module):
    r"""Stages in a row, each given the context that the one before pooled.

    .. math:: x^k, c^k = \operatorname{stage}_k(x^{s_k}, [c^{k-1}, q]), \qquad s_k < k

    :math:`x^0` is the input, and :math:`q` an optional condition with one row per set.

    Args:
        in_channels: The width of the input.
        channels: For each stage, the widths of its layers.
        sources: For each stage, whose elements it takes: 0 for the input, ``k`` for those of the
            ``k``-th stage. Or ``"previous"`` or ``"input"`` for all of them.
        condition_channels: The width of :math:`q`.
        residual: Give each stage a skip: the identity, or a linear map where the width changes or
            the stage reads the input. For depth, add ``norm="set"``.

    The other options are those of :class:`Stage`.

    >>> network = StageNetwork(3, [[16], [16, 16], [32]], sources=[0, 0, 1])
    >>> y, c = network(torch.randn(5, 3), torch.tensor([0, 0, 0, 1, 1]))
    >>> y.shape, c.shape
    (torch.Size([5, 32]), torch.Size([2, 32]))
    """

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[Sequence[int]],
        *,
        sources: str | Sequence[int] = "previous",
        condition_channels: int = 0,
        residual: bool = False,
        reduce: str = "max",
        norm: str | None = None,
        act: str | nn.Module | None = "relu",
    ) -> None:
        super().__init__()
        if not channels or not all(isinstance(c, Sequence) and c for c in channels):
            raise ValueError(f"channels needs a list of widths for each stage, got {channels}")
        self.sources = _sources(sources, len(channels))
        self.stages = nn.ModuleList()
        widths = [in_channels]
        for source, own in zip(self.sources, channels, strict=True):
            skip = "identity" if source and widths[source] == own[-1] else "linear"
            stage = Stage(
                [widths[source], *own],
                context_channels=(widths[-1] if self.stages else 0) + condition_channels,
                reduce=reduce,
                norm=norm,
                act=act,
                skip=skip if residual else None,
            )
            self.stages.append(stage)
            widths.append(own[-1])

    def reset_parameters(self) -> None:
        reset(self.stages)

    def forward(
        self,
        x: Tensor,
        batch: Sets = None,
        *,
        condition: Tensor | None = None,
        ptr: Tensor | None = None,
        size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The last stage's elements and context."""
        sets = layout_with(condition, x, batch, ptr, size)
        x, context = self._last_inputs(x, sets, condition)
        return self.stages[-1](x, sets, context=context)

    def pool(self, x: Tensor, batch: Sets = None, *, condition: Tensor | None = None) -> Tensor:
        """The last context alone, as :meth:`Stage.pool`."""
        sets = layout_with(condition, x, batch, None, None)
        x, context = self._last_inputs(x, sets, condition)
        return self._stage(-1).pool(x, sets, context=context)

    def element_readers(self) -> list[tuple[nn.Linear, int]]:
        """Each linear map that reads the input, and the column from which it does."""
        stages = [self._stage(k) for k, source in enumerate(self.sources) if source == 0]
        return [reader for stage in stages for reader in stage.element_readers()]

    def _stage(self, position: int) -> Stage:
        return self.stages[position]  # type: ignore[return-value]

    def _last_inputs(
        self, x: Tensor, sets: SetLayout, condition: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Run all stages but the last. Elements are made and kept only for later readers."""
        elements, context = {0: x}, condition
        stages: list[Stage] = list(self.stages)  # type: ignore[arg-type]
        for number, source in enumerate(self.sources[:-1], start=1):
            stage, wanted = stages[number - 1], self.sources[number:]
            x = elements[source] if source in wanted else elements.pop(source)
            if number in wanted:
                elements[number], pooled = stage(x, sets, context=context)
            else:
                pooled = stage.pool(x, sets, context=context)
            context = pooled if condition is None else join(pooled, condition)
        return elements[self.sources[-1]], context


def _sources(sources: str | Sequence[int], count: int) -> list[int]:
    named = {"previous": list(range(count)), "input": [0] * count}
    found = named.get(sources, []) if isinstance(sources, str) else list(sources)
    if len(found) != count or any(source not in range(k + 1) for k, source in enumerate(found)):
        raise ValueError(
            f"sources must be 'previous', 'input', or for each of the {count} stages 0 (the input) "
            f"or the number of an earlier stage; got {sources!r}"
        )
    return found
