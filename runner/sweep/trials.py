"""One trial of a sweep, and how it ended."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from runner.config import Job
from runner.distributed.world import World
from runner.errors import DistributedError, Interrupted, RunError, UsageError
from runner.rundir.lock import RunLocked
from runner.sweep.memory import collect_garbage

Result: TypeAlias = dict[str, Any]


@dataclass
class Trial:
    number: int
    label: str
    """The overrides that distinguish it from the other trials."""
    job: Job
    directory: str
    callbacks: Sequence[Any] = ()

    def outcome(self, **fields: Any) -> "Outcome":
        return Outcome(self.number, self.label, self.directory, **fields)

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


def run_trial(trial: Trial, train: Callable[[Trial], Result]) -> Outcome:
    """Train one trial. An exception becomes its outcome, so that the other trials still run."""
    try:
        result = train(trial)
        return Outcome(trial.number, trial.label, result["dir"], result)  # A queued trial may have forked.
    except RunLocked:
        return trial.outcome(locked=True)
    except Interrupted as stop:
        return trial.outcome(signum=stop.signum)
    except DistributedError:
        raise
    except (UsageError, RunError) as error:
        return trial.outcome(error=str(error))
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and World.from_environment().size > 1:
            raise  # The other ranks may still be training.
        return trial.outcome(error=f"{type(error).__name__}: {error}", trace=traceback.format_exc())
    finally:
        collect_garbage()
