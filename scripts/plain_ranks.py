"""How the ranks of a benchmark's hand-written loop start and end under torchrun."""

import os

import torch
import torch.distributed as dist


def join_ranks() -> tuple[torch.device, int, int]:
    """Returns this process's device, its rank and the world size."""
    cuda = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if cuda else "gloo")
    return device, dist.get_rank(), dist.get_world_size()


def leave_ranks() -> None:
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that shuts down in the usual way.
