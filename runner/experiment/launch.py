"""Finding a job's run directory and locking it. torch is imported only if there is something to train."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from runner import atomic
from runner.config import Job
from runner.distributed.context import init_distributed
from runner.distributed.world import World
from runner.errors import Diverged, RunError, UsageError, explain_write_errors
from runner.rundir.directory import RESULT_FORMAT, RunDirectory
from runner.rundir.fingerprints import check_fingerprints, fingerprint_code, fingerprint_data
from runner.rundir.identity import run_id
from runner.rundir.lock import RunLock

log = logging.getLogger(__name__)


def directory_of(job: Job) -> RunDirectory:
    return RunDirectory.find(os.path.expanduser(job.config.run.root), job.config.name, run_id(job.raw))


def launch(job: Job, callbacks: Sequence[Any] = (), on_new_run: Callable[[Job], None] | None = None) -> dict[str, Any]:
    """Train, resume, or look up a finished run. Returns result.json's content plus `dir`, on every rank.

    `on_new_run` is called on rank 0 if this starts a run, once the config has been built without error.
    """
    began = time.monotonic()
    distributed = init_distributed(World.from_environment())
    with distributed.propagating_failures() as cleanup:
        path, result = distributed.run_on_rank_zero(lambda: _find_and_lock(job, cleanup))
        if result is None:
            from runner.experiment.attempt import attempt

            result = attempt(job, RunDirectory(path), distributed, callbacks, began, on_new_run)
    return result | {"dir": path}


def cached_result(job: Job, directory: RunDirectory) -> dict[str, Any] | None:
    """The result of a run that needs no more work. Raises for one that diverged, or whose data or code has changed."""
    result = directory.read_result() or {}
    if isinstance(result.get("format"), int) and result["format"] > RESULT_FORMAT:
        raise RunError(f"{directory} was written by a newer release of runner. Upgrade to open it.")
    finished, diverged = result.get("status") == "finished", result.get("reason") == "diverged"
    if not finished and not diverged:
        return None
    _check_changes(job, directory, finished=True)
    if diverged:
        raise RunError(
            f"{result.get('error')} It is not tried again, unless you add run.resume=restart. See {directory}"
        )
    return result


def _find_and_lock(job: Job, cleanup: contextlib.ExitStack) -> tuple[str, dict[str, Any] | None]:
    """The run's path, and its result if it has finished. If not, the run is locked until `cleanup` closes."""
    directory = directory_of(job)
    if job.config.run.resume == "restart":
        directory.restart()
        directory = directory_of(job)
    result = cached_result(job, directory)  # This needs no lock, so a read-only directory will do.
    if result is None:
        lock = cleanup.enter_context(RunLock(directory))
        result = cached_result(job, directory)  # Another process may have finished it meanwhile.
    if result is not None:
        log.info("This run has already finished, so there is nothing to train.")
        return str(directory), result
    cleanup.enter_context(_recording_failure(directory, lock))
    cleanup.enter_context(_logging_to(directory))
    with explain_write_errors(directory):
        for folder in (directory.path, directory.weights):
            atomic.remove_leftovers(folder)
    _check_changes(job, directory, finished=False)
    return str(directory), None


def _check_changes(job: Job, directory: RunDirectory, finished: bool) -> None:
    config = job.config
    data, code = fingerprint_data(config.data.paths()), fingerprint_code(config.named_code())
    check_fingerprints(directory, data, code, finished=finished, force=config.run.resume == "force")


@contextlib.contextmanager
def _recording_failure(directory: RunDirectory, lock: RunLock) -> Iterator[None]:
    """Note a failure in result.json. A config that turns out to be wrong leaves no directory behind."""
    try:
        yield
    except Exception as error:
        result = directory.read_result()
        if (result is None or isinstance(error, UsageError)) and directory.discard(lock):
            raise
        if result and result["status"] == "running":
            message = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
            ending = {"reason": "diverged", "step": error.step} if isinstance(error, Diverged) else {"reason": "error"}
            with contextlib.suppress(RunError):  # The disk may be what failed.
                directory.write_result(result | {"status": "failed", **ending, "error": message})
        raise


class _RunLogHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Say nothing. If the disk is full, the next checkpoint or line of metrics reports it."""


@contextlib.contextmanager
def _logging_to(directory: RunDirectory) -> Iterator[None]:
    logger = logging.getLogger("runner")
    with explain_write_errors(directory.log):
        handler = _RunLogHandler(directory.log, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    level = logger.level
    logger.setLevel(level or logging.INFO)
    try:
        yield
    except Exception as error:
        trace = None if isinstance(error, UsageError | RunError) else (type(error), error, error.__traceback__)
        handler.handle(logger.makeRecord(logger.name, logging.ERROR, "", 0, "%s", (error,), trace))
        raise
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()
