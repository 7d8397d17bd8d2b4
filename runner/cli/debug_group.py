"""`debug` is a config group, but many projects have a key of that name. Hydra would take its value for an option."""

import contextlib
from collections.abc import Callable, Collection

from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, open_dict

from runner.errors import UsageError, suggest
from runner.overrides import override_key


def load_with_debug_key(
    lines: list[str], options: Callable[[], Collection[str]], load: Callable[[list[str]], DictConfig]
) -> DictConfig:
    """Compose with `load`. If the last override of `debug` names no option, it goes to a key that no group has."""
    last = next((line for line in reversed(lines) if override_key(line) == "debug"), "")
    value = last.partition("=")[2].strip()
    if not last or any(name.strip("[] ").removesuffix(".yaml") in options() for name in value.split(",")):
        return load(lines)
    others = [line for line in lines if override_key(line) != "debug"]
    if last.startswith("~") or value == "null":
        with contextlib.suppress(ConfigCompositionException):  # A file may have chosen an option.
            return load([*others, "~debug"])
    config = load([*others, f"++_debug={value or 'null'}"])
    with open_dict(config):
        if "_debug" not in config:  # A sweep's own config lacks the swept keys.
            return config
        given = config.pop("_debug", None)
        if last.startswith("~"):
            config.pop("debug", None)
        elif "debug" in config or last.startswith("+"):
            config.debug = given
        elif given is not None:
            advice = f"{suggest(value, options())} For a key of your own, write +{last}."
            raise UsageError(f"debug: there is no option {value!r}. {advice}")
    return config
