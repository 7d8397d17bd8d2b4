"""The subcommands, such as `list` and `predict`. Each imports only what it needs, so that it starts fast."""

import argparse
import json
import logging
import os
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING

from runner.cli.output import format_metrics
from runner.errors import UsageError, list_first_few
from runner.imports import add_cwd_to_path
from runner.rundir.directory import RunDirectory
from runner.rundir.import_guard import is_in_a_run, not_importing_from_runs
from runner.rundir.trust import trusting_code
from runner.urls import DOWNLOAD_IT, UPLOAD_IT, refuse_url

if TYPE_CHECKING:
    from runner.model.predictor import Predictor
    from runner.model.stored import ModelAtStep, StoredModel

log = logging.getLogger(__name__)

_DATA_HELP = "or, for a dataset of your own, other arguments, such as data.test.split=dev"


def _parser(name: str, description: str, *, takes_model: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"runner {name}", description=description)
    if takes_model:
        parser.add_argument("run", metavar="RUN", help="a run's directory or URL, or an export")
        parser.add_argument(
            "--trust-code", action="store_true", help="let an export or a run from a bucket import the code it names"
        )
        parser.add_argument("--stored-code", action="store_true", help="use the run's own copy of your code")
        parser.add_argument("--step", type=int, metavar="N", help="use the weights at this step, replaying if need be")
        if not is_in_a_run(os.curdir):
            add_cwd_to_path()
    return parser


def _add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps; by default, a GPU if there is one")


def _open_model(flags: argparse.Namespace) -> tuple["StoredModel", "Predictor"]:
    from runner.data.devices import choose_device
    from runner.model.stored import StoredModel

    _refuse_second_run(flags.run, flags.data)
    try:
        device = choose_device(flags.device)
    except UsageError as error:  # Its message names the config's key.
        raise UsageError(str(error).replace("run.device", "--device")) from error
    with trusting_code(flags.trust_code):
        stored = StoredModel.read(flags.run, _model_at_step(flags, flags.device), stored_code=flags.stored_code)
        if flags.step is None:
            stored.explain_best_weights(flags.run)
        return stored, stored.build(device, trust_code=flags.trust_code, stored_code=flags.stored_code)


def _refuse_second_run(first: str, further_arguments: list[str]) -> None:
    """A pattern such as outputs/first-* also matches the run's forks, and what a restart has moved aside."""
    for path in further_arguments:
        run = RunDirectory(path)
        if all(map(os.path.isfile, (run.config, run.provenance, run.result))):
            raise UsageError(f"RUN: both {first} and {path} are runs. Name one; `python -m runner list` shows them.")


def _model_at_step(flags: argparse.Namespace, device: str = "auto") -> "ModelAtStep | None":
    if (step := flags.step) is None:
        return None
    from runner.mirror.reading import local_path, state_at
    from runner.replay.retraining import model_at_step

    if not (run := local_path(flags.run, state_at(step), "RUN")).is_dir():
        raise UsageError(f"--step: {flags.run} is not a run's directory, and only a run has steps.")
    with not_importing_from_runs():
        found = model_at_step(run, step, device)
    if found.run.path != run:
        log.info("Step %d lies before the branch, so this is the model of %s, with its config.", step, found.run)
    return found


def _diff(arguments: list[str]) -> None:
    parser = _parser("diff", "Show how two runs differ: config, code, data and library versions.")
    parser.add_argument("a", metavar="A", help="a run's directory")
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("further", nargs="*", default=[], help=argparse.SUPPRESS)
    flags = parser.parse_args(arguments)
    if flags.further:
        named = list_first_few([flags.a, flags.b, *flags.further])
        raise UsageError(f"diff compares two runs, but got {named}. Name two; `python -m runner list` shows them.")
    from runner.cli.diff import diff_runs

    print(diff_runs(flags.a, flags.b))


