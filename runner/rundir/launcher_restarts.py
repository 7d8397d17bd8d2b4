"""Detects whether a launcher (torchrun, Slurm, submitit) restarted this job, or a person ran the command again."""

import os
from collections.abc import Mapping
from typing import Any


def current_launch() -> dict[str, int | None]:
    """Each launcher's name for this job, with how often it has restarted it.

    The count is None where the name alone is enough, because no second command can run under it.
    """
    env = os.environ
    launch: dict[str, int | None] = {}
    if job := env.get("TORCHELASTIC_RUN_ID"):
        # torchrun does not count a change of membership as a restart. The agent's log folder stays the same across one.
        agent, found, _ = env.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")
        if found:
            launch[f"torchrun agent {agent}"] = None
        if job != "none" or not found:  # "none" is the id of every job that was given none.
            launch[f"torchrun {job}"] = int(env.get("TORCHELASTIC_RESTART_COUNT") or 0)
    if job := env.get("SLURM_JOB_ID"):
        launch[f"slurm {job}"] = int(env.get("SLURM_RESTART_COUNT") or 0)
    if job := env.get("SUBMITIT_LOCAL_JOB_ID"):
        launch[f"submitit {os.uname().nodename} {job}"] = None
    return launch


def is_launcher_restart(earlier: Mapping[str, Any], now: Mapping[str, int | None]) -> bool:
    return any(name in earlier and (count is None or count > earlier[name]) for name, count in now.items())
