"""The units of sharding: each block, and a root that has all other parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


class Root(nn.Module):
    """The task runs inside this module's forward pass, so that it may use the model in any way that it likes."""

    def __init__(self, model: nn.Module, aux_modules: nn.Module) -> None:
        super().__init__()
        self.model = model
        for name, module in aux_modules.named_children():
            self.add_module(name, module)

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


@dataclass(frozen=True)
class Unit:
    path: str
    module: Any
    names: dict[str, tuple[nn.Module, str]]
    """By its path from the root, each parameter's layer and its name there."""

    def parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The gathered ones while the unit runs, and otherwise the sharded ones."""
        return ((path, getattr(layer, name)) for path, (layer, name) in self.names.items())


def plan_units(root: Root, blocks: Mapping[str, nn.Module]) -> list[Unit]:
    """The root comes last. It also gets any block that shares a parameter with the rest of the model."""
    paths_of: defaultdict[Any, list[str]] = defaultdict(list)
    for path, item in (*root.named_parameters(remove_duplicate=False), *root.named_modules(remove_duplicate=False)):
        paths_of[item].append(path)

    def names(params: Iterator[nn.Parameter]) -> dict[str, tuple[nn.Module, str]]:
        parts = (paths_of[param][0].rpartition(".") for param in params)
        return {f"{layer}.{name}": (root.get_submodule(layer), name) for layer, _, name in parts}

    units, taken = [], set[nn.Parameter]()
    for path, block in blocks.items():
        prefixes = tuple(f"{prefix}." for prefix in paths_of[block])
        if all(name.startswith(prefixes) for param in block.parameters() for name in paths_of[param]):
            units.append(Unit(path, block, names(block.parameters())))
            taken.update(block.parameters())
    return [*units, Unit("", root, names(param for param in root.parameters() if param not in taken))]


def differentiable(output: Any) -> list[Tensor]:
    """The tensors in a unit's output through which a backward pass may enter it."""
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn is not None]


def copy_views(_: nn.Module, __: Any, output: Any) -> Any:
    """A forward hook. FSDP hooks a block's output, and an in-place operation on a view would drop that hook."""

    def is_view(value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and value._base is not None

    if not any(map(is_view, tree_leaves(output))):
        return output
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)
