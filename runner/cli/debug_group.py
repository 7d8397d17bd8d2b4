"""`debug` is a config group, but many projects also have a flag of that name. Hydra would take true for an option."""

import re
from collections.abc import Callable

from omegaconf import DictConfig, open_dict

from runner.errors import UsageError

_FLAG = re.compile(r"\+*debug=\s*((true|false|\d+)\s*(,\s*|$))+", re.IGNORECASE)


def load_with_debug_flag(lines: list[str], load: Callable[[list[str]], DictConfig]) -> DictConfig:
    """Compose with `load`, which gets the overrides of the flag under a key that no group has."""
    flags = [line for line in lines if _FLAG.fullmatch(line)]
    config = load([f"++_{line.lstrip('+')}" if line in flags else line for line in lines])
    if "_debug" in config:
        if "debug" not in config and not flags[-1].startswith("+"):
            raise UsageError(f"{flags[-1]}: choose debug=fast or debug=overfit. For a key of your own, add a +.")
        with open_dict(config):
            config.debug = config.pop("_debug")
    return config
