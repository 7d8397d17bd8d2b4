"""State that differs between ranks, gathered so that rank 0 can save all of it."""

from dataclasses import dataclass
from typing import Any

import torch

from runner.distributed.context import Distributed
from runner.state.codec import map_tensors
from runner.state.manager import StateDictSource
from runner.state.rng import RandomState


@dataclass
class PerRankRandomState:
    """A rank that the checkpoint lacks, because the job has grown, keeps the generators that it was seeded with."""

    device: torch.device
    distributed: Distributed

    def state_dict(self) -> list[Any]:
        return self.distributed.all_gather(RandomState(self.device).state_dict())

    def load_state_dict(self, state: list[Any]) -> None:
        if self.distributed.rank < len(state):
            RandomState(self.device).load_state_dict(state[self.distributed.rank])


@dataclass
class PerRankState:
    """A source whose state depends on the rows that its rank saw. A rank that the checkpoint lacks takes rank 0's."""

    source: StateDictSource
    distributed: Distributed

    def state_dict(self) -> Any:
        state = self.source.state_dict()
        if self.distributed.world_size == 1:
            return state
        return {"__by_rank__": self.distributed.all_gather(map_tensors(torch.Tensor.cpu, state, "state['task']"))}

    def load_state_dict(self, state: Any) -> None:
        states = state.get("__by_rank__", [state]) if isinstance(state, dict) else [state]
        self.source.load_state_dict(states[self.distributed.rank if self.distributed.rank < len(states) else 0])
