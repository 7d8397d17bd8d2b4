"""Committing a run's state, and keeping the weights files in step with the commit."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from runner.data.devices import named_tensors
from runner.distributed.context import Distributed
from runner.errors import Diverged
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import writing
from runner.seeds import derive_seed
from runner.state.checkpoints import Checkpoints
from runner.state.manager import StateManager
from runner.state.rng import RandomState, seed_all
from runner.state.saver import BackgroundSaver
from runner.state.weights import save_weights
from runner.train.reporter import Reporter


class PerRankRandomState:
    """The random generators of all ranks, as one source."""

    def __init__(self, distributed: Distributed, device: torch.device, seed: int) -> None:
        self.distributed, self.own, self.seed = distributed, RandomState(device), seed

    def start(self, step: int) -> None:
        """Seed this rank, for the case that no state is loaded for it."""
        seed_all(derive_seed(self.seed, "train", self.distributed.rank, step))

    def state_dict(self) -> list[Any]:
        return self.distributed.all_gather(self.own.state_dict())

    def load_state_dict(self, state: list[Any]) -> None:
        if self.distributed.rank < len(state):
            self.own.load_state_dict(state[self.distributed.rank])


class Checkpointer:
    """All ranks gather the state, and rank 0 commits it in the background."""

    def __init__(
        self, state: StateManager, directory: RunDirectory, keep: int, reporter: Reporter, module: torch.nn.Module
    ) -> None:
        self.state, self.directory, self.reporter, self.distributed = state, directory, reporter, reporter.distributed
        self.saver = BackgroundSaver(Checkpoints(directory.checkpoints, keep), self._check, self.publish)
        # An attention mask, say, holds infinities by design.
        self._masks = {
            f"model.{name}" for name, each in module.named_buffers(remove_duplicate=False) if not _finite(each)
        }

    def save(self) -> None:
        state = self.state.state_dict()
        if self.distributed.is_rank_zero:
            self.saver.save(state["progress"]["step"], state)

    def poll(self) -> None:
        self.saver.poll()

    def wait(self) -> None:
        with self.distributed.run_on_all_ranks():
            self.saver.wait()

    def publish(self, step: int, state: Mapping[str, Any]) -> None:
        """Bring weights/ and result.json to a committed state."""
        with writing(self.directory.weights):
            self.directory.weights.mkdir(exist_ok=True)
            save_weights(self.directory.weights / "last.safetensors", state["model"])
            save_weights(self.directory.weights / "best.safetensors", state["best"]["weights"] or state["model"])
        self.reporter.committed(step, state["best"])

    def _check(self, step: int, state: Mapping[str, Any]) -> None:
        for name, tensor in named_tensors({key: state.get(key) for key in ("model", "optimizer", "ema")}):
            if name not in self._masks and not _finite(tensor):
                raise Diverged(step, f"{name} is not finite")
        self.reporter.sync()


def _finite(tensor: Tensor) -> bool:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_floating_point() or not tensor.numel() or tensor.itemsize < 2 or tensor.is_sparse:
        return True
    return all(map(math.isfinite, torch.aminmax(tensor.detach())))  # Unlike isfinite, this allocates nothing.
