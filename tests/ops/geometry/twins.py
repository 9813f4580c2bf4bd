"""Slow, obvious forms of the searches, and the inputs that they are compared on."""

import math

import numpy as np
import torch

from pyg_sets.data.layout import SetLayout


def squared_distances(points, centre):
    total = np.zeros(len(points), points.dtype)
    with np.errstate(all="ignore"):
        for axis in range(points.shape[1]):
            total += (points[:, axis] - centre[axis]) ** 2
    return np.where(np.isnan(total), np.inf, total)


def spans(sets):
    return zip(sets.host_ptr[:-1].tolist(), sets.host_ptr[1:].tolist(), strict=True)


def shuffle(rank, size):
    bits = (size - 1).bit_length()
    while True:
        for _ in range(3):
            rank = rank * 0x2C1B3C6D % 2**bits
            rank ^= rank >> (bits + 1) // 2
        if rank < size:
            return rank


def canonical_order(pos, sets, x=None):
    def key(row):
        total = 0.0
        for number, value in zip([1, 2, 3, 5, 6, 7, 10], pos[row].tolist(), strict=False):
            total += math.sqrt(number) * value
        columns = [total, *pos[row].tolist(), *([] if x is None else x[row].tolist())]
        return [max(value, -1e300) if value < 1e300 else 1e300 for value in columns]

    order = [0] * len(pos)
    for start, stop in spans(sets):
        for rank, row in enumerate(sorted(range(start, stop), key=key)):
            order[start + shuffle(rank, stop - start)] = row
    return torch.tensor(order, dtype=torch.long)


def farthest_points(pos, sets, sample_sets):
    chosen = []
    for (start, stop), count in zip(spans(sets), sample_sets.host_sizes, strict=True):
        points, gaps, row = pos[start:stop].numpy(), np.full(stop - start, np.inf), 0
        for _ in range(count):
            chosen.append(start + row)
            gaps = np.minimum(gaps, squared_distances(points, points[row]))
            gaps[row] = -1
            row = int(gaps.argmax())
    return torch.tensor(chosen, dtype=torch.long)


def nearest_neighbours(pos, centres, sets, centre_sets, k, r=None):
    index, count = np.zeros((len(centres), k), np.int64), np.zeros(len(centres), np.int64)
    points = pos.numpy()
    for (start, stop), span in zip(spans(sets), spans(centre_sets), strict=True):
        for centre in range(*span):
            squared = squared_distances(points[start:stop], centres[centre].numpy())
            if r is None:
                rows = np.argsort(squared, kind="stable")[:k]
            else:
                rows = np.flatnonzero(squared < points.dtype.type(r * r))[:k]
            count[centre] = len(rows)
            if len(rows):
                index[centre] = start + rows[0]
                index[centre, : len(rows)] = start + rows
    return torch.from_numpy(index), torch.from_numpy(count)


def ball_neighbours(pos, centres, sets, centre_sets, r, k):
    return nearest_neighbours(pos, centres, sets, centre_sets, k, r)


KINDS = ["random", "grid", "identical", "outliers", "broken", "strided"]


def cloud(kind, sizes, dim=3, dtype=torch.float32):
    """Points and their layout. A grid is full of ties; a broken cloud has NaN and infinities."""
    total = sum(sizes)
    pos = torch.rand(total, dim, dtype=dtype)
    if kind == "grid":
        pos = (pos * 5).floor() / 4
    elif kind == "identical":
        pos = torch.ones_like(pos)
    elif kind == "outliers":
        pos[::7] *= 10 ** (torch.rand_like(pos[::7]) * 15)
    elif kind == "broken":
        pos[::5, 0], pos[::11, -1], pos[::13, 0] = torch.nan, torch.inf, -torch.inf
    elif kind == "strided":
        pos = torch.rand(dim, 2 * total, dtype=dtype).T[::2]
    return pos, SetLayout.from_sizes(sizes)
