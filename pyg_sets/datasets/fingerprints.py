"""Short hashes of prepared sets, by which a model knows its training data under any name.

Model files hold them, so what they hash must stay the same in every release.
"""

import base64
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

MOST_KEPT = 1_000_000
_BYTES = 6


def fingerprints(starts: np.ndarray, inputs: Mapping[str, Tensor]) -> np.ndarray:
    """A hash of each set, given the row at which it starts.

    It ignores the order of rows, the last digits of values, and the zeros of inputs gained later.
    """
    rows = np.zeros((), np.uint64)
    for number, key in enumerate(("pos", "normal", "x"), 1):
        if key in inputs:
            rounded = inputs[key].cpu().clamp(-6e4, 6e4).half() + 0.0  # Which makes 0 of -0.
            columns = np.arange(rounded.size(1), dtype=np.uint64) + (number << 32)
            rows = rows + rounded.view(torch.uint16).numpy().astype(np.uint64) @ _mixed(columns)
    return np.add.reduceat(_mixed(rows + 1), starts) >> (64 - 8 * _BYTES)


def packed(*groups: np.ndarray) -> str:
    """Fingerprints as text.

    >>> unpacked(packed(np.uint64([7, 2**47]), np.uint64([7]))).tolist() == [7, 2**47]
    True
    """
    kept = np.unique(np.concatenate(groups))[:MOST_KEPT].astype("<u8")
    return base64.b64encode(kept.view(np.uint8).reshape(-1, 8)[:, :_BYTES].tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    digits = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, _BYTES)
    return np.pad(digits, [(0, 0), (0, 8 - _BYTES)]).view("<u8").ravel()


def _mixed(values: np.ndarray) -> np.ndarray:
    """The last step of the SplitMix64 generator."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31
