"""Saving a run's state, and updating weights/ and result.json after each commit."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.devices import named_tensors
from runner.distributed.context import Distributed
from runner.errors import Diverged
from runner.loggers.logger import LoggerGroup
from runner.rundir.directory import RunDirectory
from runner.rundir.result import ResultFile, scheduled_with_best
from runner.state.frozen_files import remove_unused
from runner.state.manager import StateManager
from runner.state.saver import BackgroundSaver
from runner.state.shards import local
from runner.state.weights import best_weights, save_weights
from runner.train.retention import RetainedCheckpoints


class Checkpointer:
    """All ranks gather the state, and rank 0 commits it in the background."""

    def __init__(
        self,
        state: StateManager,
        model: nn.Module,
        directory: RunDirectory,
        checkpoints: RetainedCheckpoints,
        loggers: LoggerGroup,
        result: ResultFile,
        distributed: Distributed,
        on_commit: Callable[[int], object] | None = None,
    ) -> None:
        self.state, self.directory, self.distributed = state, directory, distributed
        self.checkpoints, self.loggers, self.result = checkpoints, loggers, result
        self.saver = self._build_saver()
        self.on_commit = on_commit
        """It is called with a committed step, on rank 0, before a later save can prune it."""
        # A tensor that is infinite from the start, such as an attention mask, is no sign of divergence.
        tensors = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
        self._nonfinite_at_start = {
            f"model.{name}" for name, tensor in tensors if not _is_finite(local(tensor.detach()))
        }

    def _build_saver(self) -> BackgroundSaver:
        return BackgroundSaver(self.checkpoints, self.before_commit, self.after_commit)

    def save(self) -> None:
        state = self.state.state_dict()
        if self.distributed.is_rank_zero:
            self.saver.save(state["progress"]["step"], self._as_stored(state), read_only="best")

    def _as_stored(self, state: dict[str, Any]) -> dict[str, Any]:
        """A subclass may keep a part of the state outside the checkpoint."""
        return state

    def after_restore(self, checkpoint: dict[str, Any] | None) -> None:
        """Called on every rank once the run has its starting state. A new run has no `checkpoint`."""

    def record_score(self, step: int, scores: Mapping[str, float]) -> bool:
        """Returns whether `keep_best` wants this step's checkpoint. All ranks call it, and rank 0 keeps the scores."""
        if not self.checkpoints.keep_best:
            return False
        return self.distributed.run_on_rank_zero(lambda: self.checkpoints.add_score(step, scores))

    def poll(self) -> None:
        """Raise the error of a background save that has failed."""
        self.saver.poll()

    def wait(self) -> None:
        with self.distributed.run_on_all_ranks():
            self.saver.wait()

    def finish_restored_commit(self, checkpoint: dict[str, Any]) -> None:
        """Do what an attempt that was killed just after this commit has left undone."""
        if checkpoint["progress"]["ended"]:
            self.checkpoints.finish_pruning()
        self.after_commit(checkpoint["progress"]["step"], checkpoint)

    def after_commit(self, step: int, state: Mapping[str, Any]) -> None:
        """Bring weights/ and result.json to a committed state."""
        if self.on_commit:
            self.on_commit(step)
        best = state["best"]
        self.directory.update_format()  # Release 1 must refuse the run before its weights/ lack any tensor.
        for name, weights in ("last", state["model"]), ("best", best_weights(state)):
            # Making the parent folders would bring back a run that has been moved.
            save_weights(self.directory.weights / f"{name}.safetensors", weights, parents=False)
        if state["progress"]["ended"]:
            remove_unused(self.directory.frozen)  # Any attempt at this run may have had run.checkpoint.frozen=once.
            self.directory.update_format()
        self.result.write_progress(step, best["step"], best["metrics"], scheduled_with_best(best))
        for logger in self.loggers:
            logger.on_commit(step, state["history"])

    def before_commit(self, step: int, state: Mapping[str, Any]) -> None:
        """Refuse a state that has diverged, and put on the disk whatever the checkpoint refers to."""
        for path, tensor in named_tensors({key: state.get(key) for key in ("model", "optimizer", "ema")}):
            name = path.removesuffix(".rows")  # A `Shard` keeps its tensor in that field.
            if self._nonfinite_at_start.isdisjoint((path, name)) and not _is_finite(tensor):
                raise Diverged(step, f"{name} is not finite")
        self.loggers.sync()  # The checkpoint records how long the logs are, so that much must be on the disk first.


def _is_finite(tensor: Tensor) -> bool:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_floating_point() or not tensor.numel() or tensor.itemsize < 2 or tensor.layout != torch.strided:
        return True
    return all(map(math.isfinite, torch.aminmax(tensor.detach())))  # Unlike isfinite, this allocates nothing.
