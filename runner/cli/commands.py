"""The subcommands, such as `list` and `predict`. Each imports only what it needs, so that it starts fast."""

import argparse
import json
from collections.abc import Callable

from runner.cli.output import format_metrics
from runner.imports import add_cwd_to_path


def _parser(name: str, description: str, *, takes_model: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"runner {name}", description=description)
    if takes_model:
        parser.add_argument("run", metavar="RUN", help="a run's directory, or an export")
        parser.add_argument("--trust-code", action="store_true", help="let an export import the Python code it names")
        add_cwd_to_path()
    return parser


def _list(arguments: list[str]) -> None:
    parser = _parser("list", "Rank the runs under a folder, best first.")
    parser.add_argument("root", nargs="?", default="outputs", metavar="ROOT")
    parser.add_argument("--sort", metavar="METRIC", help="such as test/accuracy; by default, the monitored metric")
    formats = parser.add_mutually_exclusive_group()
    for output_format in ("json", "csv"):
        formats.add_argument(f"--{output_format}", dest="output_format", action="store_const", const=output_format)
    flags = parser.parse_args(arguments)
    from runner.sweep.leaderboard import list_runs

    print(list_runs(flags.root, sort=flags.sort, output_format=flags.output_format or "text").rstrip("\n"))


def _inspect(arguments: list[str]) -> None:
    from runner.cli.training import parse_flags

    composer, flags, _ = parse_flags(arguments)
    if flags.help:
        print("usage: runner inspect [OVERRIDES]\n\nShow a config's data, layers, schedules and directory, untrained.")
        return
    job = composer.job(flags.overrides)
    from runner.cli.inspection import inspect

    print(inspect(job))


def _evaluate(arguments: list[str]) -> None:
    parser = _parser("evaluate", "Score the best weights on the test split, or on a file.", takes_model=True)
    parser.add_argument("file", nargs="?", metavar="FILE")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_intermixed_args(arguments)
    from runner.cli.evaluate import evaluate
    from runner.rundir.json_files import json_safe

    scores = evaluate(flags.run, flags.file, trust_code=flags.trust_code)
    print(json.dumps(json_safe(scores)) if flags.json else format_metrics(scores))


def _predict(arguments: list[str]) -> None:
    parser = _parser("predict", "Write a prediction for each row of a file.", takes_model=True)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--out", required=True, metavar="OUT.csv")
    flags = parser.parse_args(arguments)
    from runner.model.stored import load

    load(flags.run, trust_code=flags.trust_code, device="auto").write_predictions(flags.file, flags.out)
    print(flags.out)


def _export(arguments: list[str]) -> None:
    parser = _parser("export", "Write a model that needs neither its run nor its training files.", takes_model=True)
    parser.add_argument("--out", required=True, metavar="PATH", help="ONNX, if it ends in .onnx")
    flags = parser.parse_args(arguments)
    from runner.model.stored import export

    export(flags.run, flags.out, trust_code=flags.trust_code)
    print(flags.out)


def _convert(arguments: list[str]) -> None:
    parser = _parser("convert", "Print a FATE job's network, loss and optimizer as an experiment.")
    parser.add_argument("job", metavar="JOB.json")
    flags = parser.parse_args(arguments)
    from runner.spec.fate import convert_job

    print(convert_job(flags.job), end="")


COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "inspect": _inspect,
    "list": _list,
    "evaluate": _evaluate,
    "predict": _predict,
    "export": _export,
    "convert": _convert,
}
