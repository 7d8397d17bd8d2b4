"""Calls that differ between Hydra 1.3 and 1.4."""

import argparse
import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from hydra import version
from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from omegaconf import DictConfig


def set_version_base() -> None:
    """Hydra 1.3 behaves like 1.1 while its version base is an unset sentinel. Hydra 1.4 deprecates setting it."""
    if type(version.getbase()) is object:
        version.setbase("1.3")


@functools.cache
def skip_unused_interpolation_maps() -> None:
    """For each file, Hydra 1.3 builds a config that only a `${...}` in its defaults list needs. Hydra 1.4 does not."""
    module: Any = defaults_list
    if create := getattr(module, "_create_interpolation_map", None):

        def create_if_needed(overrides: Any, defaults: list[Any], self_added: bool) -> Any:
            is_needed = any("${" in str(value) for default in defaults for value in vars(default).values())
            return create(overrides, defaults, self_added) if is_needed else None

        module._create_interpolation_map = create_if_needed


@contextlib.contextmanager
def allowing_lazy_help() -> Iterator[None]:
    """Python 3.14's argparse rejects a lazy help text in Hydra 1.3's parser. Skip that check, as Hydra 1.4 does."""
    parser_class: Any = argparse.ArgumentParser
    check_help, parser_class._check_help = getattr(parser_class, "_check_help", None), lambda *_: None
    try:
        yield
    finally:
        parser_class._check_help = check_help


def load_config(loader: Any, overrides: list[str], parsed_overrides: Any = None, **options: Any) -> DictConfig:
    """Compose with `overrides`. Hydra 1.4's `parsed_overrides` is dropped, because it would be used instead."""
    return ConfigLoaderImpl._load_configuration_impl(loader, overrides=overrides, **options)


def missing_group(error: Exception) -> str:
    """The entry that an override did not find in the defaults list, such as `scheduler@experiment.scheduler`."""
    found = re.search(r"(?:Could not override|No earlier Group Default for) '([^']+)'", str(error))
    return found[1] if found else ""
