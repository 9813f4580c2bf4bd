"""The study's tables and its plot."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.study.plan import LARGER, TABLES, TASKS, Table
from benchmarks.study.problems import PROBLEMS
from benchmarks.study.results import Results
from pyg_sets.viz.drawing import ACCENT, BLUE, panels


def cell(values: list[float], digits: int) -> str:
    if not np.isfinite(values).all():
        return "diverged"
    mean, spread = np.mean(values), np.std(values, ddof=1)
    if mean >= 1000:
        return "over 1,000"
    return f"{mean:.{digits}f} ± {spread:.{digits}f}"


def markdown(table: Table, results: Results, held_out: str = "test") -> str:
    """Mean and standard deviation over the seeds. ``held_out`` stands in for the test score."""
    headings, columns = [], []
    for heading, (task, score) in table.columns.items():
        is_error = PROBLEMS[task].is_error and score != "seconds"
        headings.append(heading + " ↓" * is_error)
        score = held_out if score == "test" else score
        columns.append([cell(results.scores(task, v, score), 1 + is_error) for v in table.rows])
    rows = [["", *headings], ["---", *["--:"] * len(headings)]]
    rows += zip((f"`{variant.name}`" for variant in table.rows), *columns, strict=True)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results: Results) -> Figure:
    """Each model's runs on each task, on sets as in training and on larger ones."""
    variants = TABLES["models"].rows
    figure, axes = panels(len(TASKS), columns=3, size=(3.7, 2.6))
    series = [
        ("test", BLUE, "o", -0.16, "sets as in training"),
        ("larger", ACCENT, "x", 0.16, f"sets {LARGER} times as large"),
    ]
    for ax, task in zip(axes, TASKS, strict=True):
        for score, colour, marker, shift, label in series:
            values = np.array([results.scores(task, variant, score) for variant in variants])
            places = np.arange(len(variants)).repeat(values.shape[1]) + shift
            ax.scatter(values.ravel(), places, 20, colour, marker=marker, alpha=0.75, label=label)
        ax.set_yticks(range(len(variants)), [variant.name for variant in variants])
        ax.set(title=task, xlabel=PROBLEMS[task].unit, ylim=(len(variants) - 0.5, -0.5))
        if task == "maximum":
            ax.set_xscale("log")
        if PROBLEMS[task].is_error:
            ax.invert_xaxis()
        ax.grid(alpha=0.25)
    title = "One mark for each seed; further right is better"
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside upper center", ncols=2, title=title
    ).set_frame_on(False)
    return figure


def write(page: Path, results: Results) -> None:
    """Fill each table's place between its two comments, and draw the plot beside the page."""
    text = page.read_text(encoding="utf-8")
    for name, table in TABLES.items():
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        parts = re.split(f"{start}|{end}", text)
        if len(parts) != 3:
            raise ValueError(f"{page} needs the lines {start} and {end}, once each")
        text = f"{parts[0]}{start}\n\n{markdown(table, results)}\n\n{end}{parts[2]}"
    (page.parent / "images").mkdir(exist_ok=True)
    plot(results).savefig(page.parent / "images" / "study.png", dpi=100)
    page.write_text(text, encoding="utf-8")
