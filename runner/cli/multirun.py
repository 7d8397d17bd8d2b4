"""`python -m runner -m`: parses Hydra's sweep grammar into a grid or a search, runs it, and prints a leaderboard."""

import contextlib
import functools
import gc
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from hydra._internal.callbacks import Callbacks
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from runner import typed
from runner.cli import gpu_environment, launchers
from runner.cli.composing import Composer, as_job
from runner.cli.python_call import python_call
from runner.cli.shorthands import FileCache
from runner.cli.swept_values import averaged_choices, dimension, grid_choices
from runner.config import Job
from runner.distributed.context import init_distributed
from runner.distributed.world import World
from runner.errors import Interrupted, UsageError
from runner.experiment.launch import directory_of, launch, records_of, result_if_ended
from runner.loggers.python_logging import is_from_runner
from runner.overrides import override_key, shell_command
from runner.sharing.course import Course
from runner.sharing.eligibility import course_of
from runner.sweep.listing import outcome_rows
from runner.sweep.plans import Grid, Plan, RunOperations
from runner.sweep.recorded_sweep import RecordedSweep
from runner.sweep.search import Search, SearchOptions
from runner.sweep.sweep import Sweep
from runner.sweep.trials import Result, Trial
from runner.user_code.snapshot import CodeReader

log = logging.getLogger(__name__)

T = TypeVar("T")

_GRID, _SEARCH = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper", "runner.sweep.search.Search"


def multirun(
    overrides: Sequence[str] = (), *, model: Any = None, train: Any = None, val: Any = None, test: Any = None
) -> list[dict[str, Any]]:
    """Do what `python -m runner -m` does with these overrides, and return a dict for each trial, in their order.

    It is the trial's row of `list_runs`, plus the swept keys' values as `params`. A trial that fails raises nothing,
    and has the `status` "failed" and an `error`. The objects are as for `run`.
    Raises `UsageError` for a mistake that is found before any trial trains.
    """
    with python_call(overrides, model=model, train=train, val=val, test=test) as composer:
        return _sweep(composer, list(overrides), _trial_rows)


def sweep(composer: Composer, overrides: Sequence[str]) -> int:
    """Returns the exit status: 1 if a trial failed."""
    return _sweep(composer, overrides, _print_summary)


def _sweep(composer: Composer, overrides: Sequence[str], report: Callable[[RecordedSweep], T]) -> T:
    config = composer.compose(overrides, RunMode.MULTIRUN)
    with gpu_environment.applied({} if launchers.is_remote(config) else gpu_environment.read(config)):
        return _run_sweep(composer, config, overrides, report)


def _run_sweep(
    composer: Composer, config: DictConfig, overrides: Sequence[str], report: Callable[[RecordedSweep], T]
) -> T:
    distributed = init_distributed(World.from_environment())
    launchers.check(config, distributed)
    callbacks, created = Callbacks(config), []
    files = FileCache()  # A search and a launcher compose trials later, and get the config files as submitted.
    callbacks.on_multirun_start(config=config, config_name=composer.config_name)
    with distributed.propagating_failures(), _deduplicating_logs():
        make_plan = functools.partial(_make_plan, composer, config, overrides, files)
        distributed.run_on_rank_zero(lambda: created.append(RecordedSweep(make_plan())))
        state: Any = created[0] if distributed.is_rank_zero else None
        context = HydraContext(composer.loader.with_files(files), callbacks)
        try:
            launchers.run(state, distributed, _train, config, context)
        except Interrupted:
            if state:
                state.plan.warn_of_partial_restart(state.begun)
            raise
        reported = distributed.run_on_rank_zero(lambda: report(state))
    gc.collect()  # The caller may go on, and need the memory of the last trials.
    callbacks.on_multirun_end(config=config, config_name=composer.config_name)
    return reported


