"""`srun -n N python -m runner`: the tasks are the ranks of one run if they all have the same config."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from runner.cluster import slurm
from runner.config import Job
from runner.errors import UsageError
from runner.rundir.identity import canonical, run_id
from runner.urls import is_url

_MISTAKE_SECONDS = 5


def join_tasks(job: Job) -> Callable[[], None]:
    """Become a rank if the other tasks have this job too. Returns a function that undoes it."""
    task, dist = slurm.srun_task(), sys.modules.get("torch.distributed")
    if task is None or (dist and dist.is_initialized()):  # The caller may be using the tasks in a way of its own.
        return lambda: None
    options = {key: value for key, value in job.raw.get("run", {}).items() if key != "device"}
    root = os.path.expanduser(job.config.run.root)
    folders = [Path()] if is_url(root) else [Path(), Path(root)]
    meeting = slurm.meet(task, _digest(run_id(job.raw) + canonical(options)), folders)
    return slurm.become_rank(task, meeting) if meeting else lambda: None


def is_reported_by_task_zero(mistake: UsageError) -> bool:
    """Whether all tasks have made this mistake before they could meet. If not, the others stop waiting for this one."""
    if task := slurm.srun_task():
        with contextlib.suppress(UsageError):
            if meeting := slurm.meet(task, _digest(str(mistake)), [Path()], _MISTAKE_SECONDS):
                if not meeting.listener:
                    return True
                meeting.listener.close()
    return False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
