"""`runner list`."""

import argparse


def list_command(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="runner list", description="Rank the runs under a folder, best first.")
    parser.add_argument("root", nargs="?", default="outputs", metavar="ROOT")
    parser.add_argument("--sort", metavar="METRIC", help="such as test/accuracy; by default, the monitored metric")
    formats = parser.add_mutually_exclusive_group()
    for output_format in ("json", "csv"):
        formats.add_argument(f"--{output_format}", dest="output_format", action="store_const", const=output_format)
    flags = parser.parse_args(arguments)
    from runner.sweep.leaderboard import list_runs

    print(list_runs(flags.root, sort=flags.sort, output_format=flags.output_format or "text").rstrip("\n"))
