"""`runner sync`: sending existing runs to a tracker."""

import argparse
import os
import sys
from typing import Any

from runner.errors import UsageError
from runner.loggers.options import is_histograms, parse_loggers
from runner.overrides import override_key
from runner.rundir.directory import RunDirectory
from runner.sweep.entries import read_runs
from runner.trackers.destination import BUILT_IN, Busy, Destination
from runner.trackers.run_info import read_run_info
from runner.urls import refuse_url

_Loggers = dict[str, dict[str, Any]]

_VARIABLES = {"mlflow": ["MLFLOW_TRACKING_URI"], "wandb": ["WANDB_API_KEY", "WANDB_PROJECT", "WANDB_MODE"]}
"""Those that show which tracker is in use. The first that has one set counts."""
_MAX_FAILURES = 3
"""After this many in a row, a tracker is taken to be down."""


def sync_command(arguments: list[str]) -> int | None:
    parser = argparse.ArgumentParser(prog="runner sync", description="Send runs to a tracker, as far as it lacks them.")
    parser.add_argument("root", nargs="?", default="outputs", metavar="ROOT", help="a run, or a folder of runs")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="logger=NAME",
        help="the tracker and its options, as in training; by default, each run's own, or else the environment's",
    )
    flags = parser.parse_args(arguments)
    if _is_logger_key(flags.root) and "=" in flags.root:
        flags.root, flags.overrides = "outputs", [flags.root, *flags.overrides]
    refuse_url(flags.root, "ROOT", "Rerun the runs' command with logger=NAME, which fetches and sends them.")
    named = _named_trackers(flags.overrides) if flags.overrides else {}
    runs = [RunDirectory(entry.path) for entry in read_runs(os.path.expanduser(flags.root))]
    if not runs:
        raise UsageError(f"There are no runs under {flags.root}. Give the folder that holds them, as in run.root.")
    chosen = [[Destination(run, *tracker) for tracker in _trackers_of(run, named).items()] for run in runs]
    if not any(chosen):
        raise UsageError(
            "No tracker is named by these runs or by MLFLOW_TRACKING_URI. Add logger=mlflow or logger=wandb."
        )
    for run, destinations in zip(runs, chosen, strict=True):
        if not destinations:
            print(f"{run}: not sent, as it names no tracker")
    return _send_all([destination for destinations in chosen for destination in destinations])


def _send_all(destinations: list[Destination]) -> int:
    from runner.trackers.session import describe_error

    for destination in destinations:
        destination.check_installed()
        destination.check_target()
    failures, unsent = dict.fromkeys(map(str, destinations), 0), 0
    for destination in destinations:
        if failures[str(destination)] >= _MAX_FAILURES:
            unsent += 1
            continue
        try:
            outcome = _send(destination)
        except Exception as error:
            failures[str(destination)] += 1
            unsent += 1
            outcome = f"failed: {describe_error(error, destination)}"
        else:
            failures[str(destination)] = 0
        print(f"{destination.directory} -> {destination}: {outcome}", flush=True)
    if unsent:
        print(f"Error: {unsent} of {len(destinations)} were not sent. Run the same command to go on.", file=sys.stderr)
    return 1 if unsent else 0


def _send(destination: Destination) -> str:
    from runner.trackers.session import open_session

    if not (run := read_run_info(destination.directory)):
        return "nothing to send, as it has committed no step or its result.json or config is damaged"
    try:
        with open_session(destination, run) as session:
            session.send(run)
    except Busy:
        return "left to the process that is sending it now"
    sent, state = session.sent, f"{run.status} at step {run.step}"
    return f"sent {sent['lines']} lines and {sent['figures']} figures; {state}" if sent else f"up to date; {state}"


def _is_logger_key(override: str) -> bool:
    return override_key(override).partition(".")[0] == "logger" or override_key(override).startswith("run.loggers")


def _named_trackers(overrides: list[str]) -> _Loggers:
    from runner.cli.composing import Composer

    if other := next((override for override in overrides if not _is_logger_key(override)), None):
        raise UsageError(f"{other}: sync takes one folder, and then only logger=NAME and that logger's options.")
    loggers = Composer().job(overrides).config.run.loggers
    if not (trackers := {name: options for name, options in loggers.items() if not is_histograms(name, options)}):
        raise UsageError(f"{' '.join(overrides)} names no tracker. Use logger=mlflow or logger=wandb.")
    return trackers


def _trackers_of(run: RunDirectory, named: _Loggers) -> _Loggers:
    """An option that the command leaves out is the run's own, so that it goes to the same experiment again."""
    stored = _stored_trackers(run)
    if named:
        return {name: _filled_in(options, stored.get(name, {})) for name, options in named.items()}
    in_use = [name for name, variables in _VARIABLES.items() if any(map(os.environ.get, variables))]
    return stored or parse_loggers({name: {} for name in in_use[:1]})


def _filled_in(options: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    return {key: stored.get(key) if value is None else value for key, value in options.items()}


def _stored_trackers(run: RunDirectory) -> _Loggers:
    """Only the built-in ones, since no code that a run names is executed."""
    try:
        loggers = parse_loggers((run.read_config_fast() or {})["run"]["loggers"])
    except (LookupError, TypeError, UsageError):
        return {}
    return {name: options for name, options in loggers.items() if name in BUILT_IN and "_target_" not in options}
