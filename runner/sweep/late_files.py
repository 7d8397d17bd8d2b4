"""Giving a sweep's trials the same late files, so that the seeds of a config have one `code_version`.

Code that imports by name is taken to use every module that its process has imported. Left to itself, that would depend
on which trials a worker, or an earlier start of the sweep, happened to run.
"""

from collections.abc import Iterable

from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.version import late_files_now
from runner.sweep.trials import Trial
from runner.user_code.discovery import ModuleLocator
from runner.user_code.import_hook import importing_from


def add_those_of_finished_runs(finished: Iterable[Trial]) -> None:
    """Trials that name the same code share one snapshot of it, so this reaches those that have yet to train.

    They will import what it holds. So a file from a folder that one config's code adds to `sys.path` is left out.
    """
    locator = ModuleLocator()
    for trial in finished:
        if (code := trial.job.code) and not code.is_empty:
            stored = Fingerprints.read_or_empty(RunDirectory(trial.directory))
            if stored.late_files.keys() - code.late_files.keys():
                for label, file in late_files_now(stored, code).items():
                    if (spec := locator.find(file.module)) and spec.origin == file.path:
                        code.late_files[label] = file


def add_those_of_dry_runs(trials: Iterable[Trial]) -> None:
    """Call this once all have been built. Each snapshot gets what it would in a worker that had run them all."""
    for code in {id(trial.job.code): trial.job.code for trial in trials if trial.job.code}.values():
        with importing_from(code):  # Entering this adds the imported modules that the code may look up by name.
            pass
