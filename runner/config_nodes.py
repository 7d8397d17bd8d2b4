"""The mappings in which the user's code gets parts of the config. Keys can be read as attributes, as under Hydra."""

import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

from runner import output_dir


class AttributeDict(dict[Any, Any]):
    """A mapping that is an argument of the user's code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _register_as_dict()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This part of the config has no key {name!r}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """`torch.save` uses protocol 2, and `torch.load` refuses unknown classes, so it gets an OrderedDict.

        Copies, and pickles for other processes, use a later protocol and keep the attributes.
        """
        return (AttributeDict if int(protocol) > 2 else OrderedDict), (), None, None, iter(self.items())


@functools.cache
def _register_as_dict() -> None:
    """PyYAML and OmegaConf go by an object's exact type, and users pass their arguments on to both.

    OmegaConf has no registry of types, so this wraps its private `get_type_of`, for the whole process.
    """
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


def walk_mappings(node: Any, where: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Every mapping in a config node, the node included, with its dotted key."""
    if isinstance(node, Mapping):
        yield where, node
        for key, value in node.items():
            yield from walk_mappings(value, f"{where}.{key}")
    elif isinstance(node, list | tuple):
        for index, item in enumerate(node):
            yield from walk_mappings(item, f"{where}[{index}]")
