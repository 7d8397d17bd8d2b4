"""The mappings in which the user's code gets parts of the config. Keys can be read as attributes, as under Hydra."""

import functools
from collections.abc import Mapping
from typing import Any

from runner import output_dir


class AttributeDict(dict[Any, Any]):
    """An argument of the user's code. It is a dict for all other purposes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _register_as_dict()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This part of the config has no key {name!r}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __reduce__(self) -> Any:
        return AttributeDict, (dict(self),)


@functools.cache
def _register_as_dict() -> None:
    """PyYAML and OmegaConf go by an object's exact type, and users pass their arguments on to both."""
    import yaml
    from omegaconf import _utils

    for dumper in (yaml.SafeDumper, yaml.Dumper):
        dumper.add_multi_representer(AttributeDict, yaml.SafeDumper.represent_dict)
    get_type_of = _utils.get_type_of
    _utils.get_type_of = lambda class_or_object: get_type_of(
        dict if isinstance(class_or_object, AttributeDict) else class_or_object
    )


class ReadOnlyDict(AttributeDict):
    """`run.config`, and each mapping in it. A copy of it can be changed."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("A run's config is read-only, because its id depends on it.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def read_only(node: Any) -> Any:
    """A copy of a config node, with the run's directory filled in."""
    if isinstance(node, Mapping):
        return ReadOnlyDict({key: read_only(value) for key, value in node.items()})
    if isinstance(node, list):
        return list(map(read_only, node))
    return output_dir.fill_in(node) if isinstance(node, str) else node
