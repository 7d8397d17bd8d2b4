"""The best weights and the checkpointer of a run that holds and stores one copy of each frozen tensor."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from runner.frozen.tensors import FrozenTensors
from runner.frozen.writing import FrozenWriter, with_refs
from runner.state.frozen_files import FrozenRef
from runner.state.frozen_refs import frozen_in, ref_of
from runner.train.best import BestTracker, copy_to_cpu
from runner.train.checkpointer import Checkpointer


class FrozenBestTracker(BestTracker):
    """Its weights share the frozen tensors with the checkpoints, and have copies of only the others."""

    @functools.cached_property
    def frozen(self) -> FrozenTensors:
        return FrozenTensors(self.module, self.aux_modules)

    def _copy_state(self, module: nn.Module) -> dict[str, Any]:
        state = self.frozen.share(module.state_dict())
        return {key: value if ref_of(value) else copy_to_cpu(key, value) for key, value in state.items()}


class FrozenCheckpointer(Checkpointer):
    """Puts references in its checkpoints and in weights/, and the tensors in frozen/ before the commit."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.best = best = self.checkpoints.tracker
        assert isinstance(best, FrozenBestTracker)
        self.frozen, self._writer = best.frozen, FrozenWriter(self.directory.frozen)
        self._to_store: dict[FrozenRef, Tensor] = {}

    def after_restore(self, checkpoint: dict[str, Any] | None) -> None:
        """Swap the best weights' frozen tensors for the copies that all saves share."""
        self.frozen.begin(checkpoint)
        self.frozen.share_earlier(self.best.weights or {}, self.best.module)
        self.frozen.share_earlier(self.best.aux_weights or {}, self.best.aux_modules)

    def finish_restored_commit(self, checkpoint: dict[str, Any]) -> None:
        stored = self._with_refs(checkpoint)
        self._writer.store(self._to_store)
        super().finish_restored_commit(stored)

    def before_commit(self, step: int, state: Mapping[str, Any]) -> None:
        super().before_commit(step, state)
        self._writer.store(self._to_store)

    def _as_stored(self, state: dict[str, Any]) -> dict[str, Any]:
        self.saver.wait()  # The save in flight may still be storing its own frozen tensors.
        return self._with_refs(self.frozen.share_state(state))

    def _with_refs(self, state: dict[str, Any]) -> dict[str, Any]:
        """The frozen tensors are set aside for `before_commit`. They never change, so they need no snapshot."""
        weights = {part: state[part] for part in ("model", "loss", "task", "best") if part in state}
        self._to_store = frozen_in(weights)
        return state | with_refs(weights)
