"""One trial of a sweep, and how it ended."""

import ctypes
import functools
import logging
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from runner.config import Job
from runner.distributed.world import World
from runner.errors import DistributedError, Interrupted, RunError, UsageError, list_first_few
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.lock import RunLocked
from runner.rundir.version import changed_in_both
from runner.sharing.course import Course
from runner.sweep.memory import collect_garbage
from runner.sweep.subprocess_trial import call_in_subprocess
from runner.train.device_errors import may_have_broken_cuda

log = logging.getLogger(__name__)

Result: TypeAlias = dict[str, Any]


@dataclass
class Trial:
    number: int
    label: str
    """The overrides that distinguish it from the other trials."""
    job: Job
    directory: str
    callbacks: Sequence[Any] = ()
    values: Mapping[str, str] = field(default_factory=dict)
    """The swept keys' values, written as on a command line."""
    course: Course | None = None
    """Its budget and schedules, once a dry run has found them."""
    was_new: bool = False
    """Whether nothing had been trained in its directory when it was planned."""

    def outcome(self, **fields: Any) -> "Outcome":
        return Outcome(self.number, self.label, self.directory, values=self.values, **fields)

    def fork_if_taken(self) -> None:
        """Another command may have begun this trial's run with other code since. The trial still trains its own."""
        if self.was_new and self.job.code and self.job.config.run.resume == "auto":
            stored = Fingerprints.read(RunDirectory(self.directory))
            if stored and changed_in_both(stored.syntax, self.job.code.hashes):
                self.job = self.job.with_run_options(resume="fork")

    def resume_on_retry(self) -> None:
        """`run.resume=restart` applies only to the first try. A retry must resume what that try has trained."""
        if self.job.config.run.resume == "restart":
            self.job = self.job.with_run_options(resume="auto")


@dataclass
class Outcome:
    """Plain values only: an exception would keep its trial's tensors alive, and might not survive pickling."""

    number: int
    label: str
    directory: str | None
    result: Result | None = None
    error: str | None = None
    trace: str = ""
    signum: int | None = None
    locked: bool = False
    """Whether another process had locked the run."""
    values: Mapping[str, str] = field(default_factory=dict)


class TrialRunner:
    """Trains trials in this process until one of them breaks CUDA, and from then on each in a new process."""

    def __init__(self) -> None:
        self.cuda_broken_by: int | None = None
        """The number of that trial."""

    def __call__(self, trial: Trial, train: Callable[[Trial], Result]) -> Outcome:
        """An exception becomes the trial's outcome, so that the other trials still run."""
        if self.cuda_broken_by is None:
            return self._run_here(trial, train)
        cause = f"trial {self.cuda_broken_by + 1} ended in a CUDA error"
        advice = "Fix that trial or leave it out, and run the sweep again."
        if World.from_environment().size > 1:
            return trial.outcome(error=f"Not started, because {cause}, from which the ranks cannot recover. {advice}")
        if trial.job.code and (names := trial.job.code.only_in_this_process()):
            lack = f"a new process would not have {list_first_few(names)} as this one does"
            return trial.outcome(error=f"Not started, because {cause}, and {lack}. {advice}")
        log.info("The remaining trials each get a new process, because %s.", cause)
        outcome, status, signum = call_in_subprocess(functools.partial(TrialRunner(), trial, train))
        if signum:
            return trial.outcome(signum=signum)
        return outcome or trial.outcome(error=f"Its process died with exit status {status}, as for lack of memory.")

    def _run_here(self, trial: Trial, train: Callable[[Trial], Result]) -> Outcome:
        try:
            result = train(trial)
            return replace(trial.outcome(result=result), directory=result["dir"])  # A queued trial may have forked.
        except RunLocked:
            return trial.outcome(locked=True)
        except Interrupted as stop:
            return trial.outcome(signum=stop.signum)
        except DistributedError:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and World.from_environment().size > 1:
                raise  # The other ranks may still be training.
            if may_have_broken_cuda(error):
                self.cuda_broken_by = trial.number
                # The traceback holds the trial's tensors and graphs. Their destructors call CUDA, and would now abort
                # the process, so they are never freed, not even at its exit.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
            if isinstance(error, UsageError | RunError):
                return trial.outcome(error=str(error))
            return trial.outcome(error=f"{type(error).__name__}: {error}", trace=traceback.format_exc())
        finally:
            collect_garbage()
