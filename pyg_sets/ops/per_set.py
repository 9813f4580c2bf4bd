"""Multiply each set's elements by that set's own matrix."""

import torch
from torch import Tensor

from pyg_sets.data import SetLayout, Sets


def set_matmul(
    x: Tensor, matrices: Tensor, batch: Sets = None, *, ptr: Tensor | None = None
) -> Tensor:
    """``x[i] @ matrices[batch[i]]``, for ``[elements, a]`` and ``[sets, a, b]``.

    >>> set_matmul(torch.ones(3, 1), torch.tensor([[[2.0]], [[5.0]]]), torch.tensor([0, 1, 1]))
    tensor([[2.],
            [5.],
            [5.]])
    """
    sets = SetLayout.of(x, batch, ptr, matrices.size(0))
    if x.dim() != 2 or matrices.dim() != 3 or matrices.size(1) != x.size(1):
        raise ValueError(
            f"expected [elements, a] and [sets, a, b], got {list(x.shape)} and "
            f"{list(matrices.shape)}"
        )
    if sets.order is None and sets.equal_size is not None:
        return (x.reshape(sets.num_sets, sets.equal_size, x.size(1)) @ matrices).flatten(0, 1)
    if torch.compiler.is_exporting():
        return (x.unsqueeze(1) @ matrices.index_select(0, sets.batch)).squeeze(1)
    # Cut each set into blocks of one length. Padding only each set's last block at most doubles
    # the rows, however the sizes are spread.
    length = max(len(x) // (2 * sets.num_sets), min(x.size(1), len(x) // sets.num_sets), 1)
    blocks = _blocks(sets, length)
    first_slot = blocks.ptr[:-1] * length - sets.ptr[:-1]
    slot = sets.unsort(torch.arange(len(x), device=x.device)) + first_slot[sets.batch]
    padded = x.new_zeros(blocks.num_elements * length, x.size(1)).index_copy(0, slot, x)
    out = padded.unflatten(0, (-1, length)) @ matrices.index_select(0, blocks.batch)
    return out.flatten(0, 1).index_select(0, slot)


@torch.compiler.disable
def _blocks(sets: SetLayout, length: int) -> SetLayout:
    return SetLayout.from_sizes(-(-sets.host_sizes // length), sets.device)