def _make_plan(composer: Composer, config: DictConfig, overrides: Sequence[str], files: FileCache) -> Plan:
    options = config.hydra.sweeper
    if (kind := options.get("_target_")) not in (_GRID, _SEARCH):
        raise UsageError(f"hydra/sweeper: {kind} cannot resume. Leave it out for a grid, or use hydra/sweeper=search.")
    overridden = set(map(override_key, overrides))  # The command line wins over hydra.sweeper.params.
    with composer.translating_errors(overrides):
        params = [f"{key!s}={value}" for key, value in (options.params or DictConfig({})).items_ex(resolve=False)]
        lines = [*(param for param in params if override_key(param) not in overridden), *overrides]
        parsed = OverridesParser.create(composer.hydra.config_loader).parse_overrides(lines)
    by_key = {override.get_key_element(): override for override in parsed}
    swept = {key: override for key, override in by_key.items() if override.is_sweep_override()}

    code, remote = CodeReader(), launchers.is_remote(config)  # One reader gives all trials the code as submitted.
    submitted = time.time()

    def compose(values: Mapping[str, str]) -> Job:
        lines = [f"{key}={values[key]}" if key in swept else str(by_key[key].input_line) for key in by_key]
        with composer.loader.reusing_files(files):
            trial_config = composer.compose(lines)
        if not remote:  # On a cluster, each trial has a process of its own.
            gpu_environment.check_trial(config, trial_config)
        return replace(as_job(trial_config).with_code(code), composed_at=submitted)

    dry_run = functools.partial(_dry_run, config)
    reuses_workers = launchers.reuses_workers(config)
    runs = RunOperations(compose, Job.version, directory_of, records_of, result_if_ended, dry_run, reuses_workers)
    if kind == _SEARCH and swept:
        with composer.translating_errors(overrides):
            given = {key: options[key] for key in options if key not in ("_target_", "params")}
            plain = OmegaConf.to_container(OmegaConf.create(given), resolve=True)
        search_options = typed.parse(SearchOptions, plain, "hydra.sweeper")
        averaged = averaged_choices(swept, search_options.mean_over)
        if space := {key: dimension(override) for key, override in swept.items() if key not in averaged}:
            return Search(runs, space, averaged, search_options)
    return Grid(runs, grid_choices(swept))


def _dry_run(config: DictConfig, job: Job) -> Course:
    from runner.cli.inspection import dry_run
    from runner.experiment.hazard_checks import unnamed_code_in

    has_workers = not launchers.is_in_process(config)
    try:
        # A cluster's login node need not have the devices that its jobs get.
        built = dry_run(job.with_run_options(device="cpu") if launchers.is_remote(config) else job)
    finally:  # Only a build finds the modules that are imported by name. One that fails here may work in a worker.
        if has_workers and job.code:
            launchers.refuse_workers(job.code.only_in_this_process())
    if has_workers:
        launchers.refuse_workers([name for name in unnamed_code_in(job, built) if name.startswith("__main__.")])
    return course_of(job, built.progress, built.scheduler, built.callbacks.objects)


def _train(trial: Trial) -> Result:
    trial.fork_if_taken()  # It may have waited in a cluster's queue.
    return launch(trial.job, trial.callbacks)


def _print_summary(state: RecordedSweep) -> int:
    print(state.leaderboard(), flush=True)
    failures = _log_failures(state)
    if state.record.runs and len(failures) < len(state.outcomes):
        # This goes to stderr, since scripts read the leaderboard from stdout.
        log.info("See the curves:\n  %s", shell_command(["board", *state.record.board_arguments()]))
    return 1 if failures else 0


def _trial_rows(state: Sweep) -> list[dict[str, Any]]:
    _log_failures(state)
    outcomes, parser = [outcome for _, outcome in sorted(state.outcomes.items())], OverridesParser.create()
    rows = outcome_rows(outcomes)
    for row, outcome in zip(rows, outcomes, strict=True):
        values = outcome.values.items()
        row["params"] = {override_key(key): parser.parse_override(f"key={text}").value() for key, text in values}
    return rows


def _log_failures(state: Sweep) -> list[str]:
    if failures := state.failures():
        log.error("\n%d of %d trials failed:\n%s", len(failures), len(state.outcomes), "\n".join(failures))
    return failures


@contextlib.contextmanager
def _deduplicating_logs() -> Iterator[None]:
    """Trials log mostly the same messages about their data. Print each only once; every run.log still gets all."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if not is_from_runner(record):
            return True
        message, count = record.getMessage(), len(seen)
        seen.add(message)
        return len(seen) > count

    with contextlib.ExitStack() as undo:
        for handler in logging.getLogger("runner").handlers:
            handler.addFilter(is_new)
            undo.callback(handler.removeFilter, is_new)
        yield
