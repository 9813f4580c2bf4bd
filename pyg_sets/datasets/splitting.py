"""Holding out sets where the data does not say which."""

import hashlib
from dataclasses import replace

import numpy as np

from pyg_sets.datasets.encoding import Encoder
from pyg_sets.datasets.names import fold, match_values
from pyg_sets.datasets.schema import Cut, SplitRule

WITNESSES = 64


class Splitter:
    """Divides the sets ``ids`` of a store. Splits that the data has itself are kept."""

    def __init__(self, meta: dict, ids: np.ndarray, files: bool) -> None:
        self.ids = ids
        self.keys, labels, self.given = (
            [meta[key][i] for i in ids] for key in ("names", "labels", "splits")
        )
        self.strata = [label if isinstance(label, str) else "" for label in labels]
        if files:  # The same in a folder and in its archive, and after a change of format.
            self.keys = [
                f"{stratum}/{name.rpartition('/')[2].rpartition('.')[0]}"
                for stratum, name in zip(self.strata, self.keys, strict=True)
            ]
        self.keys = [fold(key) if files else key for key in self.keys]

    def as_new(self) -> np.ndarray:
        """Each set's split in data that no model has seen."""
        return np.array([split or "test" for split in self.given], "U5")

    def draw(self, rule: SplitRule, fit: bool) -> tuple[np.ndarray, SplitRule]:
        """Each set's split, and the rule that gives it again.

        With ``fit``, strata that the rule does not know get cuts that hold out its fractions.
        """
        splits = np.array([split or "train" for split in self.given], "U5")
        has_test, has_val = "test" in self.given, "val" in self.given
        test = 0 if has_test or has_val else rule.test_fraction
        val = 0 if has_val else rule.val_fraction
        if not (rule.cuts or (fit and test + val)):
            return splits, rule
        groups: dict[str, list[int]] = {}
        for i in np.flatnonzero(splits == "train"):
            groups.setdefault(self.strata[i], []).append(int(i))
        cuts = list(rule.cuts)
        for stratum, place in zip(
            groups, match_values(groups, [c.stratum for c in cuts]), strict=True
        ):
            if place < 0 and not fit:
                continue
            members = np.array(groups[stratum])
            draws = np.array([int(_hash(rule.seed, self.keys[i]), 16) / 2**48 for i in members])
            if place < 0:
                cuts.append(_cut(stratum, np.sort(draws), test, val))
            if not has_val:
                splits[members[(draws >= cuts[place].test) & (draws < cuts[place].val)]] = "val"
            if not has_test:
                splits[members[draws < cuts[place].test]] = "test"
        return splits, replace(rule, cuts=tuple(sorted(cuts, key=lambda cut: cut.stratum)))

    def with_witnesses(self, rule: SplitRule, encoder: Encoder) -> SplitRule:
        """``rule`` with what :meth:`recognises` needs."""
        if not rule.cuts and None not in self.given:
            return rule
        chosen = sorted(zip(self._name_hashes(), self.ids, strict=True))[:WITNESSES]
        witnesses = {f"{name}:{_contents(encoder, i)}" for name, i in chosen}
        return replace(rule, witnesses=tuple(sorted(witnesses.union(rule.witnesses))))

    def recognises(self, rule: SplitRule, encoder: Encoder) -> bool:
        """Whether this is the data that ``rule`` was drawn on, or overlaps with it."""
        names = {witness.partition(":")[0] for witness in rule.witnesses}
        return bool(names) and any(
            name in names and f"{name}:{_contents(encoder, i)}" in rule.witnesses
            for name, i in zip(self._name_hashes(), self.ids, strict=True)
        )

    def _name_hashes(self) -> list[str]:
        return [_hash("witness", key) for key in self.keys]


def _hash(salt: object, key: str) -> str:
    return hashlib.sha256(f"{salt} {key}".encode(errors="backslashreplace")).hexdigest()[:12]


def _contents(encoder: Encoder, i: int) -> str:
    """A hash that ignores the order of rows, rounding, and the zeros of inputs gained later."""
    inputs = [v.ravel() for k, v in encoder.elements(np.array([i])).items() if k != "y"]
    values = np.sort(np.concatenate(inputs)).clip(-6e4, 6e4).astype("<f2")
    return hashlib.sha256(values[values != 0].tobytes()).hexdigest()[:12]


def _cut(stratum: str, draws: np.ndarray, test: float, val: float) -> Cut:
    """Each fraction gets at least one set, as long as one is left to train on."""
    bounds, taken = [], 0
    for fraction in (test, val):
        wanted = max(1, round(fraction * len(draws))) if fraction else 0
        taken = min(taken + wanted, len(draws) - 1)
        bounds.append(float(draws[taken]) if taken else 0.0)
    return Cut(stratum, *bounds)
