"""The layer names that a spec can use. A name is only looked up in these tables, never imported or evaluated."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from runner.errors import UsageError, suggest
from runner.imports import parameters
from runner.spec import operations

Factory = Callable[..., Any]

_NOT_LAYERS = ("Module", "Parameter", "Container", "Sequential", "DataParallel", "RNNBase", "RNNCellBase")

BUILTIN: dict[str, type[nn.Module]] = {
    name: value
    for name, value in (vars(nn) | vars(operations)).items()
    if inspect.isclass(value) and issubclass(value, nn.Module) and not name.startswith(("_", *_NOT_LAYERS))
}
REGISTERED: dict[str, Factory] = {}


def register_layer(name: str | Factory, factory: Factory | None = None) -> Any:
    """Give a module class, or a function that makes a module, a name for use in specs.

    Use it as `@register_layer`, as `@register_layer("Name")` or as `register_layer("Name", cls)`.
    """
    if not isinstance(name, str):
        return register_layer(name.__name__, name)
    if factory is None:
        return functools.partial(register_layer, name)
    if not name.isidentifier() or not callable(factory):
        raise UsageError(f"register_layer needs a name such as MyBlock and a class, but got {name!r} and {factory!r}.")
    if name in BUILTIN:
        raise UsageError(f"register_layer: {name} is a built-in layer. Choose another name.")
    REGISTERED[name] = factory
    return factory


def find_layer(name: Any, where: str) -> Factory:
    found = (BUILTIN.get(name) or REGISTERED.get(name)) if isinstance(name, str) else None
    if found is None:
        raise UsageError(
            f"{where}: there is no layer {name!r}. {suggest(name, [*REGISTERED, *BUILTIN])} "
            "A class of your own needs _target_ or register_layer; a list of layers goes under layers."
        )
    return found


@functools.cache
def constructor(name: str) -> Factory:
    """A built-in layer's class, or a stub with its real signature if torch's shows only *args and **kwargs."""
    cls = BUILTIN[name]
    declared: list[inspect.Parameter] = []
    if issubclass(cls, nn.RNNBase):
        declared = [param for key, param in (parameters(nn.RNNBase) or {}).items() if key != "mode"]
        if cls is nn.RNN:
            declared.append(inspect.Parameter("nonlinearity", inspect.Parameter.KEYWORD_ONLY, default="tanh"))
    elif cls.__init__ is not nn.Module.__init__:
        return cls
    stub: Any = functools.partial(cls)
    stub.__name__, stub.__signature__ = name, inspect.Signature(declared)
    return stub


def layer_defaults(name: str) -> dict[str, Any]:
    """The defaults that keep the batch on axis 0, where torch's or FATE's do not."""
    if name == "Flatten":
        return {"start_dim": 1}
    return {"batch_first": True} if name in BUILTIN and "batch_first" in (parameters(constructor(name)) or ()) else {}
