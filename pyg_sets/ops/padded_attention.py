"""Attention on packed sets through torch's fused kernels: the form for CUDA and other devices.

Sets of like size go through one call together. Nothing here waits for the device.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pyg_sets.data import SetLayout
from pyg_sets.data.tracing import is_exporting

# CUDA's fused kernels take at most this many sets a call, and heads whose width this divides.
MOST_SETS = 65_535
_ALIGNMENT = 8


class _Group(NamedTuple):
    sets: int
    queries: int
    keys: int
    key_sizes: Tensor | None  # If they differ.


def attention(
    q: Tensor, k: Tensor, v: Tensor, sets: SetLayout, key_sets: SetLayout, scale: float
) -> Tensor:
    """As :func:`pyg_sets.ops.attend`, for rows that are grouped by set."""
    if is_exporting():
        return _exported(q, k, v, sets, key_sets, scale)
    if len(q) == 0 or len(k) == 0:
        return 0 * (q + k.sum(0) + v.sum(0))
    if sets.equal_size and key_sets.equal_size and sets.num_sets <= MOST_SETS:
        return _fused(q, k, v, _Group(sets.num_sets, sets.max_size, key_sets.max_size, None), scale)
    groups, query_rows, key_rows, slots = _plan(sets, key_sets)
    queries = q.index_select(0, query_rows).split([g.sets * g.queries for g in groups])
    counts = [g.sets * g.keys for g in groups]
    keys = k.index_select(0, key_rows).split(counts)
    values = keys if v is k else v.index_select(0, key_rows).split(counts)
    parts = [_fused(*operands, scale) for operands in zip(queries, keys, values, groups)]  # noqa: B905
    nothing = (0 * (q[:0].sum(0) + k[:0].sum(0) + v[:0].sum(0))).unsqueeze(0)
    return torch.cat([*parts, nothing.to(parts[0].dtype if parts else q.dtype)]).index_select(
        0, slots
    )


def _exported(
    q: Tensor, k: Tensor, v: Tensor, sets: SetLayout, key_sets: SetLayout, scale: float
) -> Tensor:
    """One program for all sizes cannot sort sets into groups, so it pads to the largest."""
    (queries, _), (keys, real), (values, _) = map(_padded, (q, k, v), (sets, key_sets, key_sets))
    # Where a set has no keys, the weights are even and the values are 0.
    scores = (queries @ keys.mT * scale).masked_fill(~real[:, None, None], torch.finfo(q.dtype).min)
    out = (scores.softmax(3) @ values).transpose(1, 2)
    return out[sets.batch, torch.arange(q.size(0), device=q.device) - sets.ptr[sets.batch]]


def _padded(x: Tensor, sets: SetLayout) -> tuple[Tensor, Tensor]:
    """``[sets, heads, slots, channels]``, filled up with zeros, and which slots are real."""
    length: Any = sets.equal_size
    if length is None:
        length = sets.sizes.max().clamp(min=2).item()
        torch._check(length >= 2)  # Tracing would have to branch on shorter ones.
    slots = torch.arange(length, device=x.device)
    real = slots < sets.sizes.unsqueeze(1)
    rows = torch.where(real, sets.ptr[:-1].unsqueeze(1) + slots + 1, 0)
    return torch.cat([x.new_zeros(1, *x.shape[1:]), x])[rows].transpose(1, 2), real


def _fused(q: Tensor, k: Tensor, v: Tensor, group: _Group, scale: float) -> Tensor:
    width, mask = q.size(2), None
    if spare := -width % _ALIGNMENT:
        q, k, v = (functional.pad(x, (0, spare)) for x in (q, k, v))
    if group.key_sizes is not None:
        mask = torch.arange(group.keys, device=q.device) < group.key_sizes.view(-1, 1, 1, 1)
    q, k, v = (x.view(group.sets, -1, *x.shape[1:]).transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    out = out.transpose(1, 2).flatten(0, 1)
    return out[..., :width] if spare else out


@torch.compiler.disable
def _plan(sets: SetLayout, key_sets: SetLayout) -> tuple[list[_Group], Tensor, Tensor, Tensor]:
    """The groups, the rows that fill their padded queries and keys, and each query's slot.

    Sizes in a group differ by less than a factor of 2. Padding repeats a set's own last row, so a
    NaN stays in its set. Queries without keys get the slot after the last.
    """
    sizes = np.stack([sets.host_sizes, key_sets.host_sizes])
    live = np.flatnonzero(sizes.min(0))
    _, bits = np.frexp(sizes[:, live] - 1)
    kinds = bits[0] * 64 + bits[1]
    members = [
        alike[start : start + MOST_SETS]
        for alike in (live[kinds == kind] for kind in np.unique(kinds))
        for start in range(0, len(alike), MOST_SETS)
    ]
    padded = np.zeros_like(sizes)
    for group in members:
        padded[:, group] = sizes[:, group].max(1, keepdims=True)
    order = np.concatenate([live[:0], *members])
    first_slots = np.full(sets.num_sets, padded[0].sum())
    first_slots[order] = np.cumsum(padded[0, order]) - padded[0, order]

    def send(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(sets.device, non_blocking=sets.device.type == "cuda")

    def runs(starts: np.ndarray, real: np.ndarray, lengths: np.ndarray) -> Tensor:
        """End to end, runs that count up from ``starts`` and stall after ``real`` numbers."""
        layout = SetLayout.from_sizes(lengths, sets.device)
        low, high = send(np.stack([starts - layout.host_ptr[:-1], starts + real - 1]))[
            :, layout.batch
        ]
        return torch.minimum(torch.arange(layout.num_elements, device=sets.device) + low, high)

    groups = []
    for group in members:
        queries, keys = padded[:, group[0]].tolist()
        ragged = sizes[1, group].min() < keys
        groups.append(_Group(len(group), queries, keys, send(sizes[1, group]) if ragged else None))
    query_rows, key_rows = (
        runs(layout.host_ptr[order], sizes[side, order], padded[side, order])
        for side, layout in enumerate((sets, key_sets))
    )
    return groups, query_rows, key_rows, runs(first_slots, padded[0].clip(1), sizes[0])
