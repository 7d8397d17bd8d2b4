"""Which trials a sweep has: what every plan can do, and the plain grid."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from runner.config import Job
from runner.errors import RunError, UsageError
from runner.rundir.directory import RunDirectory
from runner.sweep.trials import Outcome, Result, Trial, free_memory

log = logging.getLogger(__name__)


@dataclass
class Runs:
    """All that a plan needs to know of single runs."""

    compose: Callable[[Mapping[str, str]], Job]
    """The job in which the swept keys have these values, spelt as on a command line."""
    directory: Callable[[Job], RunDirectory]
    settled: Callable[[Job, RunDirectory], Result | None]
    dry_run: Callable[[Job], object]


class Plan:
    size: int
    open: int
    """About how many trials are left to train."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs

    def __iter__(self) -> Iterator[Trial | Outcome]:
        raise NotImplementedError

    def tell(self, outcome: Outcome) -> None:
        """Learn how a trial ended."""

    def look_up(self, trial: Trial) -> Trial | Outcome:
        """The trial's outcome, if it needs no training."""
        if trial.job.config.run.resume == "restart":
            return trial
        try:
            result = self.runs.settled(trial.job, RunDirectory(trial.directory))
        except RunError as error:
            return trial.ended(error=str(error))
        return trial.ended(result=result) if result else trial

    def _trial(self, number: int, values: Mapping[str, str]) -> Trial:
        with _blaming(label(values)):
            job = self.runs.compose(values)
        return Trial(number, label(values), job, str(self.runs.directory(job)))

    def _check(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            with _blaming(trial.label):
                try:
                    self.runs.dry_run(trial.job)
                except UsageError:
                    raise
                except (Exception, SystemExit):
                    continue  # No mistake in the config: the trial will fail in its turn, and be reported then.
            free_memory()


class Grid(Plan):
    """Every combination of the choices, all checked before the first one trains."""

    def __init__(self, runs: Runs, choices: Mapping[str, Sequence[str]]) -> None:
        super().__init__(runs)
        trials: dict[tuple[str, str], Trial] = {}
        points = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
        for point in points:
            trial = self._trial(len(trials), point)
            trials.setdefault((trial.job.config.run.root, trial.directory.rpartition("-")[2]), trial)
        if len(trials) < len(points):
            log.info("Equal configs run once, which leaves %d of %d trials.", len(trials), len(points))
        self.items = [self.look_up(trial) for trial in trials.values()]
        left = [item for item in self.items if isinstance(item, Trial)]
        self.size, self.open = len(trials), len(left)
        self._check(left)

    def __iter__(self) -> Iterator[Trial | Outcome]:
        return iter(self.items)


def label(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items()) or "the config as it is"


@contextlib.contextmanager
def _blaming(label: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{error}\n(In the trial with {label}.)") from error
