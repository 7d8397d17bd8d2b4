"""Recognising CUDA's failures, which torch reports as text. This does not import torch."""

import contextlib
import re
from collections.abc import Iterator

from runner.errors import RunError

_NO_MEMORY = re.compile(r"can't allocate memory|out of memory|\bCU[A-Z]+_\w*ALLOC(ATION)?_FAILED")
_NO_ROOM_ON_GPU = re.compile(
    r"CUDA.*out of memory|busy or unavailable|\bCU[A-Z]+_\w*(ALLOC(ATION)?_FAILED|STATUS_NOT_INITIALIZED)"
)
_CUDA_ERROR = re.compile(r"CUDA (driver )?error|cuDNN error|device-side assert|\bCU[A-Z]+_STATUS_")


class DeviceFull(RunError):
    """The GPU has no room, and smaller batches would not help."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out on the host or on a device, in a way that `explaining_full_device` has not explained."""
    if isinstance(error, RuntimeError):
        return not isinstance(error, DeviceFull) and bool(_NO_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


@contextlib.contextmanager
def explaining_full_device(device: object) -> Iterator[None]:
    """For set-up, where it is the model, the data or another process that fills the GPU, and not a batch."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, RunError) or not _NO_ROOM_ON_GPU.search(str(error)):
            raise
        cause = str(error).partition("\n")[0]
        raise DeviceFull(
            f"There is no room on {device}. See with nvidia-smi whether other processes are using it, and end them "
            "or name another GPU in run.device. If it is free, use a smaller model, or keep the data off it with "
            f"run.placement=host. {cause}"
        ) from error


def may_have_broken_cuda(error: BaseException | None) -> bool:
    """Whether this error or one that led to it came from CUDA itself, as a device-side assert does.

    After many such errors, every later call into CUDA fails too, for as long as the process lives.
    """
    while error is not None:
        if _CUDA_ERROR.search(str(error)) and not _NO_MEMORY.search(str(error)):
            return True
        error = error.__context__
    return False
