"""The modules that a spec is built into. The builder resolves all inputs, so a forward pass looks up no names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from runner.errors import UsageError
from runner.spec.operations import concatenate

PREVIOUS = -1
"""As a source, this means the previous layer's output."""


@dataclass
class Wire:
    """Where a layer's inputs come from, and where its output is kept for later layers.

    During a forward pass, numbered slots hold the fields and the outputs that are read later. 0 is the first field.
    """

    sources: tuple[int, ...] = (PREVIOUS,)
    join: bool = False  # Whether to concatenate the sources along `axis` into one input.
    axis: int | None = None
    output_slot: int | None = None
    nested: bool = False  # Whether the layer is a block with wires of its own, which needs the slots too.


@dataclass(frozen=True)
class LayerSummary:
    path: str
    layer: str
    shape: str
    """The output's shape, such as [batch, 128]. Empty if the network was built without examples."""
    parameters: int


def count_parameters(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters() if not nn.parameter.is_lazy(param))


class Block(nn.Module):
    """A sequence of layers, with one `Wire` for each. Without wires, it works like nn.Sequential."""

    def __init__(self, residual: bool = False) -> None:
        super().__init__()
        self._residual = residual
        self._wires: list[Wire] = []

    def __getitem__(self, index: int) -> nn.Module:
        return list(self.children())[index]

    def extra_repr(self) -> str:
        return "residual=True" if self._residual else ""

    def forward(self, x: Any, slots: Any = None) -> Any:
        layers: Any = self._modules.values()  # children() would skip a module that is used a second time.
        skip = x
        if not self._wires:
            for layer in layers:
                x = layer(x)
        else:
            for layer, wire in zip(layers, self._wires, strict=True):
                inputs = [x if source == PREVIOUS else slots[source] for source in wire.sources]
                if wire.join:
                    inputs = [concatenate(inputs, wire.axis)]
                x = layer(*inputs, slots) if wire.nested else layer(*inputs)
                if wire.output_slot is not None:
                    slots[wire.output_slot] = x
        return skip + x if self._residual else x


class Network(Block):
    """A built spec. It takes one tensor, or a mapping that holds the fields in `reads`."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: tuple[str, ...] = ()
        self.summary: list[LayerSummary] = []
        self._slots: tuple[int, ...] = ()

    def forward(self, x: Tensor | Mapping[str, Tensor]) -> Any:  # type: ignore[override]
        if not self._wires:
            return super().forward(x if isinstance(x, Tensor) else x[self.reads[0]])
        if isinstance(x, Tensor) and len(self.reads) > 1:
            raise UsageError(f"This network reads the fields {list(self.reads)}. Pass a mapping of them.")
        fields = [x] if isinstance(x, Tensor) else [x[name] for name in self.reads]
        slots = dict(zip(self._slots, fields, strict=True))
        return super().forward(slots.get(0), slots)
