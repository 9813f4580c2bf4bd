"""Multiply each set's elements by that set's own matrix."""

import torch
from torch import Tensor

from pyg_sets.data import SetLayout, Sets
from pyg_sets.data.tracing import is_exporting
from pyg_sets.ops.backend import use_kernels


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
    if sets.num_sets == 1 and not is_exporting():
        return x @ matrices.squeeze(0)
    if sets.order is None and sets.equal_size is not None:
        return (x.reshape(sets.num_sets, sets.equal_size, x.size(1)) @ matrices).flatten(0, 1)
    if is_exporting():
        return (x.unsqueeze(1) @ matrices.index_select(0, sets.batch)).squeeze(1)
    if use_kernels(x) and len(x) > 128 * sets.num_sets and not torch.compiler.is_compiling():
        parts = zip(sets.sort(x).split(sets.host_sizes.tolist()), matrices.unbind(), strict=True)
        return sets.unsort(torch.cat([rows @ matrix for rows, matrix in parts]))
    if sets.max_size <= max(x.size(1), 3 * len(x) // sets.num_sets):
        # Padding to the largest set takes no more than the matrices, or than thrice the rows.
        length, blocks = sets.max_size, SetLayout.equal(sets.num_sets, 1, x.device)
    else:
        # Cut each set into blocks of one length. Padding only each set's last block at most
        # doubles the rows, however the sizes are spread.
        length = max(len(x) // (2 * sets.num_sets), min(x.size(1), len(x) // sets.num_sets), 1)
        blocks = _blocks(sets, length)
        matrices = matrices.index_select(0, blocks.batch)
    first_slot = blocks.ptr[:-1] * length - sets.ptr[:-1]
    slot = sets.unsort(torch.arange(len(x), device=x.device)) + first_slot[sets.batch]
    padded = x.new_zeros(blocks.num_elements * length, x.size(1)).index_copy_(0, slot, x)
    out = padded.unflatten(0, (-1, length)) @ matrices
    return out.flatten(0, 1).index_select(0, slot)


@torch.compiler.disable
def _blocks(sets: SetLayout, length: int) -> SetLayout:
    return SetLayout.from_sizes(-(-sets.host_sizes // length), sets.device)
