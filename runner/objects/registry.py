"""Where a config's node finds the object that it stands for. This imports no torch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from runner.errors import UsageError
from runner.objects.nodes import NOT_STORED

_Key: TypeAlias = tuple[str, str | None]
_Copy: TypeAlias = Callable[[], Any]

_available: ContextVar[Mapping[_Key, _Copy]] = ContextVar("available")
_architectures: dict[_Key, list[tuple[Mapping[str, str], _Copy]]] = {}
"""Each module that this process has passed, without its weights, for every version of the code that it came with."""


def lookup(argument: str, type: str, hash: str, code: Sequence[Any], weights: str | None = None) -> Any:
    """A new copy of the object. The arguments are the keys of its node."""
    if make_copy := _available.get({}).get((hash, weights)):
        return make_copy()
    advice = "Make the same call of runner.run in Python: it continues the run, or returns its result at once."
    if argument == "model":
        advice += (
            " After that, runner.load works in that process. "
            "Or load the run's weights/best.safetensors into the module with load_state_dict "
            "(and strict=False, if frozen tensors are stored once)."
        )
    where = "model" if argument == "model" else f"data.{argument}"
    raise UsageError(f"{where}: this {type} {NOT_STORED}. {advice}")


def offering(objects: Sequence[tuple[Mapping[str, Any], _Copy]]) -> contextlib.AbstractContextManager[None]:
    """Let the nodes of these objects be instantiated in the block."""
    return _setting({_key(node): make_copy for node, make_copy in objects})


def remember_architecture(node: Mapping[str, Any], code_hashes: Mapping[str, str], make_copy: _Copy) -> None:
    others = [entry for entry in _architectures.get(_key(node), []) if entry[0] != code_hashes]
    _architectures[_key(node)] = [(code_hashes, make_copy), *others]


def offering_architectures(recorded: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """For opening a stored model, which brings its weights. `recorded` has the hashes of the code that trained it."""
    return _setting({key: _choose_architecture(key, recorded)[1] for key in _architectures})


def code_of_architecture(node: Mapping[str, Any], recorded: Mapping[str, str]) -> Mapping[str, str]:
    """The hashes of the code that came with the module which `offering_architectures` gives for this node."""
    return _choose_architecture(_key(node), recorded)[0] if _key(node) in _architectures else {}


def _choose_architecture(key: _Key, recorded: Mapping[str, str]) -> tuple[Mapping[str, str], _Copy]:
    """The one that came with the recorded code, or else the latest."""
    return max(_architectures[key], key=lambda version: version[0].items() <= recorded.items())


def _key(node: Mapping[str, Any]) -> _Key:
    return node["hash"], node.get("weights")


@contextlib.contextmanager
def _setting(objects: Mapping[_Key, _Copy]) -> Iterator[None]:
    token = _available.set({**objects, **_available.get({})})
    try:
        yield
    finally:
        _available.reset(token)
