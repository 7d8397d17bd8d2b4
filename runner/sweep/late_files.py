"""Giving all the trials of one config the same late files, so that its seeds have one `code_version`.

Code that imports by name is taken to use every module that its process has imported. Left to itself, that would depend
on which trials a worker, or an earlier start of the sweep, happened to run.
"""

from collections.abc import Iterable

from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.version import late_files_now
from runner.sweep.trials import Trial
from runner.user_code.import_hook import importing_from


def add_those_of_finished_runs(finished: Iterable[Trial]) -> None:
    """Trials that name the same code share one snapshot of it, so this reaches those that have yet to train."""
    for trial in finished:
        if (code := trial.job.code) and not code.is_empty:
            stored = Fingerprints.read_or_empty(RunDirectory(trial.directory))
            if stored.late_files.keys() - code.late_files.keys():
                code.late_files |= late_files_now(stored, code)


def add_those_of_dry_runs(trials: Iterable[Trial]) -> None:
    """Call this once all have been built. Each snapshot gets what it would in a worker that had run them all."""
    for code in {id(trial.job.code): trial.job.code for trial in trials if trial.job.code}.values():
        with importing_from(code):
            pass
