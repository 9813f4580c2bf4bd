"""Run the benchmarks and print their table."""

import argparse
import os
import re
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Inputs, machine_rates, measure

MODULES = (
    "models", "attention", "relation", "episodes", "geometry", "operations", "layers", "command",
)  # fmt: skip
HEADER = (
    "| Work | Ours, ms | Fastest peer | Its ms | Ratio | Ratio to compiled | Peak MB, ours / peer "
    "| Share of machine |\n|---|--:|---|--:|--:|--:|--:|--:|"
)
CARD_HEADER = (
    "| Work | Ours, ms | Captured, ms | Fastest peer | Its ms | Compiled, ms | Ratio "
    "| Captured: ratio | Captured: to compiled | Peak MB, ours / peer |\n"
    "|---|--:|--:|---|--:|--:|--:|--:|--:|--:|"
)
START, END = "<!-- table -->", "<!-- end of table -->"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def row(name: str, found: dict[str, Any], rates: tuple[float, float]) -> str:
    times, peer = found["seconds"], found["peer"]
    ours = times["ours"]
    compiled = [time for key, time in times.items() if key.endswith("compiled")]
    share = ""
    if found["flops"]:
        share = f"{found['flops'] / ours / rates[0]:.0%} of FLOP/s"
    elif found["traffic"]:
        share = f"{found['traffic'] / ours / rates[1]:.0%} of bytes/s"
    peaks = (f"{peak / 1e6:,.0f}" for peak in found["peaks"])
    against = [peer, milliseconds(times[peer]), f"{times[peer] / ours:.2f}"] if peer else [""] * 3
    cells = [name, milliseconds(ours), *against, f"{min(compiled) / ours:.2f}" if compiled else ""]
    return "| " + " | ".join([*cells, " / ".join(peaks), share]) + " |"


def card_row(name: str, found: dict[str, Any], _: tuple[float, float]) -> str:
    times, peer = found["seconds"], found["peer"]
    ours, captured, theirs = times["ours"], times.get("captured"), times.get(peer)
    compiled = min((time for key, time in times.items() if key.endswith("compiled")), default=None)
    shown = [milliseconds(time) if time else "" for time in (ours, captured, theirs, compiled)]
    pairs = (theirs, ours), (theirs, captured), (compiled, captured)
    ratios = [f"{a / b:.2f}" if a and b else "" for a, b in pairs]
    peaks = " / ".join(f"{peak / 1e6:,.0f}" for peak in found["peaks"])
    return "| " + " | ".join([name, *shown[:2], peer or "", *shown[2:], *ratios, peaks]) + " |"


def write(page: Path, header: str, rows: dict[str, str]) -> None:
    """Put the rows in the page's table, in place of those with the same names."""
    before, table, after = re.split(f"{START}|{END}", page.read_text())
    old = {line.split(" | ")[0][2:]: line for line in table.strip().splitlines()[2:]}
    lines = "\n".join((old | rows).values())
    page.write_text(f"{before}{START}\n\n{header}\n{lines}\n\n{END}{after}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "clouds", type=Path, nargs="?", help="a folder of <class>/test/*.npy, 1,024 points each"
    )
    parser.add_argument("--modules", nargs="+", default=MODULES, choices=MODULES)
    parser.add_argument("--only", default="", help="a regular expression for the rows' names")
    parser.add_argument("--seconds", type=float, default=2, help="time spent on each row")
    parser.add_argument("--compiled", action="store_true", help="add peers under torch.compile")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="update this page's table")
    args = parser.parse_args(argv)

    inputs = Inputs(args.clouds, torch.device(args.device), args.compiled)
    rates = machine_rates(inputs.device)
    on_card = inputs.device.type == "cuda"
    header, show = (CARD_HEADER, card_row) if on_card else (HEADER, row)
    machine = torch.cuda.get_device_name() if on_card else f"{os.cpu_count()} cores"
    print(f"{args.clouds.name if args.clouds else 'Generated clouds'} on ", end="")
    print(f"{machine}, torch {torch.__version__}, {torch.get_num_threads()} threads: ", end="")
    print(f"{rates[0] / 1e9:.0f} GFLOP/s, {rates[1] / 1e9:.0f} GB/s\n\n{header}")
    torch.backends.cudnn.allow_tf32 = False  # Or convolutions alone would round to three digits.
    status = 0
    for module in args.modules:
        for name, make in import_module(f"benchmarks.{module}").CASES.items():
            if not re.search(args.only, name):
                continue
            torch.manual_seed(0)
            try:
                line = show(name, measure(make(inputs), inputs.device, args.seconds), rates)
            except (AssertionError, RuntimeError):
                traceback.print_exc()
                line, status = f"| {name} | failed |", 1
            print(line, flush=True)
            if args.write:
                write(args.write, header, {name: line})
    return status


if __name__ == "__main__":
    sys.exit(main())
