"""`logger` is a config group, but many projects have a key or a group of that name, which is part of their runs' ids.

So runner's loggers carry a mark, and once the config is composed they move to `run.loggers`, which no id counts.
Whatever else is under `logger` stays there, as a value of the user's.
"""

from collections.abc import Callable
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf, open_dict

from runner.cli.optional_groups import LOGGER_MARK, load_with_optional_groups
from runner.overrides import override_key
from runner.rundir.identity import flatten


def load_with_loggers(loader: Any, lines: list[str], load: Callable[[list[str]], DictConfig]) -> DictConfig:
    """Compose with `load`, which reads `loader.repository`."""

    def compose(given: list[str], hidden: str | None = None) -> DictConfig:
        return _move_loggers(load_with_optional_groups(loader, lambda: load(given), hidden))

    last = next((line for line in reversed(lines) if override_key(line) == "logger"), "")
    value, sets_target = last.partition("=")[2].strip(), any(line.startswith("logger._target_=") for line in lines)
    if not (last or sets_target) or value.startswith("{"):
        return compose(lines)
    without = compose([line for line in lines if override_key(line).partition(".")[0] != "logger"])
    if not last:
        return compose(lines if "logger" in without else ["logger=custom", *lines])
    if _is_own_key(loader, lines, last, without):
        return compose(lines, hidden="logger")
    if value == "null":  # Hydra can only delete a group, and only one that a file has chosen.
        is_chosen = without.hydra.runtime.choices.get("logger")
        lines = [*(line for line in lines if override_key(line) != "logger"), *(["~logger"] if is_chosen else [])]
    return compose(lines)


def _is_own_key(loader: Any, lines: list[str], last: str, without: DictConfig) -> bool:
    """Whether the `last` override of `logger` is about a value. `without` is the config without such overrides."""
    if any(source.provider != "main" and source.is_group("logger") for source in loader.get_sources()):
        return False
    plain: Any = OmegaConf.to_container(without)
    has_key, options = "logger" in plain, loader.get_group_options("logger")
    if all(name.strip("[] ").removesuffix(".yaml") in options for name in last.partition("=")[2].split(",")):
        is_value = has_key and not isinstance(plain["logger"], dict)
        return is_value or last.startswith("++") or "${logger}" in repr(plain)
    return has_key or any(line.startswith("+") and override_key(line) == "logger" for line in lines)


def _move_loggers(config: DictConfig) -> DictConfig:
    node = config._get_node("logger", validate_access=False)
    rest: Any = OmegaConf.to_container(node) if isinstance(node, DictConfig) else None
    if not isinstance(rest, dict) or MISSING in flatten(rest).values():  # That mistake is named by the key as typed.
        return config
    marked = [name for name, item in rest.items() if isinstance(item, dict) and item.get(LOGGER_MARK)]
    loggers = {name: rest.pop(name) for name in marked}
    if rest.get(LOGGER_MARK):
        loggers["custom"], rest = rest, {}
    with open_dict(config):
        for name, options in loggers.items():
            del options[LOGGER_MARK]
            config.merge_with({"run": {"loggers": {name: options}}})
        if loggers and rest:
            config.logger = rest
        elif loggers:
            del config["logger"]
    return config
