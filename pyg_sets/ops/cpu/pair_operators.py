"""The pair kernels as operators: their buffers, and the division of pairs among threads."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sets.ops.cpu import buffers, pairs
from pyg_sets.ops.cpu.simd import VECTOR_BYTES
from pyg_sets.ops.library import operator

# The small arrays are made in NumPy, whose calls cost a fraction of torch's.


def _array(x: Tensor) -> np.ndarray:
    return x.detach().numpy()


def _whole_vectors(count: int, itemsize: int) -> int:
    step = max(VECTOR_BYTES // itemsize, 8)
    return -(-count // step) * step


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    block = np.zeros(size + 64, np.uint8)
    start = -block.__array_interface__["data"][0] % 64
    return block[start : start + size].view(dtype).reshape(shape)


def _padded(x: np.ndarray) -> np.ndarray:
    width = _whole_vectors(x.shape[1], x.itemsize)
    if width == x.shape[1]:
        return np.ascontiguousarray(x)
    out = _zeros((len(x), width), x.dtype)
    out[:, : x.shape[1]] = x
    return out


def _trimmed(x: np.ndarray, width: int) -> Tensor:
    return torch.from_numpy(x if x.shape[1] == width else x[:, :width].copy())


def _panels(matrices: list[np.ndarray], widest: int, dtype: np.dtype) -> np.ndarray:
    """Each ``[in, out]`` as a row that holds ``[panels, in, vector]``."""
    step, out = VECTOR_BYTES // dtype.itemsize, _zeros((len(matrices), widest * widest), dtype)
    for row, matrix in zip(out, map(_padded, matrices), strict=True):
        panels = matrix.reshape(len(matrix), -1, step).swapaxes(0, 1)
        row[: matrix.size].reshape(panels.shape)[:] = panels
    return out


def _out_channels(own: Tensor, weights: list[Tensor]) -> int:
    return weights[-1].size(0) if weights else own.size(1)


def sign_words(own: Tensor, weights: list[Tensor]) -> int:
    """How many 32-bit words the signs of one pair's output take."""
    size = own.element_size()
    return _whole_vectors(_out_channels(own, weights), size) * size // VECTOR_BYTES


class _Job:
    """The arguments that both passes begin with."""

    def __init__(
        self,
        own: Tensor,
        other: Tensor,
        weights: list[Tensor],
        biases: list[Tensor],
        slopes: list[float],
        ptr: Tensor,
        sources: Tensor | None,
        self_pairs: bool,
    ) -> None:
        bounds = ptr.numpy()
        firsts, counts, rows = bounds[:-1], bounds[1:] - bounds[:-1], np.empty(0, np.int64)
        if sources is None:
            firsts, counts = firsts.repeat(counts), counts.repeat(counts)
        else:
            rows = sources.contiguous().numpy()
        before = np.zeros(len(counts) + 1, np.int64)
        (counts if self_pairs else counts - 1).cumsum(out=before[1:])
        self.work = int(before[-1]) * (own.size(1) + sum(w.numel() for w in weights) / 8)
        self.most = int(counts.max(initial=0))
        if self.most > 1 << 24:
            raise ValueError(f"an element may have {1 << 24:,} partners, got {self.most:,}")

        spans, self.partners, self.partner_rows = [], [], 0
        for start, stop in pairwise(buffers.segment_cuts(before, buffers.shares(self.work))):
            if before[start] < before[stop]:
                first, end = firsts[start], firsts[stop - 1] + counts[stop - 1]
                if sources is not None:
                    first, end = rows[first:end].min(), rows[first:end].max() + 1
                spans.append([start, stop, before[start], self.partner_rows - first])
                self.partners.append((first, end))
                self.partner_rows += int(end - first)

        self.weights, sides = list(map(_array, weights)), (_array(own), _array(other))
        widths, self.dtype = [own.size(1), *map(len, self.weights)], sides[0].dtype
        self.widest = _whole_vectors(max(widths), self.dtype.itemsize)
        panels = _panels([weight.T for weight in self.weights], self.widest, self.dtype)
        offsets = np.zeros((len(biases), self.widest), self.dtype)
        for row, bias in zip(offsets, map(_array, biases), strict=True):
            row[: len(bias)] = bias
        # A spare cache line keeps the rows of a block out of each other's cache sets.
        stride = self.widest + 64 // self.dtype.itemsize
        self.arguments = (
            *map(_padded, sides),
            (np.array(widths), np.array(slopes, np.float64), panels, offsets),
            (firsts, counts, rows, self_pairs),
            np.array(spans, np.int64).reshape(-1, 4),
            _zeros((len(spans), len(widths), pairs.BLOCK, stride), self.dtype),
        )

    def zeros(self, rows: int, width: int) -> np.ndarray:
        return _zeros((rows, _whole_vectors(width, self.dtype.itemsize)), self.dtype)


