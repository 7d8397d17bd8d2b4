"""Branch points: checkpoints that a run keeps for other trials, as checkpoints/branch-N, whatever its own retention."""

import contextlib
import logging
import os
import re
import shutil
import uuid
from pathlib import Path

from runner import atomic
from runner.checkpoint_names import MANIFEST, checkpoint_name
from runner.rundir.directory import RunDirectory

log = logging.getLogger(__name__)

_NAME = re.compile(r"branch-([0-9]{9,})")


def branch_path(run: RunDirectory, step: int) -> Path:
    return run.checkpoints / f"branch-{step:09d}"


def saved_steps(run: RunDirectory) -> list[tuple[int, Path]]:
    """The run's checkpoints and branch points, the latest first."""
    found = ((_NAME.fullmatch(path.name), path) for path in run.checkpoints.glob("*"))
    branches = [(int(match[1]), path) for match, path in found if match]
    return sorted([*dict(run.checkpoints_with_steps()).items(), *branches], reverse=True)


def keep_branch(run: RunDirectory, step: int) -> None:
    """Call this just after the step's commit. Hard links cost no space for as long as the checkpoint is there too."""
    if (path := branch_path(run, step)).exists():
        return
    temporary = run.checkpoints / f".saving-{step}-{uuid.uuid4().hex}"  # The next save removes what a kill leaves.
    try:
        shutil.copytree(run.checkpoints / checkpoint_name(step), temporary, copy_function=_link_or_copy)
        atomic.move(temporary, path)
    except OSError as error:
        shutil.rmtree(temporary, ignore_errors=True)
        log.warning("Cannot keep step %d of %s for other trials, so they may train it again: %s", step, run, error)


def remove_branches(run: RunDirectory, needed: set[int]) -> None:
    for step, path in saved_steps(run):
        if path == branch_path(run, step) and step not in needed:
            with contextlib.suppress(OSError):  # From here on, a reader takes it for damaged and passes over it.
                (path / MANIFEST).unlink()
            shutil.rmtree(path, ignore_errors=True)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
