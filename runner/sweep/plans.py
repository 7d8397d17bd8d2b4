"""A plan decides which trials a sweep runs. This has the base class and the grid; search.py has the search."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from runner.config import Job
from runner.errors import RunError, UsageError
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import digest
from runner.rundir.identity import canonical, hashed_config, run_id
from runner.rundir.key_order import key_order
from runner.rundir.version import Version
from runner.sharing.course import Course
from runner.sweep import late_files
from runner.sweep.memory import collect_garbage
from runner.sweep.progress_bar import counting
from runner.sweep.trials import Outcome, Result, Trial

log = logging.getLogger(__name__)

MAX_TRIALS = 100_000
"""The most combinations in a grid. Each is composed, checked and held in memory before the first one trains."""


@dataclass
class RunOperations:
    """The functions that a plan needs for single runs. The command line supplies them, so plans do not need Hydra."""

    compose: Callable[[Mapping[str, str]], Job]
    """Makes the job in which the swept keys have these values, written as on a command line."""
    version: Callable[[Job], Version]
    directory: Callable[[Job], RunDirectory]
    records: Callable[[Job, RunDirectory], RunDirectory]
    """Where to read about a run, which for a mirrored one may be a copy."""
    cached_result: Callable[[Job, RunDirectory], Result | None]
    dry_run: Callable[[Job], Course]
    reuses_workers: bool
    """Whether other processes train one trial after another, and so keep the modules of the earlier ones.

    Without a launcher the trials train in this process, which has the modules of all their dry runs anyway.
    """


class Plan:
    size: int
    remaining: int
    """About how many trials are left to train."""

    def __init__(self, runs: RunOperations) -> None:
        self.runs = runs

    def __iter__(self) -> Iterator[Trial | Outcome]:
        raise NotImplementedError

    def record_outcome(self, outcome: Outcome) -> None:
        """Called when a trial has ended. A search uses this to choose later trials."""

    def keeps_old_runs(self, begun: Container[int]) -> bool:
        """Whether a trial that has not begun may have an old run, which `run.resume=restart` was to move aside."""
        raise NotImplementedError

    def warn_of_partial_restart(self, begun: Container[int]) -> None:
        """Called when the sweep stops before its end, with the numbers of the trials that it has started."""
        if self.keeps_old_runs(begun):
            log.warning(
                "run.resume=restart has reached only the trials that began. Without it, any others keep the runs and "
                "scores that they had before. To restart all, run the command as it is."
            )

    def skip_if_done(self, trial: Trial) -> Trial | Outcome:
        """The stored outcome if the trial needs no more training, and otherwise the trial itself."""
        if trial.job.config.run.resume == "restart":
            return trial
        trial.fork_if_taken()
        trial.directory = str(self.runs.directory(trial.job))  # Since it was planned, the data may have been replaced.
        try:
            result = self.runs.cached_result(trial.job, RunDirectory(trial.directory))
        except RunError as error:
            return trial.outcome(error=str(error))
        return trial.outcome(result=result) if result else trial

    def _make_trial(self, number: int, values: Mapping[str, str]) -> Trial:
        with _naming_trial_in_errors(label(values)):
            job = self.runs.compose(values)
        directory = self.runs.directory(job)
        return Trial(number, label(values), job, str(directory), values=values, was_new=not directory.has_trained())

    def _make_trials(self, points: Sequence[Mapping[str, str]]) -> list[Trial]:
        with counting(points, "Composing configs") as counted:
            return [self._make_trial(0, point) for point in counted]

    def _dry_run(self, trials: Sequence[Trial]) -> None:
        """Build the trials without training them, and give each its course."""
        # Trials on the same data are built in a row, so that the cache loads it only once.
        by_data: dict[str, dict[str, list[Trial]]] = {}
        for trial in trials:
            by_build = by_data.setdefault(canonical(trial.job.raw.get("data")), {})
            by_build.setdefault(_build_key(trial), []).append(trial)
        builds = [alike for by_build in by_data.values() for alike in by_build.values()]
        with counting(builds, "Checking configs") as counted:
            for alike in counted:
                course = self._course(alike[0])
                for trial in alike:
                    trial.course = course
                collect_garbage()
        if self.runs.reuses_workers:
            late_files.take_from_dry_runs(trials)

    def _course(self, trial: Trial) -> Course | None:
        with _naming_trial_in_errors(trial.label):
            try:
                return self.runs.dry_run(trial.job)
            except UsageError:
                raise
            except (Exception, SystemExit):
                return None  # This is no config error. The trial will fail when it runs, and is reported then.


class Grid(Plan):
    """Every combination of the choices, all checked before the first one trains."""

    def __init__(self, runs: RunOperations, choices: Mapping[str, Sequence[str]]) -> None:
        super().__init__(runs)
        trials: dict[tuple[str, str, str], Trial] = {}
        points = combinations(choices)
        for trial in self._make_trials(points):
            trial.number, job = len(trials), trial.job
            trials.setdefault((job.config.run.root, run_id(job.raw), digest(key_order(job.raw))), trial)
        if len(trials) < len(points):
            log.info("Equal configs run once, which leaves %d of %d trials.", len(trials), len(points))
        self.items = [self.skip_if_done(trial) for trial in trials.values()]
        to_train = [item for item in self.items if isinstance(item, Trial)]
        self.size, self.remaining = len(trials), len(to_train)
        late_files.take_from_earlier_seeds(trials.values(), to_train)
        self._dry_run(to_train)

    def __iter__(self) -> Iterator[Trial | Outcome]:
        return iter(self.items)

    def keeps_old_runs(self, begun: Container[int]) -> bool:
        waiting = (item for item in self.items if isinstance(item, Trial) and item.number not in begun)
        return any(trial.job.config.run.resume == "restart" and not trial.was_new for trial in waiting)


def check_grid_size(counts: Mapping[str, int]) -> None:
    """`counts` has the number of values of each swept key."""
    if (total := math.prod(counts.values())) > MAX_TRIALS:
        factors = " x ".join(f"{count:,} of {key}" for key, count in counts.items())
        raise UsageError(
            f"The sweep has {total:,} combinations ({factors}), and the limit is {MAX_TRIALS:,}. "
            "List fewer values, or let hydra/sweeper=search choose among them."
        )


def combinations(choices: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _build_key(trial: Trial) -> str:
    """It is equal for trials whose dry runs cannot differ: new runs that differ only in `seed` and their labels."""
    job = trial.job
    # These samplers may cut an epoch into other batches under another seed. A resume builds on its stored schema.
    if job.config.sampler.kind in ("bucket", "custom") or RunDirectory(trial.directory).has_checkpoint():
        return repr([trial.directory, job.config.run])
    return repr([hashed_config(job.raw) | {"seed": None}, job.config.run])


def label(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items()) or "the config as it is"


@contextlib.contextmanager
def _naming_trial_in_errors(label: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{error}\n(In the trial with {label}.)") from error
