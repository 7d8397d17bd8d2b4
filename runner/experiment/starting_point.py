"""What an attempt starts from: the run's checkpoint, its `init.source`, another run's first steps, or nothing."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from runner.config import Job
from runner.distributed.context import Distributed
from runner.errors import RunError
from runner.experiment.parallel_setup import is_sharded
from runner.experiment.restoring import first_step
from runner.rundir.directory import RunDirectory
from runner.state.checkpoints import Checkpoints, LazyCheckpoints
from runner.state.frozen_files import FrozenRef

if TYPE_CHECKING:
    from runner.finetune.warm_start import WarmStart
    from runner.sharing.shared_steps import SharedSteps


@dataclass
class StartingPoint:
    """Only rank 0 reads these. The other ranks' is empty, and they are sent their part once the model is built."""

    checkpoint: dict[str, Any] | None = None
    """The run's own newest state."""
    warm_start: WarmStart | None = None
    """What `init.source` gives a run that has no checkpoint yet."""
    shared: SharedSteps | None = None
    """A later step that another run has saved, and that this one would reach with the same bits."""

    @property
    def own_step(self) -> int:
        """The step that the run has reached without any shared steps."""
        return first_step(self.checkpoint, self.warm_start)

    @property
    def other_run(self) -> SharedSteps | WarmStart | None:
        """What is taken from another run, if anything is."""
        return self.shared or self.warm_start

    def to_load(self) -> tuple[dict[str, Any] | None, WarmStart | None]:
        return (self.shared.state, None) if self.shared else (self.checkpoint, self.warm_start)


def read_starting_point(
    job: Job, directory: RunDirectory, device: torch.device, distributed: Distributed
) -> StartingPoint:
    """Every rank calls this. Shared steps can be looked for only once the run is built."""
    checkpoint = distributed.keep_on_rank_zero(lambda: _read_checkpoint(job, directory, distributed))
    resumes = distributed.run_on_rank_zero(lambda: checkpoint is not None)
    if resumes or job.config.init.source is None:
        return StartingPoint(checkpoint)
    from runner.replay.retraining import read_warm_start

    return StartingPoint(warm_start=read_warm_start(job, device, distributed, directory.path))


def _read_checkpoint(job: Job, directory: RunDirectory, distributed: Distributed) -> dict[str, Any] | None:
    """The state in the newest checkpoint, or None for a run that starts afresh."""
    checkpoints_class = LazyCheckpoints if is_sharded(job.config.run, distributed) else Checkpoints
    checkpoints = checkpoints_class(directory.checkpoints, rebuild=functools.partial(_rebuild_frozen, job))
    if found := checkpoints.load():
        return dict(found[1])
    if directory.has_weights():
        raise RunError(
            f"{directory} has weights, but its checkpoints are gone, so it cannot go on. Nothing was changed. "
            "Restore them, or start over with run.resume=restart."
        )
    return None


def _rebuild_frozen(job: Job, folder: Path, lost: Collection[FrozenRef]) -> Mapping[str, Any]:
    from runner.model.frozen_source import FrozenSource
    from runner.replay.retraining import state_at_step

    replay = functools.partial(state_at_step, device=job.config.run.device, code=job.code)
    return FrozenSource(write=True, replay=replay)(folder, lost)
