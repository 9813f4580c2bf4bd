"""Networks on sets of sets."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch_geometric.nn.aggr import Aggregation
from torch_geometric.nn.inits import reset

from pyg_sets.data import SetLayout
from pyg_sets.data.nested import nested_layouts
from pyg_sets.nn.dense import Dense, SharedMLP
from pyg_sets.nn.stages import Stage, StageNetwork
from pyg_sets.nn.subtract import SubtractContext


class SetsOfSets(nn.Module):
    r"""Encodes each innermost set as a row, then each set of those rows, and so on outwards.

    .. math:: x^{k+1}_s = f_k(\{x^k_i : i \in s\})

    There is one encoder :math:`f_k` per level, the innermost first. It may be

    - a PyG ``Aggregation``;
    - a :class:`Stage`, :class:`StageNetwork`, :class:`SharedMLP`, :class:`Dense` or
      :class:`SubtractContext`, of which ``pool`` is called;
    - any module that maps ``(x, layout)`` to one row per set, such as a :class:`Relation` with
      ``level="set"``.

    An empty inner set is still a member of its outer set, with the row that its encoder gives it.

    >>> network = SetsOfSets([SharedMLP([3, 8]), SharedMLP([8, 16])])
    >>> network(torch.randn(5, 3), [torch.tensor([2, 0, 3]), torch.tensor([2, 1])]).shape
    torch.Size([2, 16])
    """

    def __init__(self, encoders: Sequence[nn.Module]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)

    def reset_parameters(self) -> None:
        reset(self.encoders)

    def forward(self, x: Tensor, set_sizes: Sequence[Tensor | SetLayout]) -> Tensor:
        """One row per outermost set. ``set_sizes`` is as in :mod:`pyg_sets.data.nested`."""
        layouts = nested_layouts(set_sizes)
        if len(layouts) != len(self.encoders):
            raise ValueError(
                f"expected {len(self.encoders)} levels, one per encoder, got {len(layouts)}"
            )
        for encoder, sets in zip(self.encoders, layouts, strict=True):
            x = _encode(encoder, x, SetLayout.of(x, sets))
            if len(x) != sets.num_sets:
                raise ValueError(
                    f"{type(encoder).__name__} must give one row for each of {sets.num_sets} sets, "
                    f"but gave {len(x)}: end it with a pool"
                )
        return x


def _encode(encoder: nn.Module, x: Tensor, sets: SetLayout) -> Tensor:
    if isinstance(encoder, Dense | SharedMLP | Stage | StageNetwork | SubtractContext):
        return encoder.pool(x, sets)
    if isinstance(encoder, Aggregation):  # Some of PyG's own need sorted rows.
        return encoder(sets.sort(x), sets.grouped().batch, dim_size=sets.num_sets)
    return encoder(x, sets)
