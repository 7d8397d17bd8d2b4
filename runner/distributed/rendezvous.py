"""How the ranks that torchrun or srun started find each other, also after a restart."""

import os
import socket
import time
import uuid

import torch.distributed as dist

from runner.distributed.world import World
from runner.errors import DistributedError


def rendezvous(world: World, listener: socket.socket | None = None) -> dist.Store:
    """torchrun's store, under a prefix that all ranks of this attempt share and no earlier attempt had.

    The store outlives a restart, and the addresses of dead ranks in it make gloo hang. torchrun's restart count will
    not do as the prefix, because each node keeps its own count. Without torchrun, rank 0 hosts the store, on
    `listener` if it has one.
    """
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store: dist.Store
    try:
        if listener:
            store = dist.TCPStore(host, port, world.size, is_master=True, master_listen_fd=listener.detach())
        else:
            store, _, _ = next(dist.rendezvous("env://"))
        return dist.PrefixStore(_agree_on_prefix(dist.PrefixStore("runner", store), world), store)
    except dist.DistError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DistributedError(
            f"Rank {world.rank} cannot meet the other ranks at {host}:{port} ({cause}). Check that all {world.size} "
            "have started, that MASTER_ADDR is rank 0's machine, and that MASTER_PORT is free there."
        ) from None


def _agree_on_prefix(store: dist.Store, world: World) -> str:
    """Each rank posts a fresh token, and rank 0 answers under that token, so that no stale answer can be read."""
    token = uuid.uuid4().hex
    if not world.is_rank_zero:
        store.set(f"hello/{world.rank}", token)
        prefix = store.get(f"answer/{token}").decode()
        store.set(f"{prefix}/here/{world.rank}", "")
        return prefix
    # The token that rank 0 finds may still be a dead rank's, so it answers until every rank has confirmed.
    waiting = set(range(1, world.size))
    while waiting := {rank for rank in waiting if not store.check([f"{token}/here/{rank}"])}:
        for rank in waiting:
            store.set(f"answer/{store.get(f'hello/{rank}').decode()}", token)
        time.sleep(0.01)
    return token
