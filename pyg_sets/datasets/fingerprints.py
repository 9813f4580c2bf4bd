"""Hashes and sketches of prepared sets, by which a model knows its training data under any name.

Model files hold them, so what they are made from must stay the same in every release.
"""

import base64
from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

MOST_KEPT = 1_000_000
FINGERPRINT = np.dtype("<u8")
_BYTES = 6

_WAVES = 12
SKETCH = np.dtype([("size", "<u4"), ("waves", "<i2", _WAVES)])
# Radians per unit. Positions lie in the unit ball, and features have a deviation of 1.
_FREQUENCIES = {"pos": 6.0, "normal": 1.0, "x": 1.0}
# Sets of fewer numbers come close to each other by chance.
_FEWEST_NUMBERS = 32
_FALSE_MATCHES = 1e-3


def fingerprints(starts: np.ndarray, inputs: Mapping[str, Tensor]) -> np.ndarray:
    """A hash of each set, given the row at which it starts.

    It ignores the order of rows, the last digits of values, and the zeros of inputs gained later.
    """
    rows = np.zeros((), np.uint64)
    for _, values, columns in _inputs(inputs):
        rounded = values.clamp(-6e4, 6e4).half() + 0.0  # Which makes 0 of -0.
        codes = _mixed(np.arange(columns.start, columns.stop, dtype=np.uint64))
        rows = rows + rounded.view(torch.uint16).numpy().astype(np.uint64) @ codes
    return np.add.reduceat(_mixed(rows + 1), starts) >> (64 - 8 * _BYTES)


def sketches(starts: np.ndarray, inputs: Mapping[str, Tensor]) -> np.ndarray:
    """Each set's size, and the means of a few plane waves over its rows; size 0 for a tiny set.

    Rounding changes a hash altogether, but a sketch only a little.
    """
    phases = torch.from_numpy(np.arange(_WAVES, dtype=np.float32)[:, None])
    numbers = np.zeros(len(starts), np.int64)
    for key, values, columns in _inputs(inputs):
        phases = torch.addmm(phases, _directions(columns).T, values.T, alpha=_FREQUENCIES[key])
        filled = values.numpy().ravel() != 0
        numbers += np.add.reduceat(filled, starts * len(columns), dtype=np.int64)
    sizes, found = np.diff(starts, append=phases.size(1)), np.zeros(len(starts), SKETCH)
    means = (np.add.reduceat(phases.cos_().numpy(), starts, axis=1) / sizes).T
    found["size"] = sizes * (numbers >= _FEWEST_NUMBERS)
    found["waves"] = np.nan_to_num(32767 * means).round()
    return found


def near_copies(found: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which sketches are close to a ``known`` one of their size, and far closer than to the next.

    Among sets that vary in ``d`` ways, a new one is ``t`` times closer to its nearest than to the
    next with probability ``tᵈ``. The known sets show ``d``, which sets how much closer is needed.
    """
    gaps = np.full(len(found), np.inf)
    for size in np.intersect1d(found["size"], known["size"][known["size"] > 0]):
        rows = found["size"] == size
        gaps[rows] = _nearest(found[rows], known[known["size"] == size], 1)[0]
    copies = gaps < 0.005 + 0.1 / np.sqrt(found["size"].clip(1))
    if copies.any():
        _, first, second = _nearest(known[:: len(known) // 256 + 1], known, 3)
        usual = np.median(first / second.clip(1e-9)) if len(known) > 2 else 1.0  # It is 2^(−1/d).
        ratio = min(usual ** -np.log2(_FALSE_MATCHES), 1 / 4)
        copies[copies] = gaps[copies] < ratio * _nearest(found[copies], known, 2)[1]
    return copies


def _nearest(found: np.ndarray, known: np.ndarray, count: int) -> np.ndarray:
    """``[count, found]``: the distances to the nearest known sketches; infinite past the last."""
    others, parts = _waves(known), min(len(found), 1 + len(found) * len(known) // 2**22)
    distances = (torch.cdist(_waves(part), others) for part in np.array_split(found, parts))
    padded = (torch.nn.functional.pad(part, (0, count), value=torch.inf) for part in distances)
    return (
        torch.cat([part.topk(count, largest=False).values for part in padded]).numpy().T
        / _WAVES**0.5
    )


def packed(*groups: np.ndarray) -> str:
    """Fingerprints or sketches as text.

    >>> unpacked(packed(np.uint64([7, 2**47]), np.uint64([7])), FINGERPRINT).tolist() == [7, 2**47]
    True
    """
    kept = np.unique(np.concatenate(groups))
    kept = kept[kept["size"] > 0] if kept.dtype == SKETCH else kept.astype(FINGERPRINT)
    digits = kept[:MOST_KEPT].view(np.uint8).reshape(-1, kept.itemsize)
    return base64.b64encode(digits[:, : _width(kept.dtype)].tobytes()).decode()


def unpacked(text: str, kind: np.dtype) -> np.ndarray:
    digits = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, _width(kind))
    return np.pad(digits, [(0, 0), (0, kind.itemsize - _width(kind))]).view(kind).ravel()


def _width(kind: np.dtype) -> int:
    return SKETCH.itemsize if kind == SKETCH else _BYTES


def _inputs(inputs: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, range]]:
    """Each input, with numbers for its columns that stay when others are added."""
    for number, key in enumerate(_FREQUENCIES, 1):
        if key in inputs:
            yield key, inputs[key].cpu(), range(number << 32, (number << 32) + inputs[key].size(1))


@lru_cache(maxsize=8)
def _directions(columns: range) -> Tensor:
    """``[columns, waves]``, spread evenly with a deviation of 1."""
    seeds = np.arange(columns.start * _WAVES, columns.stop * _WAVES, dtype=np.uint64)
    return torch.from_numpy((_mixed(seeds) / 2**64 - 0.5) * 12**0.5).float().view(-1, _WAVES)


def _waves(found: np.ndarray) -> Tensor:
    return torch.from_numpy(found["waves"] / 32767)


def _mixed(values: np.ndarray) -> np.ndarray:
    """The last step of the SplitMix64 generator."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31
