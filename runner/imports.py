"""Importing and calling the code that a config names with `_target_`, and importing optional libraries."""

import functools
import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, Literal

from runner import output_dir, typed
from runner.config_nodes import AttributeDict, walk_mappings
from runner.errors import UsageError, did_you_mean, suggest

_Convert = Literal["none", "partial", "object", "all"]
MODE_KEYS = ("_convert_", "_recursive_")
"""Hydra's keys that say how a `_target_` gets its arguments."""
_ONLY_IN_MAIN = "A name in __main__ is there only in the script or notebook that defines it."


def add_cwd_to_path() -> None:
    """Let imports find the working directory's modules, as they do under `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f"Install runner's '{extra}' extra: in its checkout, pip install '.[{extra}]'"
        ) from error


def is_dotted_name(name: object) -> bool:
    return isinstance(name, str) and "." in name and all(part.isidentifier() for part in name.split("."))


def check_dotted_name(name: object, where: str) -> str:
    if not is_dotted_name(name):
        raise UsageError(f"{where}: expected a dotted name such as my_module.MyClass, but got {name!r}.")
    return str(name)


def _public_names(parent: object) -> list[str]:
    """Its attributes, and a package's modules. torch.optim's module `adamw` must not be suggested for `AdamW`."""
    attributes = dir(parent)
    taken = set(map(str.casefold, attributes))
    modules = [module.name for module in pkgutil.iter_modules(getattr(parent, "__path__", []))]
    names = [*attributes, *(name for name in modules if name.casefold() not in taken)]
    return [name for name in names if not name.startswith("_")]


def locate(name: object, where: str) -> Any:
    """The object that a dotted name such as `my_module.Net` stands for."""
    parts = check_dotted_name(name, where).split(".")
    found: Any = None
    for depth, part in enumerate(parts, start=1):
        path = ".".join(parts[:depth])
        if depth > 1 and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = importlib.import_module(path)
        except ModuleNotFoundError as error:
            if error.name != path:
                raise UsageError(f"{where}: importing {path} failed: {error}.") from error
            if depth == 1:
                raise UsageError(f"{where}: no module {part!r} is installed or in the working directory.") from error
            hint = suggest(part, _public_names(found))
            if path == f"__main__.{part}":
                hint = f"{did_you_mean(part, _public_names(found))} {_ONLY_IN_MAIN}".lstrip()
            raise UsageError(f"{where}: {path.rpartition('.')[0]} has no {part!r}. {hint}") from error
    return found


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    """A callable's parameters, or None if it has no signature, as with some built-ins."""
    try:
        if isinstance(function, type) and function.__module__.startswith("torch."):
            return _torch_signature(function, inspect.getattr_static(function, "__init__")).parameters
        return signature(function).parameters
    except (TypeError, ValueError):
        return None


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """From Python 3.14 on, an annotation may name what is imported only for type checkers."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def named_parameters(declared: Mapping[str, inspect.Parameter]) -> list[inspect.Parameter]:
    """The parameters other than `*args` and `**kwargs`."""
    return [param for param in declared.values() if param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD)]


@functools.lru_cache(maxsize=256)
def _torch_signature(cls: type, init: Any) -> inspect.Signature:
    """Building a network asks for these many times. `init` is in the key, since a library may replace it."""
    return inspect.signature(cls)


def check_arguments(function: Callable[..., Any], given: Iterable[str], where: str, positional: int = 0) -> None:
    """Raise a UsageError if `given` has a keyword that `function` does not take, or lacks one that it requires.

    `positional` counts the leading arguments that the caller supplies itself.
    """
    declared = parameters(function)
    if declared is None:
        return
    given = [key for key in given if key not in MODE_KEYS]
    label = getattr(function, "__name__", type(function).__name__)
    named = enumerate(named_parameters(declared))
    unfilled = [param for index, param in named if index >= positional or param.kind is param.KEYWORD_ONLY]
    names = [param.name for param in unfilled]
    if not any(param.kind is param.VAR_KEYWORD for param in declared.values()):
        for key in given:
            if key not in names:
                raise UsageError(f"{where}.{key}: {label} has no argument {key!r}. {suggest(key, names)}")
    for param in unfilled:
        if param.default is param.empty and param.name not in given:
            raise UsageError(f"{where}.{param.name}: {label} needs this argument.")


def _inferable(declared: Mapping[str, inspect.Parameter] | None, positional: int) -> list[str]:
    """The parameters that may get an inferred value, in a call with this many leading arguments.

    Given two arguments, `f(*sizes, in_features=None)` keeps its default, because `*sizes` counts as one parameter and
    `in_features` as the second. Stored runs were trained that way. Without the default, it gets the inferred value.
    """
    params = list((declared or {}).values())
    required = [param for param in params if param.kind is param.KEYWORD_ONLY and param.default is param.empty]
    return [param.name for param in (*params[positional:], *required)]


def instantiate(node: Any, where: str, **inferred: Any) -> Any:
    """Call every `_target_` in a config node, innermost first. Hydra's other keys, such as `_partial_`, work too.

    The outermost one also gets each of `inferred` that its signature names and the node leaves out.
    """
    return _instantiate(node, where, "none", inferred)


def _instantiate(node: Any, where: str, convert: str, inferred: Mapping[str, Any], call: bool = True) -> Any:
    """Without `call`, the node stays data, for the user's code to instantiate."""
    if isinstance(node, list):
        return [_instantiate(item, f"{where}[{index}]", convert, {}, call) for index, item in enumerate(node)]
    if not isinstance(node, Mapping):
        return output_dir.fill_in(node) if isinstance(node, str) else node
    recursive = call and typed.check(bool, node.get("_recursive_", True), f"{where}._recursive_")
    if call:
        convert = typed.check(_Convert, node.get("_convert_", convert), f"{where}._convert_")
        node = {key: value for key, value in node.items() if key not in MODE_KEYS}
    arguments = {key: _instantiate(value, f"{where}.{key}", convert, {}, recursive) for key, value in node.items()}
    if not call or "_target_" not in arguments:
        return AttributeDict(arguments) if convert == "none" else arguments
    target = locate(arguments.pop("_target_"), f"{where}._target_")
    if not callable(target):
        raise UsageError(f"{where}._target_: {node['_target_']} is not a class or a function.")
    args = arguments.pop("_args_", [])
    if arguments.pop("_partial_", False):
        return functools.partial(target, *args, **arguments)
    accepted = _inferable(parameters(target), len(args))
    arguments = {key: value for key, value in inferred.items() if key in accepted} | arguments
    check_arguments(target, arguments, where, len(args))
    return target(*args, **arguments)


