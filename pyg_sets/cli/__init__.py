"""The ``pyg-sets`` command: arguments in, library calls out. ``COMMANDS`` has the subcommands."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from pyg_sets import __version__
from pyg_sets.cli.commands import COMMANDS, Command

_EXPECTED = (ValueError, TypeError, OSError, ImportError, FloatingPointError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 1 after an error, 130 after Ctrl-C."""
    args = {name: v for name, v in vars(_parser().parse_args(argv)).items() if v is not None}
    name = args.pop("command")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            COMMANDS[name].run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        resumes = any("--resume" in group for group in COMMANDS[name].options.values())
        _tell("stopped; the same command with --resume goes on" if resumes else "stopped")
        return 130
    except Exception as error:
        if os.environ.get("PYG_SETS_TRACEBACK"):
            raise
        if isinstance(error, _EXPECTED):
            _tell(f"error: {error}")
        else:
            cause = " ".join(str(error).split())
            _tell(f"error: {type(error).__name__}: {cause} (PYG_SETS_TRACEBACK=1 shows where)")
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pyg-sets", description="Neural networks on sets and point clouds.")
    parser.add_argument("--version", action="version", version=f"pyg-sets {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            usage=_usage(command),
        )
        for heading, options in command.options.items():
            group = subparser.add_argument_group(heading)
            for option, details in options.items():
                group.add_argument(option, default=None, **details)
    return parser


def _usage(command: Command) -> str:
    forms = {"?": "[{}]", "+": "{}...", None: "{}"}
    positionals = [
        forms[details.get("nargs")].format(details["metavar"])
        for options in command.options.values()
        for option, details in options.items()
        if not option.startswith("-")
    ]
    return " ".join(["%(prog)s", *positionals, "[options]"])


def _tell(message: str) -> None:
    print(f"pyg-sets: {message}", file=sys.stderr)
