"""Building a spec's network without ever holding all of it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from runner.distributed.world import World
from runner.spec.parameter_store import ParameterStore


class InitialRows(ParameterStore):
    """Every rank draws each layer whole, as a single process does, and keeps its own rows.

    So the weights do not depend on the world size. A stand-in of zeros that takes no memory is left in the layer.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self._rows: dict[Tensor, Tensor] = {}

    def __contains__(self, param: Tensor) -> bool:
        return param in self._rows

    def take(self, layer: nn.Module) -> None:
        for param in layer.parameters():
            if param not in self._rows and not nn.parameter.is_lazy(param) and param.ndim:
                self._keep_rows(param)

    @contextlib.contextmanager
    def overwriting(self, tensor: Tensor) -> Iterator[None]:
        if is_taken := tensor in self._rows:
            tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype)
        yield
        if is_taken:
            self._keep_rows(tensor)

    def pop(self, param: Tensor, device: torch.device) -> Tensor:
        """A tensor of the parameter's shape that has this rank's rows, which are all that `fully_shard` reads."""
        whole = torch.zeros(param.shape, dtype=param.dtype, device=device)
        whole[self._own(param)] = self._rows.pop(param)
        return whole

    def _keep_rows(self, param: Tensor) -> None:
        self._rows[param] = param.detach()[self._own(param)].clone()
        param.data = param.new_zeros(()).expand(param.shape)

    def _own(self, param: Tensor) -> slice:
        return row_range(len(param), self.world.rank, self.world.size)


def row_range(rows: int, rank: int, world_size: int) -> slice:
    """The rows that FSDP gives a rank. They are cut as by `torch.chunk`, so the last ranks may have none."""
    size = -(-rows // world_size)
    return slice(min(rows, rank * size), min(rows, (rank + 1) * size))
