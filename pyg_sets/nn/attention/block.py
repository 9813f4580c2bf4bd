"""What all attention layers share: the projections, the norms and the feed-forward network."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj

from pyg_sets import ops
from pyg_sets.data import SetLayout
from pyg_sets.nn.aggr.attention import check_heads
from pyg_sets.nn.aggr.base import zero_empty
from pyg_sets.nn.dense import Dense, SharedMLP, check_channels
from pyg_sets.ops.residual import add_residual
from pyg_sets.ops.weighted import set_scores

FORMS = ("transformer", "set_transformer", "bare")
# Moving a number to memory and back takes about as long as this many multiplications.
_PRODUCTS_PER_MOVE = 32


class AttentionBlock(MessagePassing):
    r"""Multi-head attention of ``x`` to a ``source``, and what surrounds it.

    With :math:`A` the attention of the queries :math:`Q x` to the source's keys and values, and
    leaving norms aside, ``form`` is one of:

    - ``"transformer"``: :math:`h = x + O A`, then :math:`h + W_2 \sigma(W_1 h)`, as in
      ``torch.nn.TransformerEncoderLayer``. If the width changes, a linear map on ``x`` comes first.
    - ``"set_transformer"``: :math:`h = Q x + A`, then :math:`h + \sigma(W h)`, with scores divided
      by the root of the full width, as in the code of Lee et al. (2019).
    - ``"bare"``: :math:`O A`, as in ``torch.nn.MultiheadAttention``. It has no norm.

    Args:
        in_channels: The width of ``x``.
        out_channels: The width of the result, which the heads share. By default ``in_channels``.
        source_channels: The width of the source, or ``None`` if ``x`` attends to itself.
        heads: The number of heads.
        norm: Layer norm before each of the two steps (``"pre"``), after each (``"post"``), or
            ``None``. Deep stacks train best with ``"pre"``.
        form: See above.
        hidden_channels: The width of :math:`W_1`. By default twice ``out_channels``.
        act: :math:`\sigma`.
        dropout: The rate on what each step adds.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        source_channels: int | None = None,
        *,
        heads: int = 1,
        norm: str | None = "pre",
        form: str = "transformer",
        hidden_channels: int | None = None,
        act: str = "relu",
        dropout: float = 0.0,
    ) -> None:
        super().__init__(aggr=None, node_dim=0)
        width = in_channels if out_channels is None else out_channels
        check_channels(in_channels=in_channels, out_channels=width)
        check_heads(width, heads)
        if norm not in ("pre", "post", None):
            raise ValueError(f"norm must be 'pre', 'post' or None, got {norm!r}")
        if form not in FORMS:
            raise ValueError(f"form must be one of {', '.join(FORMS)}, got {form!r}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, got {dropout}")
        if hidden_channels is not None and form != "transformer":
            raise ValueError(f"the form {form!r} has no hidden layer, got {hidden_channels=}")
        self.in_channels, self.out_channels, self.heads = in_channels, width, heads
        self.form, self.norm = form, None if form == "bare" else norm
        self.scale = (width if form == "set_transformer" else width // heads) ** -0.5

        # A layer norm across a few raw channels would erase most of what they say.
        embeds = in_channels != width and (form == "transformer" or self.norm == "pre")
        self.embed = Dense(in_channels, width, act=None) if embeds else None
        own = width if embeds else in_channels
        other = own if source_channels is None else source_channels
        self.source_channels = in_channels if source_channels is None else source_channels
        self.query = Dense(own, width, act=None)
        self.key = Dense(other, width, act=None)
        self.value = Dense(other, width, act=None)
        self.out = None if form == "set_transformer" else Dense(width, width, act=None)
        self.feed_forward: nn.Module | None = None
        if form == "transformer":
            hidden = 2 * width if hidden_channels is None else hidden_channels
            self.feed_forward = SharedMLP([width, hidden, width], act=act, plain_last=True)
        elif form == "set_transformer":
            self.feed_forward = Dense(width, width, act=act)
        self.dropout = dropout
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 if self.norm else 0))
        norms_source = self.norm == "pre" and source_channels == width
        self.source_norm = nn.LayerNorm(width) if norms_source else None

    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.LayerNorm):
                module.reset_parameters()

    def on_sets(
        self, x: Tensor, source: Tensor | None, sets: SetLayout, source_sets: SetLayout
    ) -> Tensor:
        """Each row of ``x`` attends to all of its set in ``source``, or else in ``x``."""

        def attend(query: Tensor, source: Tensor) -> Tensor:
            return ops.attend(query, *self._project(source), sets, source_sets, scale=self.scale)

        return self._run(x, source, attend)

    def on_graph(self, x: Tensor, source: Tensor | None, edge_index: Adj) -> Tensor:
        """Each row of ``x`` attends to the rows that have an edge to it."""

        def attend(query: Tensor, source: Tensor) -> Tensor:
            key, value = self._project(source)
            size = len(source), len(query)
            # propagate_type: (query: Tensor, key: Tensor, value: Tensor)
            return self.propagate(edge_index, query=query, key=key, value=value, size=size)

        return self._run(x, source, attend)

    def message(self, value_j: Tensor) -> Tensor:
        return value_j

    def aggregate(self, inputs: Tensor, query: Tensor, key_j: Tensor, index: Tensor) -> Tensor:
        neighbours = SetLayout.of(inputs, index, size=len(query))
        weights = ops.softmax(set_scores(key_j, query, neighbours) * self.scale, neighbours)
        return ops.weighted_sum(inputs, weights, neighbours)

    def from_seeds(self, seeds: Tensor, source: Tensor, sets: SetLayout) -> Tensor:
        """The same few ``seeds`` attend to every set, giving ``[sets, seeds, out_channels]``."""
        attend = self._attend_folded if self._folds(len(seeds), sets) else self._attend_repeated
        return self._run(seeds, source, lambda query, source: attend(query, source, sets))

    def _folds(self, seeds: int, sets: SetLayout) -> bool:
        """Folding saves projecting each element; it makes pairs dearer and projects results."""
        wide, width = self.source_channels, self.out_channels
        saved = 2 * (wide * width - seeds * (self.heads * wide - width))
        if torch.compiler.is_compiling():  # One graph must serve all sizes.
            return saved > 0
        per_set = seeds * wide * (width + self.heads * _PRODUCTS_PER_MOVE)
        return saved * sets.num_elements > per_set * sets.num_sets

    def _attend_repeated(self, query: Tensor, source: Tensor, sets: SetLayout) -> Tensor:
        return _attend_shared(query, *self._project(source), sets, self.scale)

    def _attend_folded(self, query: Tensor, source: Tensor, sets: SetLayout) -> Tensor:
        """With q·(K x) = (Kᵀq)·x and Σ a V x = V Σ a x, no element of the source is projected."""
        key, value = self.key.linear, self.value.linear
        # The softmax cancels the key's bias, but distributed training wants a gradient for it.
        weight = (key.weight + 0 * key.bias.unsqueeze(1)).unflatten(0, (self.heads, -1))
        folded = torch.einsum("mhd,hdc->mhc", query, weight).flatten(0, 1).unsqueeze(1)
        rows = source.unsqueeze(1)
        means = _attend_shared(folded, rows, rows, sets, self.scale)
        means = means.reshape(sets.num_sets, len(query), self.heads, source.size(1))
        out = torch.einsum("smhc,hdc->smhd", means, value.weight.unflatten(0, (self.heads, -1)))
        return zero_empty(out + self._split(value.bias), sets)

    def _split(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:-1], self.heads, self.out_channels // self.heads)

    def _project(self, source: Tensor) -> tuple[Tensor, Tensor]:
        return self._split(self.key(source)), self._split(self.value(source))

    def _run(
        self, x: Tensor, source: Tensor | None, attend: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        check_width("x", x, self.in_channels)
        x = x if self.embed is None else self.embed(x)
        normed = self._norm("pre", 0, x)
        if source is None:
            source = normed
        else:
            check_width("the source", source, self.source_channels)
            source = source if self.source_norm is None else self.source_norm(source)
        query = self.query(normed)
        update = attend(self._split(query), source).flatten(-2)
        update = self._drop(update if self.out is None else self.out(update))
        if self.feed_forward is None:
            return update
        x = self._norm("post", 0, add_residual(query if self.out is None else x, update))
        update = self._drop(self.feed_forward(self._norm("pre", 1, x)))
        return self._norm("post", 1, add_residual(x, update))

    def _drop(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, self.dropout) if self.training and self.dropout else x

    def _norm(self, place: str, step: int, x: Tensor) -> Tensor:
        return self.norms[step](x) if self.norm == place else x

    def __repr__(self) -> str:
        options = f"heads={self.heads}, norm={self.norm!r}, form={self.form!r}"
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, {options})"


def check_width(name: str, x: Tensor, channels: int) -> None:
    """Raise unless ``x`` is a matrix of that many columns."""
    if x.dim() != 2 or x.size(1) != channels:
        raise ValueError(f"{name} must have shape [elements, {channels}], got {list(x.shape)}")


def _attend_shared(
    query: Tensor, key: Tensor, value: Tensor, sets: SetLayout, scale: float
) -> Tensor:
    """Attention of the same queries to each set, as ``[sets, queries, heads, channels]``."""
    copies = SetLayout.equal(sets.num_sets, len(query), sets.device)
    out = ops.attend(query.repeat(sets.num_sets, 1, 1), key, value, copies, sets, scale=scale)
    return out.unflatten(0, (sets.num_sets, len(query)))
