"""Run what is missing of the study, and print its tables."""

import argparse
import math
from pathlib import Path

import torch

from benchmarks.study.plan import TABLES, TASKS, Table
from benchmarks.study.report import markdown, write
from benchmarks.study.results import Results


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    add = parser.add_argument
    add("--results", type=Path, default=Path(__file__).with_name("results.csv"), metavar="FILE")
    add("--tables", nargs="+", default=list(TABLES), choices=list(TABLES))
    add("--tasks", nargs="+", choices=TASKS, help="only these columns")
    add("--budget", type=float, default=1.0, help="a factor on the number of steps")
    add("--validate", action="store_true", help="print validation scores in place of test scores")
    add("--write", type=Path, metavar="PAGE", help="train nothing; update this page and its plot")
    args = parser.parse_args(argv)
    if not 0 < args.budget < math.inf:
        parser.error(f"--budget must be above 0, got {args.budget}")
    if args.write and (args.validate or args.tasks or args.tables != list(TABLES)):
        parser.error("--write fills the whole page: leave out --validate, --tasks and --tables")

    results = Results(args.results, args.budget, train=not args.write)
    if args.write:
        return write(args.write, results)
    for name in args.tables:
        columns = TABLES[name].columns.items()
        chosen = {
            key: column for key, column in columns if not args.tasks or column[0] in args.tasks
        }
        table = Table(TABLES[name].rows, chosen)
        text = markdown(table, results, "validation" if args.validate else "test")
        print(f"\n{name}\n\n{text}\n", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The models are too small for more, and the times are for one.
    main()
