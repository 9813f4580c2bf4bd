"""Holding out sets where the data does not say which."""

import hashlib
from dataclasses import replace

import numpy as np

from pyg_sets.datasets.dataset import SetDataset
from pyg_sets.datasets.encoding import Encoder
from pyg_sets.datasets.fingerprints import FINGERPRINT, SKETCH, near_copies, unpacked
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
        """``rule`` with what tells :meth:`for_model` that this is the data it was drawn on."""
        if not rule.cuts and None not in self.given:
            return rule
        chosen = sorted(zip(self._name_hashes(), self.ids, strict=True))[:WITNESSES]
        witnesses = _witnesses(chosen, encoder).union(rule.witnesses)
        return replace(rule, witnesses=tuple(sorted(witnesses)))

    def for_model(
        self, drawn: np.ndarray, rule: SplitRule, encoder: Encoder, notes: list[str]
    ) -> np.ndarray:
        """The splits to score a model on: as ``drawn`` for the data that ``rule`` was made on.

        Of other data without splits, what the model was not trained on is for testing.
        """
        names = {witness.partition(":")[0] for witness in rule.witnesses}
        named = [
            pair for pair in zip(self._name_hashes(), self.ids, strict=True) if pair[0] in names
        ]
        if named and _witnesses(named, encoder).intersection(rule.witnesses):
            self.note_leaks(drawn, rule, encoder, notes)
            return drawn
        splits = np.array([split or "test" for split in self.given], "U5")
        if any(self.given):
            self.note_leaks(splits, rule, encoder, notes)
            return splits
        if (seen := _trained_on(self.ids, rule, encoder)).any():
            notes.append(
                f"{seen.sum():,} of its {len(seen):,} sets are copies of the model's training "
                "sets, and are left out of the test split"
            )
        return np.where(seen, "train", splits)

    def note_leaks(
        self, splits: np.ndarray, rule: SplitRule, encoder: Encoder, notes: list[str]
    ) -> None:
        """Say where sets that the model was trained on are held out."""
        for split in ("val", "test"):
            if (seen := _trained_on(self.ids[splits == split], rule, encoder)).any():
                notes.append(
                    f"{seen.sum():,} of its {len(seen):,} {split} sets are copies of the model's "
                    "training sets, which flatters the scores"
                )

    def _name_hashes(self) -> list[str]:
        return [_hash("witness", key) for key in self.keys]


def _hash(salt: object, key: str) -> str:
    return hashlib.sha256(f"{salt} {key}".encode(errors="backslashreplace")).hexdigest()[:12]


def _witnesses(named: list[tuple[str, int]], encoder: Encoder) -> set[str]:
    names, ids = zip(*named, strict=True)
    found = SetDataset(encoder, np.array(ids)).fingerprints()
    return {f"{name}:{contents:012x}" for name, contents in zip(names, found, strict=True)}


def _trained_on(ids: np.ndarray, rule: SplitRule, encoder: Encoder) -> np.ndarray:
    if not (rule.trained and len(ids)):
        return np.zeros(len(ids), bool)
    sets = SetDataset(encoder, ids)
    exact = np.isin(sets.fingerprints(), unpacked(rule.trained, FINGERPRINT))
    return exact | near_copies(sets.sketches(), unpacked(rule.sketches, SKETCH))


def _cut(stratum: str, draws: np.ndarray, test: float, val: float) -> Cut:
    """Each fraction gets at least one set, as long as one is left to train on."""
    bounds, taken = [], 0
    for fraction in (test, val):
        wanted = max(1, round(fraction * len(draws))) if fraction else 0
        taken = min(taken + wanted, len(draws) - 1)
        bounds.append(float(draws[taken]) if taken else 0.0)
    return Cut(stratum, *bounds)
