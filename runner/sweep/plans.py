"""A plan decides which trials a sweep runs. This has the base class and the grid; search.py has the search."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from runner.config import Job
from runner.errors import RunError, UsageError
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import digest
from runner.rundir.identity import run_id
from runner.rundir.key_order import key_order
from runner.rundir.version import Version
from runner.sharing.course import Course
from runner.sweep.memory import collect_garbage
from runner.sweep.trials import Outcome, Result, Trial

log = logging.getLogger(__name__)


@dataclass
class RunOperations:
    """The functions that a plan needs for single runs. The command line supplies them, so plans do not need Hydra."""

    compose: Callable[[Mapping[str, str]], Job]
    """Makes the job in which the swept keys have these values, written as on a command line."""
    version: Callable[[Job], Version]
    directory: Callable[[Job], RunDirectory]
    cached_result: Callable[[Job, RunDirectory], Result | None]
    dry_run: Callable[[Job], Course]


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

    def skip_if_done(self, trial: Trial) -> Trial | Outcome:
        """The stored outcome if the trial needs no more training, and otherwise the trial itself."""
        if trial.job.config.run.resume == "restart":
            return trial
        trial.directory = str(self.runs.directory(trial.job))  # Since it was planned, the data may have been replaced.
        try:
            result = self.runs.cached_result(trial.job, RunDirectory(trial.directory))
        except RunError as error:
            return trial.outcome(error=str(error))
        return trial.outcome(result=result) if result else trial

    def _make_trial(self, number: int, values: Mapping[str, str]) -> Trial:
        with _naming_trial_in_errors(label(values)):
            job = self.runs.compose(values)
        return Trial(number, label(values), job, str(self.runs.directory(job)), values=values)

    def _dry_run(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            with _naming_trial_in_errors(trial.label):
                try:
                    trial.course = self.runs.dry_run(trial.job)
                except UsageError:
                    raise
                except (Exception, SystemExit):
                    continue  # This is no config error. The trial will fail when it runs, and is reported then.
            collect_garbage()


class Grid(Plan):
    """Every combination of the choices, all checked before the first one trains."""

    def __init__(self, runs: RunOperations, choices: Mapping[str, Sequence[str]]) -> None:
        super().__init__(runs)
        trials: dict[tuple[str, str, str], Trial] = {}
        points = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
        for point in points:
            trial = self._make_trial(len(trials), point)
            job = trial.job
            trials.setdefault((job.config.run.root, run_id(job.raw), digest(key_order(job.raw))), trial)
        if len(trials) < len(points):
            log.info("Equal configs run once, which leaves %d of %d trials.", len(trials), len(points))
        self.items = [self.skip_if_done(trial) for trial in trials.values()]
        to_train = [item for item in self.items if isinstance(item, Trial)]
        self.size, self.remaining = len(trials), len(to_train)
        self._dry_run(to_train)

    def __iter__(self) -> Iterator[Trial | Outcome]:
        return iter(self.items)


def label(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items()) or "the config as it is"


@contextlib.contextmanager
def _naming_trial_in_errors(label: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{error}\n(In the trial with {label}.)") from error
