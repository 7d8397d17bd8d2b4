"""Turning TF32 on or off for CUDA, whichever of torch's two interfaces other code has used.

torch keeps the old switches (`allow_tf32`, `set_float32_matmul_precision`) apart from the new ones (`fp32_precision`),
and refuses to read an old one while the two disagree. The compiler reads the old ones, so both must be set.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.backends.cudnn.rnn

_backends: Any = torch.backends
_PARENTS = (_backends, _backends.cudnn)
"""An operation whose own precision is "none" inherits it from these."""
_OPERATIONS = (_backends.cuda.matmul, _backends.mkldnn.matmul, _backends.cudnn.conv, _backends.cudnn.rnn)


def set_tf32(enabled: bool) -> None:
    for parent in _PARENTS:
        parent.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")  # This covers the host's products too, which stay in full precision.
    _backends.cuda.matmul.allow_tf32 = _backends.cudnn.allow_tf32 = enabled


@contextlib.contextmanager
def using_tf32(enabled: bool) -> Iterator[None]:
    """Call `set_tf32` for the block, and restore the caller's switches afterwards."""
    precisions = []
    for owner in (*_PARENTS, *_OPERATIONS):
        precisions.append((owner, owner.fp32_precision))
        owner.fp32_precision = "none"  # The next ones then show their own value, and not an inherited one.
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        cudnn_tf32 = _backends.cudnn.allow_tf32
    except RuntimeError:  # The old switch disagrees with "none", so it is on.
        cudnn_tf32 = True
    try:
        set_tf32(enabled)
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        _backends.cudnn.allow_tf32 = cudnn_tf32
        for owner, precision in precisions:
            owner.fp32_precision = precision
