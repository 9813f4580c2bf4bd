"""The pair kernels as operators: their buffers, and the division of pairs among threads."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pyg_sets.ops.cpu import buffers, pairs
from pyg_sets.ops.cpu.products import _panels, _round_up
from pyg_sets.ops.cpu.simd import VECTOR_BYTES
from pyg_sets.ops.library import operator


def _padded(x: Tensor) -> Tensor:
    spare = _round_up(x.size(1), x) - x.size(1)
    return (functional.pad(x, (0, spare)) if spare else x).detach().contiguous()


def _stacked(parts: list[Tensor], like: Tensor) -> np.ndarray:
    """One row per tensor, with its entries and then zeros."""
    out = like.new_zeros(len(parts), _round_up(max((p.numel() for p in parts), default=0), like))
    for row, part in zip(out, parts, strict=True):
        row[: part.numel()] = part.detach().flatten()
    return out.numpy()


def _out_channels(own: Tensor, weights: list[Tensor]) -> int:
    return weights[-1].size(0) if weights else own.size(1)


def sign_words(own: Tensor, weights: list[Tensor]) -> int:
    """How many 32-bit words the signs of one pair's output take."""
    return _round_up(_out_channels(own, weights), own) * own.element_size() // VECTOR_BYTES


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
        self_pairs: bool,
    ) -> None:
        bounds = ptr.numpy()
        sizes = bounds[1:] - bounds[:-1]
        batch = np.repeat(np.arange(len(sizes)), sizes)
        before = np.zeros(len(own) + 1, np.int64)
        np.cumsum(sizes[batch] - (not self_pairs), out=before[1:])
        self.work = int(before[-1]) * (own.size(1) + sum(w.numel() for w in weights) / 8)
        self.largest = int(sizes.max(initial=0))

        cuts = buffers.segment_cuts(before, buffers.shares(self.work)).tolist()
        spans, self.partners, self.partner_rows = [], [], 0
        for start, stop in pairwise(cuts):
            if start < stop:
                first, end = int(bounds[batch[start]]), int(bounds[batch[stop - 1] + 1])
                spans.append([start, stop, before[start], self.partner_rows - first])
                self.partners.append((first, end))
                self.partner_rows += end - first

        widths = [own.size(1), *map(len, weights)]
        self.widest = _round_up(max(widths), own)
        panels = _stacked([_panels(weight) for weight in weights], own)
        # A spare cache line keeps the rows of a block out of each other's cache sets.
        stride = self.widest + 64 // own.element_size()
        self.arguments = (
            *(_padded(own), _padded(other)),
            (np.array(widths), np.array(slopes, np.float64), panels, _stacked(biases, own)),
            (bounds, batch, self_pairs),
            np.array(spans, np.int64).reshape(-1, 4),
            own.new_zeros(len(spans), len(widths), pairs.BLOCK, stride),
        )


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
    self_pairs: bool,
    maximum: bool,
    kept: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each element's sum or maximum, the winning partners, and the signs of all ``kept`` pairs.

    ``kept`` is 0 or the number of pairs. Without a partner, the maximum is −∞ and its winner −1.
    """
    job = _Job(own, other, weights, biases, slopes, ptr, self_pairs)
    width = _out_channels(own, weights)
    out = buffers.empty((len(own), _round_up(width, own)), own.dtype)
    out.fill_(-torch.inf if maximum else 0)
    winners = buffers.empty((len(own), out.size(1) if maximum else 0), torch.int64).fill_(-1)
    signs = buffers.empty((kept, sign_words(own, weights)), torch.int32)
    pairs.forward(*job.arguments, out, winners, signs, work=job.work)
    return out[:, :width].contiguous(), winners[:, :width].contiguous(), signs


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
    self_pairs: bool,
    grad: Tensor,
    winners: Tensor,
    signs: Tensor,
) -> list[Tensor]:
    """The gradients of ``own``, ``other``, each weight and each bias.

    Under a maximum, ``grad`` is the gradient before the last activation.
    """
    job = _Job(own, other, weights, biases, slopes, ptr, self_pairs)
    grad, distances = _padded(grad), grad.new_empty(0, 0)
    if winners.size(1):
        # Lanes compare as floats, which hold an offset within a set exactly.
        distances = _padded((winners - torch.arange(len(own)).unsqueeze(1)).to(grad.dtype))
    transposed = _stacked([_panels(weight.T) for weight in weights], own)
    given = [tensor.numpy() for tensor in (grad, winners.contiguous(), distances, signs)]

    width = _round_up(own.size(1), own)
    for_own = buffers.empty((len(own), width), own.dtype).zero_()
    shares = buffers.empty((job.partner_rows, width), own.dtype).zero_()
    shape = len(job.partners), len(weights), job.widest + 1, job.widest
    totals = own.new_zeros(shape, dtype=torch.float64)
    outputs = for_own, shares, totals
    pairs.backward(*job.arguments, (*given, transposed, job.largest), *outputs, work=job.work)

    for_other = shares
    if job.partner_rows != len(own):
        for_other = torch.zeros_like(for_own)
        parts = shares.split([end - first for first, end in job.partners])
        for (first, end), part in zip(job.partners, parts, strict=True):
            for_other[first:end] += part
    layers = list(zip(totals.sum(0), weights, strict=True))
    return [
        *(total[:, : own.size(1)].contiguous() for total in (for_own, for_other)),
        *(own.new_empty(w.shape).copy_(total[: w.size(1), : len(w)].T) for total, w in layers),
        *(total[-1, : len(w)].to(own.dtype, copy=True) for total, w in layers),
    ]
