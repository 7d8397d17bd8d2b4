"""`runner list`, and the flags that `runner board` shares with it."""

import argparse
from typing import Any

from runner.errors import UsageError
from runner.sweep.leaderboard import list_runs
from runner.sweep.membership import LAST
from runner.sweep.selection import Selection


def list_command(arguments: list[str]) -> None:
    parser = parser_with_filters("list", "Rank the runs under a folder, best first.")
    formats = parser.add_mutually_exclusive_group()
    for output_format in ("json", "csv"):
        formats.add_argument(f"--{output_format}", dest="output_format", action="store_const", const=output_format)
    flags = parser.parse_args(arguments)
    print(list_runs(flags.root, flags.sort, flags.output_format or "text", selection_of(flags)).rstrip("\n"))


def parser_with_filters(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"runner {name}", description=description)
    parser.add_argument("root", nargs="?", default="outputs", metavar="ROOT")
    parser.add_argument("--sort", metavar="METRIC", help="such as test/accuracy; by default, the monitored metric")
    parser.add_argument("--s", dest="sort", help=argparse.SUPPRESS)  # This was short for --sort before --sweep came.
    filters = parser.add_argument_group("filters", "A run must pass all that are given.")
    filters.add_argument("--tag", action="append", default=[], help="it has this tag")
    filters.add_argument(
        "--where", action="append", default=[], metavar="KEY=VALUE", help="it has this value; repeat a key for either"
    )
    sweeps = filters.add_mutually_exclusive_group()
    sweeps.add_argument("--sweep", metavar="ID", help="it is in the sweep that printed this id")
    sweeps.add_argument("--last-sweep", dest="sweep", action="store_const", const=LAST, help="it is in the latest one")
    filters.add_argument("--best", type=int, metavar="N", help="it is among the best N of the rest, by --sort")
    return parser


def selection_of(flags: argparse.Namespace) -> Selection:
    where: dict[str, list[Any]] = {}
    for condition in flags.where:
        key, equals, value = condition.partition("=")
        if not (key and equals):
            raise UsageError(f"--where: expected KEY=VALUE, such as optimizer.lr=0.01, but got {condition!r}.")
        where.setdefault(key, []).append(value)
    return Selection(flags.tag, where, flags.sweep, flags.best)
