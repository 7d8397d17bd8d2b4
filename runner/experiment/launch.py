"""Finding a job's run directory and locking it. torch is imported only if there is something to train."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from runner import atomic, output_dir
from runner.config import Job
from runner.distributed.context import init_distributed
from runner.distributed.world import World
from runner.errors import Diverged, RunError, UsageError, explain_write_errors
from runner.experiment.repair import repair_curves, repair_views, warn_of_damaged_logs
from runner.hazards.history import warn_of_history
from runner.hazards.inherited_best import note_if_best_is_inherited
from runner.loggers.python_logging import logging_to
from runner.model.views import has_trained_to_the_end
from runner.rundir.change_checks import check_finished, check_resume
from runner.rundir.config_repair import repair_config
from runner.rundir.directory import NEWEST_RUN_FORMAT, RunDirectory, is_final
from runner.rundir.forks import find_run
from runner.rundir.lock import RunLock, RunLocked
from runner.rundir.result import missing_keys
from runner.rundir.tags import tags_and_notes, update_tags_and_notes
from runner.rundir.trust import trusting_code
from runner.rundir.version import Version
from runner.rundir.version_recorder import VersionRecorder
from runner.user_code.import_hook import importing_from
from runner.user_code.snapshot import CodeSnapshot

if TYPE_CHECKING:
    from runner.mirror.mirrored_run import Mirror

log = logging.getLogger(__name__)


def directory_of(job: Job, version: Version | None = None) -> RunDirectory:
    run = job.config.run
    root = os.path.expanduser(run.root)
    records = functools.partial(records_of, job)
    return find_run(root, job.config.name, version or job.version(), may_fork=run.resume == "fork", records=records)


def records_of(job: Job, directory: RunDirectory) -> RunDirectory:
    """Where to read this run's result and fingerprints: its own directory, or a copy of its mirror's small files."""
    return mirror.records_of(directory) if (mirror := _mirror_of(job)) else directory


def launch(job: Job, callbacks: Sequence[Any] = (), on_new_run: Callable[[Job], None] | None = None) -> dict[str, Any]:
    """Train, resume, or look up a finished run. Returns result.json's content plus `dir`, on every rank.

    `on_new_run` is called on rank 0 if this starts a run, once the config has been built without error.
    """
    began = time.monotonic()
    distributed = init_distributed(World.from_environment())
    with trusting_code(job.config.run.trust_code), distributed.propagating_failures() as cleanup:
        recorder: VersionRecorder | None = None
        mirror = _mirror_of(job)

        def open_run() -> tuple[str, dict[str, Any] | None, CodeSnapshot]:
            nonlocal recorder
            version = job.version()
            directory, result, recorder = _find_and_lock(job, version, mirror, cleanup)
            return str(directory), result, version.code

        path, result, code = distributed.run_on_rank_zero(open_run)
        if result is None:
            from runner.experiment.attempt import attempt

            with importing_from(code), output_dir.set_to(path):  # All ranks run the code that rank 0 has read.
                job, directory = replace(job, code=code), RunDirectory(path)
                loggers = [mirror.writer] if mirror and mirror.writer else []
                with mirror.waiting_for_upload(distributed) if mirror else contextlib.nullcontext():
                    result = attempt(job, directory, recorder, distributed, callbacks, began, on_new_run, loggers)
        if job.config.init.source and distributed.is_rank_zero:
            note_if_best_is_inherited(RunDirectory(path), result)
    return result | {"dir": path}


def cached_result(job: Job, directory: RunDirectory, version: Version | None = None) -> dict[str, Any] | None:
    """The result of a run that needs no more work. Raises for one that diverged, or whose data or code has changed.

    It also repairs the run's config, model.json, weights/ and curves, updates its tags, and sends the trackers what
    they lack.
    """
    result = directory.read_result() or {}
    if isinstance(result.get("format"), int) and result["format"] > NEWEST_RUN_FORMAT:
        raise RunError(f"{directory} was written by a newer release of runner. Upgrade to open it.")
    if not is_final(result):
        return None
    if result["status"] == "finished" and (lacking := missing_keys(result)):
        advice = ", or delete it to have it written again from the checkpoint" * has_trained_to_the_end(directory)
        raise RunError(f"{directory.result} is damaged: it lacks {', '.join(lacking)}. Restore it{advice}.")
    check_finished(directory, version or job.version(), job.config.run.resume)
    warn_of_history(directory)
    repair_config(directory, job.raw)
    if finished := result["status"] == "finished":
        repair_views(directory)
        repair_curves(directory, job.raw, result)
        warn_of_damaged_logs(directory)
        update_tags_and_notes(directory, job.raw)
    if job.config.run.loggers:
        from runner.trackers.process import catch_up

        catch_up(job, directory)
    if not finished:
        raise RunError(
            f"{result.get('error')} It is not tried again, unless you add run.resume=restart. See {directory}"
        )
    return result


def result_if_ended(job: Job, directory: RunDirectory) -> dict[str, Any] | None:
    """`cached_result` for a sweep, which also has to fetch a mirrored run, or finish its upload."""
    if (mirror := _mirror_of(job)) is None:
        return cached_result(job, directory)
    with contextlib.suppress(RunLocked), contextlib.ExitStack() as cleanup:
        if mirror.has_ended(directory):
            mirror.join(cleanup.enter_context(RunLock(directory)), cleanup)
            return cached_result(job, directory)
    return None


def _mirror_of(job: Job) -> Mirror | None:
    run = job.config.run
    if run.mirror is None:
        return None
    from runner.mirror.mirrored_run import Mirror

    keep = run.checkpoint.keep if isinstance(run.checkpoint.keep, int) else 1
    trusted = None if run.trust_code else job.config.named_code()
    return Mirror(run.mirror, run.lease, keep, run.resume == "restart", trusted, tags_and_notes(job.raw))


def _find_and_lock(
    job: Job, version: Version, mirror: Mirror | None, cleanup: contextlib.ExitStack
) -> tuple[RunDirectory, dict[str, Any] | None, VersionRecorder | None]:
    """The run's directory, and either its result or, if it has not finished, a recorder of its version.

    An unfinished run stays locked until `cleanup` closes.
    """
    directory, resume = directory_of(job, version), job.config.run.resume
    lock = None
    if mirror:
        lock = cleanup.enter_context(RunLock(directory))
        mirror.join(lock, cleanup)
    elif resume == "restart":
        directory.prepare_restart()
        directory = RunDirectory.find(directory.path.parent, job.config.name, directory.id)
    result = cached_result(job, directory, version)  # This needs no lock, so a read-only directory will do.
    if result is None and lock is None:
        lock = cleanup.enter_context(RunLock(directory))
        result = cached_result(job, directory, version)  # Another process may have finished it meanwhile.
    if result is not None:
        log.info("This run has already finished, so there is nothing to train.")
        return directory, result, None
    assert lock is not None
    cleanup.enter_context(_recording_failure(directory, lock))
    cleanup.enter_context(logging_to(directory.log, job.verbose))
    with explain_write_errors(directory):
        for folder in (directory.path, directory.weights):
            atomic.remove_leftovers(folder)
    may_have_finished = directory.read_result() is None and has_trained_to_the_end(directory)
    changes = check_resume(directory, version, resume, may_have_finished) if directory.has_checkpoint() else []
    return directory, None, VersionRecorder(lock, version, changes)


@contextlib.contextmanager
def _recording_failure(directory: RunDirectory, lock: RunLock) -> Iterator[None]:
    """Note a failure in result.json. A config that turns out to be wrong leaves no directory behind."""
    try:
        yield
    except Exception as error:
        lock.check_in_place()  # If the directory has been moved, that is the true cause.
        result = directory.read_result()
        if (result is None or isinstance(error, UsageError)) and directory.discard(lock):
            raise
        if result and result["status"] == "running":
            message = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
            ending = {"reason": "diverged", "step": error.step} if isinstance(error, Diverged) else {"reason": "error"}
            with contextlib.suppress(RunError):  # The disk may be what failed.
                directory.write_result(result | {"status": "failed", **ending, "error": message})
        raise