def _fake_forward(own: Tensor, other: Tensor, weights: list[Tensor], *rest: Any) -> Any:
    (*_, maximum, kept), rows, width = rest, own.size(0), _out_channels(own, weights)
    return (
        own.new_empty(rows, width),
        own.new_empty(rows, width if maximum else 0, dtype=torch.int64),
        own.new_empty(kept, sign_words(own, weights), dtype=torch.int32),
    )


@operator(_fake_forward)
def pair_mlp(
    own: Tensor,
    other: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    slopes: list[float],
    ptr: Tensor,
    sources: Tensor | None,
    self_pairs: bool,
    maximum: bool,
    kept: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each element's sum or maximum, the winning partners, and the signs of all ``kept`` pairs.

    ``ptr`` bounds the sets or, with ``sources`` (which needs ``self_pairs``), each element's edges.
    ``kept`` is 0 or the number of pairs. Without a partner, the maximum is −∞ and its winner −1.
    """
    job = _Job(own, other, weights, biases, slopes, ptr, sources, self_pairs)
    width = _out_channels(own, weights)
    out = job.zeros(own.size(0), width)
    winners = np.full((len(out), out.shape[1] if maximum else 0), -1, np.int64)
    if maximum:
        out.fill(-np.inf)
    signs = buffers.empty((kept, sign_words(own, weights)), torch.int32)
    pairs.forward(*job.arguments, out, winners, signs, work=job.work)
    return _trimmed(out, width), _trimmed(winners, width if maximum else 0), signs


def _fake_backward(own: Tensor, other: Tensor, weights: Any, biases: Any, *_: Any) -> Any:
    return [tensor.new_empty(tensor.shape) for tensor in (own, other, *weights, *biases)]


@operator(_fake_backward)
def pair_mlp_gradients(
    own: Tensor,
    other: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    slopes: list[float],
    ptr: Tensor,
    sources: Tensor | None,
    self_pairs: bool,
    grad: Tensor,
    winners: Tensor,
    signs: Tensor,
) -> list[Tensor]:
    """The gradients of ``own``, ``other``, each weight and each bias.

    Under a maximum, ``grad`` is the gradient before the last activation.
    """
    job = _Job(own, other, weights, biases, slopes, ptr, sources, self_pairs)
    transposed = _panels(job.weights, job.widest, job.dtype)
    slots = _padded(winners.numpy().astype(job.dtype))
    given = _padded(_array(grad)), slots, signs.numpy(), transposed, job.most

    rows, width = own.shape
    for_own, for_other = job.zeros(rows, width), job.zeros(job.partner_rows, width)
    totals = np.zeros((len(job.partners), len(weights), job.widest + 1, job.widest))
    pairs.backward(*job.arguments, given, for_own, for_other, totals, work=job.work)

    ends = [0, *(end for _, end in job.partners)]
    if [*(first for first, _ in job.partners), rows] != ends:  # The threads' rows do not just abut.
        shares, for_other = for_other, job.zeros(rows, width)
        for first, end in job.partners:
            for_other[first:end] += shares[: end - first]
            shares = shares[end - first :]
    layers = list(zip(totals.sum(0).astype(job.dtype), job.weights, strict=True))
    return [
        *(_trimmed(total, width) for total in (for_own, for_other)),
        *(torch.from_numpy(total[: w.shape[1], : len(w)].T.copy()) for total, w in layers),
        *(torch.from_numpy(total[-1, : len(w)].copy()) for total, w in layers),
    ]