def _inspect(arguments: list[str]) -> None:
    from runner.cli.training import parse_flags

    composer, flags, _ = parse_flags(arguments, sweep_advice="inspect shows one config, so choose one.")
    if flags.help:
        print("usage: runner inspect [OVERRIDES]\n\nShow a config's data, layers, schedules and directory, untrained.")
        return
    job = composer.job(flags.overrides)
    from runner.cli.inspection import inspect

    print(inspect(job))


def _evaluate(arguments: list[str]) -> None:
    parser = _parser("evaluate", "Score the best weights on the test split, or on a file.", takes_model=True)
    parser.add_argument("data", nargs="*", metavar="FILE", help=_DATA_HELP)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--batch-size", type=int, default=128, metavar="ROWS", help="128 by default")
    _add_device_flag(parser)
    flags = parser.parse_intermixed_args(arguments)
    if flags.batch_size < 1:
        raise UsageError(f"--batch-size: must be at least 1, but is {flags.batch_size}.")
    from runner.cli.data_arguments import new_data
    from runner.cli.evaluate import evaluate
    from runner.rundir.json_files import json_safe

    stored, predictor = _open_model(flags)
    scores = evaluate(stored, predictor, new_data(flags.data, stored.description), flags.batch_size)
    print(json.dumps(json_safe(scores)) if flags.json else format_metrics(scores))


def _predict(arguments: list[str]) -> None:
    parser = _parser("predict", "Write a prediction for each row of a file.", takes_model=True)
    parser.add_argument("data", nargs="+", metavar="FILE", help=_DATA_HELP)
    parser.add_argument("--out", required=True, metavar="OUT.csv")
    _add_device_flag(parser)
    flags = parser.parse_intermixed_args(arguments)
    from runner.cli.data_arguments import new_data

    stored, predictor = _open_model(flags)
    source = new_data(flags.data, stored.description)
    assert source is not None
    predictor.write_predictions(source, flags.out)
    print(flags.out)


def _export(arguments: list[str]) -> None:
    parser = _parser("export", "Write a model that needs neither its run nor its training files.", takes_model=True)
    parser.add_argument("--out", required=True, metavar="PATH", help="ONNX, if it ends in .onnx")
    parser.add_argument(
        "--format",
        choices=["safetensors", "onnx", "huggingface"],
        help="huggingface writes a folder for from_pretrained; by default, the format follows from PATH",
    )
    flags, further = parser.parse_known_args(arguments)
    _refuse_second_run(flags.run, further)
    parser.parse_args(arguments)  # This refuses any other argument that is left over.
    refuse_url(flags.out, "--out", UPLOAD_IT)
    from runner.model.stored import export

    with trusting_code(flags.trust_code):
        options = {"format": flags.format, "trust_code": flags.trust_code, "stored_code": flags.stored_code}
        export(flags.run, flags.out, at_step=_model_at_step(flags), **options)
    print(flags.out)


def _convert(arguments: list[str]) -> None:
    parser = _parser("convert", "Print a FATE job's network, loss and optimizer as an experiment.")
    parser.add_argument("job", metavar="JOB.json")
    flags = parser.parse_args(arguments)
    refuse_url(flags.job, "JOB.json", DOWNLOAD_IT)
    from runner.spec.fate import convert_job

    print(convert_job(flags.job), end="")


def _defined_in(name: str) -> Callable[[list[str]], int | None]:
    """A command that has a module of its own."""
    return lambda arguments: pkgutil.resolve_name(f"runner.cli.{name}")(arguments)


COMMANDS: dict[str, Callable[[list[str]], int | None]] = {
    "inspect": _inspect,
    "verify": _defined_in("verify:verify"),
    "find-lr": _defined_in("find_lr:find_lr_command"),
    "list": _defined_in("listing:list_command"),
    "board": _defined_in("board:board_command"),
    "sync": _defined_in("sync:sync_command"),
    "diff": _diff,
    "evaluate": _evaluate,
    "predict": _predict,
    "export": _export,
    "convert": _convert,
}
