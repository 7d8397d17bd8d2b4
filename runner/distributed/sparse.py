"""Broadcasting a sparse tensor, which no backend can, as the dense tensors that it is made of."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_BY_ROWS, _BY_COLUMNS = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_csc, torch.sparse_bsc)
COMPRESSED_LAYOUTS = (*_BY_ROWS, *_BY_COLUMNS)
SPARSE_LAYOUTS = (torch.sparse_coo, *COMPRESSED_LAYOUTS)


@torch.no_grad()
def broadcast_sparse(tensor: Tensor, broadcast_dense: Callable[[list[Tensor]], None]) -> None:
    """Overwrite the tensor with rank 0's, which may have another number of entries."""
    parts: Any = _parts(tensor)
    # Whether a tensor is coalesced chooses its kernels, and so the last bits of what they give.
    header: list[Any] = [[(part.shape, part.dtype) for part in parts], tensor.is_sparse and tensor.is_coalesced()]
    dist.broadcast_object_list(header, src=0)
    if dist.get_rank() == 0:
        broadcast_dense([part.contiguous() for part in parts])
        return
    parts = [torch.empty(shape, dtype=dtype, device=tensor.device) for shape, dtype in header[0]]
    broadcast_dense(parts)
    options: dict[str, Any] = {"size": tensor.shape, "device": tensor.device, "check_invariants": False}
    if tensor.is_sparse:
        received = torch.sparse_coo_tensor(*parts, is_coalesced=header[1], **options)
    else:
        received = torch.sparse_compressed_tensor(*parts, layout=tensor.layout, **options)
        tensor.resize_as_sparse_(received)
    tensor.copy_(received)


def _parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout in _BY_ROWS:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in _BY_COLUMNS:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor._indices(), tensor._values()]
