"""Results as text for people. ``--json`` gives the same to programs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_MOST_LISTED = 12


def score_line(split: str, scores: Mapping[str, Any]) -> str:
    """The numbers of ``evaluate`` on one line.

    >>> score_line("test", {"sets": 908, "accuracy": 0.5, "confusion": []})
    'test: accuracy 0.5000 (908 sets)'
    """
    numbers = [f"{name} {value:#.4g}" for name, value in scores.items() if isinstance(value, float)]
    return f"{split}: {', '.join(numbers)} ({scores['sets']:,} sets)"


def run_lines(run: Any) -> Iterator[str]:
    """The scores of what ``train`` returned."""
    return (score_line(split, scores) for split, scores in run.scores.items())


def growth_lines(run: Any) -> Iterator[str]:
    """What ``train_grown`` added, and the old and new scores before and after training."""
    report = run.report
    outputs = "classes" if report["score"] == "accuracy" else "targets"
    yield f"new inputs: {_some(report['inputs']) or 'none'}"
    yield f"new {outputs}: {_some(report['outputs']) or 'none'}"
    stages = ("before", "after")
    rows = [
        [f"{part} {outputs}", *(_score(report[stage][part]) for stage in stages)]
        for part in (("old", "new", "all") if report["outputs"] else ("all",))
    ]
    yield from _table([f"{report['split']} {report['score']}", *stages], rows)
    if report["after"]["old"] is None:
        yield f"The old {outputs} were not scored: --old-data gives sets of them."
    yield ""


def fact_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    """What ``inspect_data`` found."""
    splits = facts["splits"]
    yield f"{facts['name']}: {facts['kind']}, {facts['task']}"
    yield f"inputs: {_some(facts['features'])}"
    if facts["targets"]:
        yield f"targets: {_some(facts['targets'])}"
    yield from _table(
        ["split", "sets", "elements", "smallest", "median", "largest"],
        [[name, s["sets"], s["elements"], *_spread(s["sizes"])] for name, s in splits.items()],
    )
    yield from _table(
        ["class", *splits],
        [[name, *(s["classes"][name] for s in splits.values())] for name in facts["classes"]],
    )
    yield from _table(
        ["extent", "smallest", "median", "largest"],
        [[axis, *_spread(widths)] for axis, widths in facts["extents"].items()],
    )
    yield from _table(
        ["points in a ball", "fewest", "median", "most", "alone"],
        [
            [f"radius {b['radius']:g}", *_spread(b), f"{b['alone']:.0%}"]
            for b in facts["neighbours"]
        ],
    )
    yield from _table(["column", "empty cells"], [*facts["empty_cells"].items()])
    yield f"\nunreadable: {len(facts['unreadable']) or 'none'}"
    for file in facts["unreadable"]:
        yield f"  {file['name']}: {file['cause']}"
    yield f"duplicates across splits: {len(facts['duplicates']) or 'none'}"
    for group in facts["duplicates"]:
        members = zip(group["names"], group["splits"], strict=True)
        yield "  " + " = ".join(f"{name} ({split})" for name, split in members)
    for note in facts["notes"]:
        yield f"note: {note}"


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:#.4g}"


def _spread(values: Mapping[str, float]) -> list[float]:
    return [values["min"], values["median"], values["max"]]


def _table(head: Sequence[str], rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    if not rows:
        return
    cells = [[_text(value) for value in row] for row in (head, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    yield ""
    for name, *numbers in cells:
        yield "  ".join([name.ljust(first), *map(str.rjust, numbers, widths)])


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:.4g}"
