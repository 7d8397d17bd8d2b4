"""This process's rank and the world size, as torchrun's environment variables give them."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "World":
        env = os.environ
        if "RANK" not in env or "WORLD_SIZE" not in env:
            return cls()
        local_rank, local_size = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), local_rank, local_size)

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the rank that holds the lock, logs and commits."""
        return self.rank == 0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
