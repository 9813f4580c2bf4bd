"""The relation network of Santoro et al. (2017), on whole sets or on a graph."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.inits import reset

from pyg_sets import ops
from pyg_sets.data import SetLayout, Sets
from pyg_sets.nn.context import layout_with
from pyg_sets.nn.dense import Dense, SharedMLP, join
from pyg_sets.ops import pairs
from pyg_sets.ops.library import at_least_float32
from pyg_sets.ops.norm import batch_norm

_REDUCTIONS = ("sum", "mean", "max", "min", "logsumexp")

MAX_PAIRS = 10**10


class Relation(MessagePassing):
    r"""A learned function of each ordered pair of a set, reduced per element or per set.

    .. math:: y_i = \operatorname{reduce}_j g([x_i, x_j, c]), \qquad
        y = \operatorname{reduce}_{i, j} g([x_i, x_j, c])

    Args:
        pair_nn: :math:`g`, on ``[pairs, channels]``. A :class:`SharedMLP` applies its first linear
            map per element, and a plain last one after a sum or a mean. Any other module runs as
            given.
        reduce: ``"sum"``, ``"mean"``, ``"max"``, ``"min"`` or ``"logsumexp"``. No pairs give 0.
        level: ``"element"`` for :math:`y_i`, ``"set"`` for :math:`y`.
        self_pairs: Whether :math:`j = i` counts. On a graph: whether its loops do.

    Time grows with the square of a set's size and memory with its size, since pairs go through
    :math:`g` in tiles. The exception is a :math:`g` that uses batch statistics or is training and
    holds buffers: it gets all pairs in one call.

    >>> layer = Relation(SharedMLP([2 * 3 + 4, 16, 8]))
    >>> x, batch = torch.randn(5, 3), torch.tensor([0, 0, 0, 1, 1])
    >>> layer(x, batch, condition=torch.randn(2, 4)).shape
    torch.Size([5, 8])
    """

    def __init__(
        self,
        pair_nn: nn.Module,
        *,
        reduce: str = "mean",
        level: str = "element",
        self_pairs: bool = True,
    ) -> None:
        super().__init__(aggr=None)
        if reduce not in _REDUCTIONS:
            raise ValueError(f"reduce must be one of {', '.join(_REDUCTIONS)}, got {reduce!r}")
        if level not in ("set", "element"):
            raise ValueError(f"level must be 'set' or 'element', got {level!r}")
        self.pair_nn = pair_nn
        self.reduce = reduce
        self.level = level
        self.self_pairs = self_pairs

    def reset_parameters(self) -> None:
        reset(self.pair_nn)

    def forward(
        self,
        x: Tensor,
        batch: Sets = None,
        *,
        edge_index: Tensor | None = None,
        condition: Tensor | None = None,
        ptr: Tensor | None = None,
        size: int | None = None,
    ) -> Tensor:
        """Relate the rows of ``x``, which is ``[elements, channels]``.

        ``condition`` is :math:`c`, one row per set. With ``edge_index`` the pairs are its edges,
        from :math:`j` to :math:`i`; without, no edge list is built.
        """
        if isinstance(batch, Tensor) and batch.dim() == 2:
            raise ValueError(f"batch has shape {list(batch.shape)}: pass edges as edge_index=...")
        sets = layout_with(condition, x, batch, ptr, size)
        own, other = self._sides(x, sets, condition)
        if edge_index is None:
            out, counts = self._on_sets(own, other, sets), None
        else:
            out, counts = self._on_graph(own, other, sets, edge_index)
        if (last := self._postponed) is not None:
            counts = self._pair_counts(sets) if counts is None else counts
            counts = counts if self.reduce == "sum" else counts.clamp(max=1)
            out = last(out.to(last.linear.weight.dtype))
            out = at_least_float32(out) * counts.unsqueeze(1)
        if edge_index is not None or not self.self_pairs:  # A NaN may be in no pair.
            taint = (own.detach() * 0).sum(1, keepdim=True)
            out = out + (ops.pool(taint, sets, "sum") if self.level == "set" else taint)
        return out.to(x.dtype) if self._layers else out

    def message(self, own_i: Tensor, other_j: Tensor) -> Tensor:
        if not self._layers:
            x_i, condition = own_i.tensor_split([other_j.size(-1)], dim=-1)
            return self.pair_nn(torch.cat([x_i, other_j, condition], dim=-1).flatten(0, -2))
        first, *rest = self._layers
        out = (own_i + other_j).flatten(0, -2)
        if first.norm is not None:
            is_batch_norm = type(first.norm) is nn.BatchNorm1d
            out = batch_norm(out, first.norm) if is_batch_norm else first.norm(out)  # type: ignore[arg-type]
        out = out if first.act is None else first.act(out)
        out = nn.functional.dropout(out, first.dropout, first.training)
        for layer in rest:
            out = layer(out)
        return out

    def aggregate(self, inputs: Tensor, groups: SetLayout) -> Tensor:
        return ops.pool(inputs, groups, self._pair_reduce)

    def _sides(self, x: Tensor, sets: SetLayout, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        """What each element brings to a pair as :math:`i` and as :math:`j`."""
        if not self._layers:
            return join(x, None if condition is None else ops.broadcast(condition, sets)), x
        linear, width = self._layers[0].linear, x.size(1)
        extra = 0 if condition is None else condition.size(1)
        if linear.in_features != 2 * width + extra:
            raise ValueError(
                f"pair_nn takes {linear.in_features} channels, but a pair has 2 × {width} from x "
                f"and {extra} from the condition"
            )
        for_own, for_other, for_condition = linear.weight.split([width, width, extra], dim=1)
        lookup = None
        if condition is not None:
            lookup = ops.Lookup(ops.linear(condition, for_condition), sets.batch)
        return ops.linear(x, for_own, linear.bias, lookup=lookup), ops.linear(x, for_other)

    def _on_sets(self, own: Tensor, other: Tensor, sets: SetLayout) -> Tensor:
        pairs.check_pairs(sets, sets, MAX_PAIRS)
        how = sets, self._pair_reduce, self.self_pairs
        if layers := self._fused_layers(own):
            out = pairs.reduce_pair_mlp(own, other, layers, *how)
        else:
            out = pairs.reduce_pairs(self.message, own, other, *how, self._tile_width(own))
        # A set's elements all have as many partners, so the mean of their means is the pairs'.
        return out if self.level == "element" else ops.pool(out, sets, self._pair_reduce)

    def _pair_counts(self, sets: SetLayout) -> Tensor:
        counts = pairs.partner_counts(sets, self.self_pairs)
        return counts[sets.batch] if self.level == "element" else counts * sets.sizes

    def _on_graph(
        self, own: Tensor, other: Tensor, sets: SetLayout, edge_index: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The reduced messages, and how many went into each row."""
        _check_edges(edge_index, len(own))
        if not self.self_pairs:
            edge_index = edge_index[:, edge_index[0] != edge_index[1]]
        target = edge_index[1]
        groups = SetLayout.of(target, target, size=len(own))
        if self.level == "set":
            groups = SetLayout.of(target, sets.batch[target], size=sets.num_sets)
        elif not self.explain and (layers := self._fused_layers(own)):
            edges = edge_index[0], groups
            return pairs.reduce_edge_mlp(
                own, other, layers, *edges, self._pair_reduce
            ), groups.sizes
        return self.propagate(edge_index, own=own, other=other, groups=groups), groups.sizes

    def _fused_layers(self, own: Tensor) -> list[pairs.Layer]:
        """The layers, if one operation can stand in for :meth:`message` and the reduction."""
        dense = self._layers if type(self).message is Relation.message else []
        layers = [pairs.Layer(d.linear.weight, d.linear.bias, d.norm, d.act) for d in dense]
        drops = any(layer.training and layer.dropout for layer in dense)
        return layers if not drops and pairs.fuses(own, layers, self._pair_reduce) else []

    @property
    def _postponed(self) -> Dense | None:
        """The last layer, if it is linear and so can wait until after a sum or a mean."""
        if type(self.pair_nn) is not SharedMLP or self.reduce not in ("sum", "mean"):
            return None
        *hidden, last = self.pair_nn.layers
        plain = last.norm is None and last.act is None and last.dropout == 0
        return last if plain and hidden else None  # type: ignore[return-value]

    @property
    def _layers(self) -> list[Dense]:
        """The layers of a :class:`SharedMLP` that run on pairs; none for any other module."""
        if type(self.pair_nn) is not SharedMLP:
            return []
        layers: list[Dense] = list(self.pair_nn.layers)  # type: ignore[arg-type]
        return layers if self._postponed is None else layers[:-1]

    @property
    def _pair_reduce(self) -> str:
        """A postponed layer reads the mean, which cannot overflow; a sum is a multiple of it."""
        return self.reduce if self._postponed is None else "mean"

    def _tile_width(self, own: Tensor) -> int | None:
        """About the widest layer of ``pair_nn``, or ``None`` if it must see all pairs at once."""
        for part in self.pair_nn.modules():
            if isinstance(part, nn.BatchNorm1d | nn.SyncBatchNorm) and part.running_mean is None:
                return None
            if part.training and list(part.buffers(recurse=False)):
                return None
        lazy = nn.parameter.UninitializedParameter
        sized = [p for p in self.pair_nn.parameters() if not isinstance(p, lazy) and p.dim()]
        return max([own.size(1), *(max(parameter.shape) for parameter in sized)])

    def __repr__(self) -> str:
        options = f"reduce={self.reduce!r}, level={self.level!r}, self_pairs={self.self_pairs}"
        return f"Relation({self.pair_nn}, {options})"


def _check_edges(edge_index: Tensor, rows: int) -> None:
    if edge_index.dim() != 2 or len(edge_index) != 2:
        raise ValueError(f"edge_index must be [2, edges], got {list(edge_index.shape)}")
    low, high = map(int, edge_index.aminmax()) if edge_index.numel() else (0, -1)
    if low < 0 or high >= rows:
        raise ValueError(f"edge_index must lie between 0 and {rows - 1}, got {low} to {high}")
