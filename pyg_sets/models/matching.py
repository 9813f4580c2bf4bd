"""Matching networks (Vinyals et al., 2016), with attention in place of their RNNs."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn.inits import reset

from pyg_sets import ops
from pyg_sets.data import SetLayout, element_features
from pyg_sets.nn import CrossAttention, SelfAttention
from pyg_sets.nn.attention.block import check_width
from pyg_sets.nn.dense import check_channels
from pyg_sets.ops.library import at_least_float32

# Weights differ by up to exp(2 · scale). Past this, a class that is present could underflow to 0.
MAX_SCALE = 30


class MatchingNetwork(nn.Module):
    r"""Classifies each query by its likeness to the labelled examples of its episode.

    .. math:: P(k | q, S) = \sum_{j : y_j = k} \operatorname{softmax}_j(s \cos(f(q, S), g(x_j, S)))

    Both embeddings start with ``encoder``. For :math:`g`, a set network then runs on the support
    set :math:`S`; for :math:`f`, each query attends to the result. So neither the order of the
    examples nor the numbering of the classes matters, and queries do not affect each other.

    Args:
        encoder: From ``[elements, in_channels]`` to ``[elements, channels]``.
        channels: The width of the embeddings.
        heads: The number of attention heads.
        scale: :math:`s`, at most 30.
        support_nn: A layer called as ``support_nn(x, batch)`` that keeps the width, in place of
            one :class:`~pyg_sets.nn.SelfAttention` block.

    >>> from pyg_sets.data import from_list
    >>> support = from_list([torch.randn(3, 5), torch.randn(2, 5)], y=[0, 1, 2, 1, 0])
    >>> query = from_list([torch.randn(1, 5), torch.randn(3, 5)])
    >>> MatchingNetwork(nn.Linear(5, 16), 16)(support, query).exp().sum(1).round().tolist()
    [1.0, 1.0, 1.0, 1.0]
    """

    def __init__(
        self,
        encoder: nn.Module,
        channels: int,
        *,
        heads: int = 1,
        scale: float = 10.0,
        support_nn: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if not 0 < scale <= MAX_SCALE:
            raise ValueError(f"scale must be above 0 and at most {MAX_SCALE}, got {scale}")
        self.encoder = encoder
        self.channels = channels
        self.scale = scale
        self.support_nn = SelfAttention(channels, heads=heads) if support_nn is None else support_nn
        self.query_nn = CrossAttention(channels, heads=heads)

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def forward(self, support: Data, query: Data, num_classes: int | None = None) -> Tensor:
        """Log-probabilities of shape ``[queries, num_classes]``.

        A class with no example in an episode has −∞ there. With no examples at all, every class
        is as likely as any other.

        Args:
            support: A set of examples for each episode, with a class id per element as ``y``.
            query: A set of elements to classify for each episode.
            num_classes: By default, one more than the largest id.
        """
        known, unknown = element_features(support), element_features(query)
        sets, query_sets = SetLayout.from_data(support, known), SetLayout.from_data(query, unknown)
        if sets.num_sets != query_sets.num_sets or known.size(1) != unknown.size(1):
            raise ValueError(
                f"support has {sets.num_sets} episodes of {known.size(1)} channels, but query has "
                f"{query_sets.num_sets} of {unknown.size(1)}"
            )
        votes = _one_hot(support.y, len(known), num_classes)
        dtype = self.query_nn.query.linear.weight.dtype
        # One call, so that a batch norm in the encoder treats both alike.
        both = self.encoder(torch.cat([known, unknown]).to(dtype))
        check_width("the encoder's output", both, self.channels)
        keys = self.support_nn(both[: len(known)], sets)
        queries = self.query_nn(both[len(known) :], keys, query_sets, sets)
        with torch.autocast(both.device.type, enabled=False):
            return self._vote(queries, keys, votes, query_sets, sets)

    def _vote(
        self, queries: Tensor, keys: Tensor, votes: Tensor, query_sets: SetLayout, sets: SetLayout
    ) -> Tensor:
        """Attention whose values are the one-hot labels, so no pair is ever stored."""
        classes = votes.size(1)
        queries, keys = (functional.normalize(at_least_float32(x)) for x in (queries, keys))
        width = max(self.channels, classes)
        query, key, value = (
            functional.pad(x, (0, width - x.size(1))).unsqueeze(1)
            for x in (queries, keys, votes.to(keys.dtype))
        )
        shares = ops.attend(query, key, value, query_sets, sets, scale=self.scale)[:, 0, :classes]
        if sets.min_size == 0:
            unguided = (sets.sizes == 0)[query_sets.batch].unsqueeze(1)
            even = 1 / classes + 0 * queries.sum(1, keepdim=True)  # A NaN still shows.
            shares = torch.where(unguided, even, shares)
        absent = shares == 0  # The logarithm has no finite slope there.
        return shares.masked_fill(absent, 1).log().masked_fill(absent, -torch.inf)


def _one_hot(labels: Tensor | None, rows: int, num_classes: int | None) -> Tensor:
    if not isinstance(labels, Tensor) or labels.shape != (rows,) or labels.is_floating_point():
        found = f"{labels.dtype} {list(labels.shape)}" if isinstance(labels, Tensor) else labels
        raise ValueError(
            f"support.y needs an integer class id for each of {rows} rows, got {found}"
        )
    low, high = torch.stack(labels.long().aminmax()).tolist() if rows else (0, 0)
    num_classes = high + 1 if num_classes is None else num_classes
    if low < 0 or high >= num_classes:
        raise ValueError(f"expected class ids from 0 to under {num_classes}, got {low} to {high}")
    check_channels(num_classes=num_classes)
    return labels.unsqueeze(1) == torch.arange(num_classes, device=labels.device)
