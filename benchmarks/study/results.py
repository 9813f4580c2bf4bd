"""The file of results, from which the study resumes and its tables are built."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path

from benchmarks.study.plan import RATES, SCALES, SEEDS, Variant
from benchmarks.study.problems import PROBLEMS
from benchmarks.study.trial import trial

KEY = ("task", "variant", "lr", "seed", "steps", "sets")
SCORES = ("parameters", "seconds", "validation", "test", "larger", *SCALES)
HELD_OUT_SETS = 2000


@dataclass
class Results:
    """Runs by their settings. One that the file lacks is made and saved, if ``train`` allows.

    ``budget`` multiplies the steps of every run, and under 1 its held-out sets too.
    """

    path: Path
    budget: float = 1.0
    train: bool = True

    def __post_init__(self) -> None:
        lines = (
            self.path.read_text().splitlines() if self.path.exists() else [",".join(KEY + SCORES)]
        )
        reader = csv.DictReader(lines)
        if reader.fieldnames != [*KEY, *SCORES]:
            raise ValueError(f"{self.path} is no file of this study: it starts with {lines[:1]}")
        self.rows = {tuple(row[name] for name in KEY): row for row in reader}

    def scores(self, task: str, variant: Variant, score: str) -> list[float]:
        """A score for each seed, at the chosen learning rate."""
        lr = self.rate(task, variant.tuned)
        return [self.score(task, variant, lr, seed, score) for seed in SEEDS]

    def rate(self, task: str, variant: Variant) -> float:
        """The learning rate with the best validation score on the first seed."""

        def merit(lr: float) -> float:
            value = self.score(task, variant, lr, SEEDS[0], "validation")
            return -math.inf if math.isnan(value) else -value if PROBLEMS[task].is_error else value

        return max(RATES, key=merit)

    def score(self, task: str, variant: Variant, lr: float, seed: int, score: str) -> float:
        steps = math.ceil(self.budget * PROBLEMS[task].steps)
        sets = math.ceil(min(self.budget, 1) * HELD_OUT_SETS)
        key = tuple(map(str, (task, variant.name, lr, seed, steps, sets)))
        if key not in self.rows:
            settings = dict(zip(KEY, key, strict=True))
            if not self.train:
                raise ValueError(f"{self.path} lacks the run {settings}: finish the study first")
            self.rows[key] = settings | trial(task, variant, lr, seed, steps, sets)
            self.save()
            print(*self.rows[key].values(), sep="  ", flush=True)
        return float(self.rows[key][score])

    def save(self) -> None:
        """Replace the file in one step, so that an interruption leaves no half of a row."""
        partial = self.path.with_name(self.path.name + ".partial")
        with partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, KEY + SCORES, lineterminator="\n")
            writer.writeheader()
            writer.writerows(self.rows.values())
        partial.replace(self.path)
