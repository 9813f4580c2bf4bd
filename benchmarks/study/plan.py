"""What the study compares: the variants, and the tables in which they meet."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.study.contenders import MODELS

SEEDS = (0, 1, 2)
RATES = (2e-3, 6e-3, 2e-2)
TASKS = ("outlines", "maximum", "families", "odd one", "questions", "mixtures")
LARGER = 4
SCALES = {"shrunk": 1e-3, "enlarged": 1e3}
_OWN_RATE = (("residual", False), ("reduce", "sum"))


@dataclass(frozen=True)
class Variant:
    """A model with its options, its optimiser, and whether each set is centred and scaled first."""

    model: str
    options: dict[str, Any] = field(default_factory=dict)
    optimizer: str = "AdamW"
    normalize: bool = False

    @property
    def name(self) -> str:
        parts = [self.model, *(f"{key}={value}" for key, value in self.options.items())]
        parts += [self.optimizer] * (self.optimizer != "AdamW") + ["Normalize"] * self.normalize
        return " ".join(parts)

    @property
    def tuned(self) -> "Variant":
        """The variant whose best learning rate this one takes: skips and sums move that rate."""
        kept = [pair for pair in self.options.items() if pair in _OWN_RATE]
        return Variant(self.model, dict(kept), self.optimizer)


@dataclass(frozen=True)
class Table:
    """A row for each variant. A column's heading leads to its task and the name of its score."""

    rows: list[Variant]
    columns: dict[str, tuple[str, str]] = field(default_factory=lambda: on_tasks("test"))


def on_tasks(score: str) -> dict[str, tuple[str, str]]:
    return {task: (task, score) for task in TASKS}


def varied(model: str, **choices: list[Any]) -> list[Variant]:
    """The plain model, and then one option changed at a time."""
    changes = [{key: value} for key, values in choices.items() for value in values]
    return [Variant(model, options) for options in [{}, *changes]]


_models = [Variant(model) for model in MODELS]
_pools = [
    *varied("simple", reduce=["mean", "sum"]),
    *varied("context", reduce=["mean", "sum"]),
    *varied("relation", reduce=["max", "sum"]),
]
_activations = [v for model in ("simple", "context") for v in varied(model, act=["gelu", "tanh"])]
_feeding = [
    *varied("context", norm=["set"], residual=[False]),
    *(Variant("context", {"residual": False, "sources": s}) for s in ("input", (0, 1, 1))),
]
_scales = [
    Variant("simple"),
    Variant("context", {"norm": "set"}),
    Variant("deep_sets"),
    Variant("simple", normalize=True),
    Variant("context", {"norm": "set"}, normalize=True),
]
TABLES = {
    "models": Table(_models),
    "cost": Table(_models, on_tasks("seconds")),
    "pools": Table(_pools),
    "larger": Table(_pools + [v for v in _models if v not in _pools], on_tasks("larger")),
    "activations": Table(_activations),
    "feeding": Table(_feeding),
    "optimisers": Table([Variant("context", optimizer=o) for o in ("AdamW", "Adam", "Adamax")]),
    "scale": Table(
        _scales,
        {"as trained": ("outlines", "test")}
        | {f"× {factor:g}": ("outlines", name) for name, factor in SCALES.items()}
        | {"trained on all scales": ("any scale", "test")},
    ),
}
