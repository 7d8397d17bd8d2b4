"""Saving a run's state, and updating weights/ and result.json after each commit."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.devices import named_tensors
from runner.distributed.context import Distributed
from runner.errors import Diverged
from runner.frozen.tensors import FrozenTensors
from runner.loggers.logger import LoggerGroup
from runner.rundir.directory import RunDirectory
from runner.rundir.result import ResultFile
from runner.state.frozen_files import FrozenRef, remove_unused
from runner.state.frozen_refs import FrozenWriter, frozen_in, with_refs
from runner.state.manager import StateManager
from runner.state.saver import BackgroundSaver
from runner.state.weights import save_weights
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
        frozen: FrozenTensors | None,
    ) -> None:
        self.state, self.directory, self.distributed = state, directory, distributed
        self.checkpoints, self.loggers, self.result = checkpoints, loggers, result
        self.saver = self._build_saver()
        self.frozen, self._frozen_writer = frozen, FrozenWriter(directory.frozen)
        self.after_commit: list[Callable[[int], object]] = []
        """Each is called with a committed step, on rank 0, before a later save can prune it."""
        self._frozen_to_store: dict[FrozenRef, Tensor] = {}
        # A buffer that is infinite from the start, such as an attention mask, is no sign of divergence.
        buffers = model.named_buffers(remove_duplicate=False)
        self._infinite_buffers = {f"model.{name}" for name, buffer in buffers if not _is_finite(buffer)}

    def _build_saver(self) -> BackgroundSaver:
        return BackgroundSaver(self.checkpoints, self.before_commit, self.publish)

    def save(self) -> None:
        state = self.state.state_dict()
        if self.distributed.is_rank_zero:
            if self.frozen:
                self.saver.wait()  # The save in flight may still be storing its own frozen tensors.
                state = self._replace_frozen_with_refs(self.frozen.share_state(state))
            self.saver.save(state["progress"]["step"], state, read_only="best")

    def is_among_best(self, step: int, scores: Mapping[str, float]) -> bool:
        """Whether `keep_best` wants the checkpoint of this validation. Only rank 0 knows the earlier ones' scores."""
        if not self.checkpoints.keep_best:
            return False
        return self.distributed.run_on_rank_zero(lambda: self.checkpoints.add_score(step, scores))

    def poll(self) -> None:
        """Raise the error of a background save that has failed."""
        self.saver.poll()

    def wait(self) -> None:
        with self.distributed.run_on_all_ranks():
            self.saver.wait()

    def publish_restored(self, step: int, checkpoint: dict[str, Any]) -> None:
        """Do what an attempt that was killed just after this commit has left undone."""
        if checkpoint["progress"]["ended"]:
            self.checkpoints.finish_pruning()
        stored = self._replace_frozen_with_refs(checkpoint) if self.frozen else checkpoint
        self._frozen_writer.store(self._frozen_to_store)
        self.publish(step, stored)

    def publish(self, step: int, state: Mapping[str, Any]) -> None:
        """Bring weights/ and result.json to a committed state."""
        for hook in self.after_commit:
            hook(step)
        best = state["best"]
        self.directory.update_format()  # Release 1 must refuse the run before its weights/ lack any tensor.
        for name, weights in ("last", state["model"]), ("best", best["weights"] or state["model"]):
            # Making the parent folders would bring back a run that has been moved.
            save_weights(self.directory.weights / f"{name}.safetensors", weights, parents=False)
        if state["progress"]["ended"]:
            remove_unused(self.directory.frozen)
            self.directory.update_format()
        self.result.write_progress(step, best["step"], best["metrics"])
        for logger in self.loggers:
            logger.on_commit(step, state["history"])

    def _replace_frozen_with_refs(self, state: dict[str, Any]) -> dict[str, Any]:
        """The frozen tensors are set aside for `before_commit`. They never change, so they need no snapshot."""
        weights = {part: state[part] for part in ("model", "loss", "task", "best") if part in state}
        self._frozen_to_store = frozen_in(weights)
        return state | with_refs(weights)

    def before_commit(self, step: int, state: Mapping[str, Any]) -> None:
        """Refuse a state that has diverged, and put on the disk whatever the checkpoint refers to."""
        for name, tensor in named_tensors({key: state.get(key) for key in ("model", "optimizer", "ema")}):
            if name not in self._infinite_buffers and not _is_finite(tensor):
                # A `Shard` keeps its tensor in the field `rows`, which is no part of the parameter's name.
                raise Diverged(step, f"{name.removesuffix('.rows')} is not finite")
        self.loggers.sync()  # The checkpoint records how long the logs are, so that much must be on the disk first.
        self._frozen_writer.store(self._frozen_to_store)


def _is_finite(tensor: Tensor) -> bool:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_floating_point() or not tensor.numel() or tensor.itemsize < 2 or tensor.is_sparse:
        return True
    return all(map(math.isfinite, torch.aminmax(tensor.detach())))  # Unlike isfinite, this allocates nothing.
