"""`run.blocks`: the parts of a model that are sharded, or recomputed in the backward pass, one at a time."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from runner.errors import UsageError, suggest
from runner.spec.modules import Block
from runner.spec.optimizers import matches_parameter

_CONTAINERS = (nn.ModuleList, nn.Sequential, Block)


def find_blocks(module: nn.Module, patterns: list[str] | str) -> dict[str, nn.Module]:
    """The blocks by path, in the model's order. None lies inside another."""
    if patterns == "auto":
        found = dict(_repeated_layers(module, ""))
    else:
        found = _matching(module, [patterns] if isinstance(patterns, str) else patterns)
    blocks: dict[str, nn.Module] = {}
    for path, layer in module.named_modules():
        if path in found and not any(path.startswith(f"{outer}.") for outer in blocks):
            blocks[path] = layer
    return blocks


def _repeated_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost layers of which a list holds several, and those that a Hugging Face model names as its own."""
    named = getattr(module, "_no_split_modules", None) or ()
    if declared := [(path, layer) for path, layer in _layers(module) if type(layer).__name__ in named]:
        yield from ((prefix + path, layer) for path, layer in declared)
        return
    children = [(name, child) for name, child in module.named_children() if _has_parameters(child)]
    counts = Counter(type(child) for _, child in children)
    for name, child in children:
        is_repeated = isinstance(module, _CONTAINERS) and counts[type(child)] > 1
        if is_repeated and _can_be_called(child) and not _is_stack(child):
            yield prefix + name, child
        else:
            yield from _repeated_layers(child, f"{prefix}{name}.")


def _matching(module: nn.Module, patterns: list[str]) -> dict[str, nn.Module]:
    """A pattern that names a list of layers gives each of them."""
    layers, found = dict(_layers(module)), dict[str, nn.Module]()
    for pattern in patterns:
        chosen = {path: layer for path, layer in layers.items() if matches_parameter(path, pattern)}
        if not chosen:
            raise UsageError(f"run.blocks: no layer with parameters matches {pattern!r}. {suggest(pattern, layers)}")
        found |= chosen
    return found


def _layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, layer in module.named_modules():
        if path and _can_be_called(layer) and _has_parameters(layer):
            yield path, layer


def _is_stack(layer: nn.Module) -> bool:
    """Whether it only repeats one group of layers, as a spec's `repeat` and a ResNet's stage do."""
    children = dict(layer.named_children())
    is_uniform = len({type(child) for child in children.values()}) == 1 and all(map(str.isdigit, children))
    is_plain_list = type(layer) in _CONTAINERS and is_uniform and len(children) > 1
    return is_plain_list and all(list(child.children()) for child in children.values())


def _can_be_called(layer: nn.Module) -> bool:
    return type(layer).forward is not nn.Module.forward and not isinstance(layer, nn.ParameterList | nn.ParameterDict)


def _has_parameters(layer: nn.Module) -> bool:
    return next(layer.parameters(), None) is not None
