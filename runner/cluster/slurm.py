"""Making ranks of the tasks that srun or submitit has started, by giving them the variables that torchrun would."""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.cluster.roll_call import Meeting, SlurmTask, roll_call
from runner.distributed.context import close_distributed, init_distributed
from runner.distributed.world import World
from runner.errors import DistributedError, LaunchError

log = logging.getLogger(__name__)

WAIT_SECONDS = 30.0
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""Slurm numbers the batch script, salloc's shell and the like from here. Each is one process, whatever its job has."""

_solo_steps: set[str] = set()
"""The Slurm steps whose tasks turned out not to be one run. Later runs of this process then wait for nobody."""


def srun_task() -> SlurmTask | None:
    """None unless this is one of several tasks of an srun, and torchrun or the user has not made it a rank already."""
    env = os.environ
    if "RANK" in env or ("SLURM_PTY_PORT" in env and os.isatty(0)):  # Of `srun --pty`, only task 0 has the shell.
        return None
    try:
        job, step = int(env["SLURM_JOB_ID"]), int(env.get("SLURM_STEP_ID") or env["SLURM_STEPID"])
        rank, size = int(env["SLURM_PROCID"]), int(env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"])
        local_rank, node = int(env.get("SLURM_LOCALID", rank)), int(env.get("SLURM_NODEID", 0))
        num_nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or 1)
        name = f"{job}.{step}.{int(env.get('SLURM_RESTART_COUNT') or 0)}"
    except (KeyError, ValueError):
        return None
    if size < 2 or not 0 <= step < _FIRST_SPECIAL_STEP or name in _solo_steps:
        return None
    return SlurmTask(name, rank, size, local_rank, node, num_nodes)


def meet(task: SlurmTask, purpose: str, folders: Sequence[Path], max_seconds: float = math.inf) -> Meeting | None:
    """Where the tasks meet, if all of them come soon and with the same purpose."""
    meeting = None
    if seconds := min(_wait_seconds(), max_seconds):
        try:
            meeting = roll_call(task, purpose, folders, seconds)
        except TimeoutError:
            if max_seconds == math.inf:
                log.warning(
                    "Not all %d tasks of this srun started runner within %g s, in a directory that they share, so "
                    "task %d goes on alone. Set RUNNER_SRUN_WAIT to more seconds, or to 0 if they are not one run. "
                    "On nodes that share no directory, set MASTER_ADDR and MASTER_PORT.",
                    *(task.size, seconds, task.rank),
                )
    if meeting is None:
        _solo_steps.add(task.step)
    return meeting


def become_rank(task: SlurmTask, meeting: Meeting) -> Callable[[], None]:
    """Connect to the other tasks. Returns a function that puts this process on its own again."""
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    # The local rank picks the GPU. A task that was bound to one of its own sees it as number 0.
    local_rank = task.local_rank % len(gpus.split(",")) if gpus else task.local_rank
    variables = {
        "RANK": task.rank,
        "WORLD_SIZE": task.size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": meeting.local_size,
        "MASTER_ADDR": meeting.host,
        "MASTER_PORT": meeting.port,
    }
    if meeting.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:  # Tasks may not be bound to their cores.
        variables["OMP_NUM_THREADS"] = os.environ.get("SLURM_CPUS_PER_TASK", 1)
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update({name: str(value) for name, value in variables.items()})
    world = World.from_environment()
    init_distributed(world, meeting.listener)

    def leave() -> None:
        if not isinstance(sys.exception(), DistributedError):  # Tearing down a broken process group can hang.
            close_distributed(world)
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(before)

    return leave


def _wait_seconds() -> float:
    text = os.environ.get("RUNNER_SRUN_WAIT") or WAIT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 86400:
            return float(text)
    raise LaunchError(f"RUNNER_SRUN_WAIT is {text!r}. Give a number of seconds from 0 to 86400.")
