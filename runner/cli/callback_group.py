"""`callbacks` is both a key and, if the user has conf/callbacks/, a config group. Hydra expects one or the other."""

import re
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, open_dict

from runner.cli.logger_group import load_with_loggers
from runner.overrides import override_key

_LIST = re.compile(r"\+*callbacks=\s*(null\s*$|\[\s*[{\]$])")
"""An override with the callbacks themselves (`null`, `[]`, `[{...}]`), and not options' names (`[a,b]`)."""


def load_with_callbacks(loader: Any, lines: list[str], load: Callable[[list[str]], DictConfig]) -> DictConfig:
    """Compose with `load`, which reads `loader.repository`."""
    deleted = [line for line in lines if override_key(line) == "callbacks"][-1:] == ["~callbacks"]
    lines = _move_list_aside([line for line in lines if line != "~callbacks"])  # Hydra cannot delete a null.
    config = load_with_loggers(loader, lines, load)
    with open_dict(config):
        if "_callbacks" in config:
            config.callbacks = config._get_node("_callbacks")
            del config["_callbacks"]
        if config.get("callbacks", []) is None:
            config.callbacks = []
        if deleted:
            config.pop("callbacks", None)
    return config


def _move_list_aside(lines: list[str]) -> list[str]:
    """Send the last list, and later overrides of its items, to a key that no group has."""
    last = max((index for index, line in enumerate(lines) if _LIST.match(line)), default=None)
    if last is None:
        return lines
    given, *later = (re.sub(r"^([+~]*)callbacks\b", r"\1_callbacks", line) for line in lines[last:])
    return [*(line for line in lines[:last] if not _LIST.match(line)), "+" + given.lstrip("+"), *later]
