"""Giving a sweep's trials the same late files, so that the seeds of a config have one `code_version`.

Code that imports by name is taken to use every module that its process has imported. Left to itself, that would depend
on which trials a worker, or an earlier start of the sweep, happened to run.
"""

from collections.abc import Iterable

from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.identity import canonical, hashed_config
from runner.rundir.version import late_files_now
from runner.sweep.trials import Trial
from runner.user_code.discovery import ModuleLocator
from runner.user_code.import_hook import importing_from


def take_from_earlier_seeds(trials: Iterable[Trial], to_train: Iterable[Trial]) -> None:
    """Give the trials that have yet to train the late files which a seed of their config has recorded.

    All trials that name the same code share a snapshot, and import from it. So a file could take the place of another
    config's module of the same name. To avoid that, nothing is taken from a config that has no seed left to train, or
    from a folder that the code adds to `sys.path`.
    """
    configs = {_without_seeds(trial) for trial in to_train if trial.job.code and not trial.job.code.is_empty}
    if not configs:
        return
    locator = ModuleLocator()
    for trial in trials:
        if (code := trial.job.code) and trial.job.config.run.resume != "restart" and _without_seeds(trial) in configs:
            stored = Fingerprints.read_or_empty(RunDirectory(trial.directory))
            if stored.late_files.keys() - code.late_files.keys():
                for label, file in late_files_now(stored, code).items():
                    if (spec := locator.find(file.module)) and spec.origin == file.path:
                        code.late_files[label] = file


def take_from_dry_runs(trials: Iterable[Trial]) -> None:
    """Give each snapshot the late files that it would get in a worker which had run all of these built trials."""
    for code in {id(trial.job.code): trial.job.code for trial in trials if trial.job.code}.values():
        with importing_from(code):  # Entering this adds the imported modules that the code may look up by name.
            pass


def _without_seeds(trial: Trial) -> str:
    """The trial's config. `data.split` is left out too, since `list` also averages over its seed and its folds."""
    config = hashed_config(trial.job.raw)
    return canonical(config | {"seed": None, "data": config["data"] | {"split": None}})
