"""This process's rank and the world size, as torchrun's environment variables give them."""

import os
from dataclasses import dataclass

from runner.errors import LaunchError

_ADVICE = "Start the ranks with torchrun or srun, or unset RANK and WORLD_SIZE to train in one process."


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
        rank, size = _number("RANK", 0), _number("WORLD_SIZE", 1)
        if rank >= size:
            raise LaunchError(f"RANK is {rank}, but WORLD_SIZE is {size}, and ranks count from 0. {_ADVICE}")
        return cls(rank, size, _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", 1))

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the rank that holds the lock, logs and commits."""
        return self.rank == 0

    @property
    def is_one_node(self) -> bool:
        return self.local_size >= self.size


def check_address(world: World) -> None:
    """Raise unless the variables say where the ranks meet."""
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name, "").strip()]:
        raise LaunchError(
            f"RANK and WORLD_SIZE make this process rank {world.rank} of {world.size}, but it cannot find the others "
            f"without {' and '.join(missing)}. {_ADVICE}"
        )
    if (port := _number("MASTER_PORT", 0)) > 65535:
        raise LaunchError(f"MASTER_PORT is {port}, but the highest port is 65535. Choose a lower one.")


def _number(name: str, minimum: int) -> int:
    text = os.environ.get(name, str(minimum))
    if not text.strip().isdecimal() or int(text) < minimum:
        found = repr(text) if text else "empty"
        raise LaunchError(f"The variable {name} is {found}, but must be a whole number from {minimum} up. {_ADVICE}")
    return int(text)


def cores_per_rank(cores: int) -> int:
    """Ranks share the cores that they see, unless srun has given each its own."""
    local_size, per_task = World.from_environment().local_size, os.environ.get("SLURM_CPUS_PER_TASK", "")
    if local_size > 1 and per_task.isdecimal() and "TORCHELASTIC_RUN_ID" not in os.environ:
        return max(1, min(cores, int(per_task)))
    return max(1, cores // local_size)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