def bind(node: Mapping[str, Any], where: str, positional: int, **inferred: Any) -> Any:
    """Turn a `_target_` node into a callable: an instance of a class, or a function with its keywords bound.

    A function is later given `positional` leading arguments. One that cannot take them is a factory, and is called now.
    Either gets each of `inferred` that its signature names and the node leaves out.
    """
    if "_target_" not in node:
        raise UsageError(f"{where}: needs a _target_, the dotted name of a class or a function.")
    target = locate(node["_target_"], f"{where}._target_")
    declared = parameters(target)
    accepted = _inferable(declared, 0 if inspect.isclass(target) else positional)
    extras = {key: value for key, value in inferred.items() if key in accepted and key not in node}
    keywords = [key for key in (*node, *extras) if key not in ("_target_", "_partial_", "_args_")]
    unbound = [name for name in declared or () if name not in keywords]
    has_varargs = declared is None or any(param.kind is param.VAR_POSITIONAL for param in declared.values())
    if not node.get("_partial_") and (inspect.isclass(target) or (len(unbound) < positional and not has_varargs)):
        return instantiate(node, where, **inferred)
    check_arguments(target, keywords, where, positional + len(node.get("_args_", [])))
    return functools.partial(instantiate({**node, "_partial_": True}, where), **extras)


def named_code(node: Any) -> Iterator[str]:
    """Every `_target_` in a config node, at any depth."""
    return (str(found["_target_"]) for _, found in walk_mappings(node, "") if "_target_" in found)


def indirectly_named_code(node: Any) -> Iterator[str]:
    """The modules of FATE's CustModel and CustLoss, and what a `_target_` such as Hydra's `get_method` looks up."""
    for _, found in walk_mappings(node, ""):
        if found.get("layer") == "CustModel" or found.get("loss_fn") == "CustLoss":
            yield str(found.get("loss_module_name", found.get("module_name"))).removesuffix(".py")
        elif str(found.get("_target_")).startswith("hydra.utils.get_"):
            yield from (name for name in (found.get("path"), *(found.get("_args_") or ())) if isinstance(name, str))
