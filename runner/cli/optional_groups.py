"""Config groups that can be chosen although the primary config does not list them.

They cannot always be in the defaults list, because `+sampler=x` and `- /sampler: x` add them, and a user's copy of an
older config.yaml lacks them. So one is listed only once Hydra has missed it.
"""

from collections.abc import Callable
from typing import Any

from hydra.core.default_element import GroupDefault
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig

from runner.cli.config_files import ConfigFiles
from runner.cli.hydra_compat import missing_group

OPTIONAL_GROUPS = ("callbacks", "sampler", "logger", "debug")
LOGGER_MARK = "_logger_"
"""It tells a logger of runner's from a value that the user keeps under `logger`."""


def load_with_optional_groups(loader: Any, load: Callable[[], DictConfig], hidden: str | None = None) -> DictConfig:
    """Compose with `load`, which reads `loader.repository`. An override of the `hidden` group sets a key instead."""
    repository = loader.repository
    listed: list[str] = []
    try:
        if hidden:
            loader.repository = _ListingGroups(repository, listed, hidden)
        while True:
            try:
                return load()
            except ConfigCompositionException as error:
                if (group := missing_group(error)) not in OPTIONAL_GROUPS or group in listed:
                    raise
                listed.append(group)
                loader.repository = _ListingGroups(repository, listed, hidden)
    finally:
        loader.repository = repository


class _ListingGroups(ConfigFiles):
    """Reads the primary config as if its defaults list had `GROUP: null` before `experiment`; `debug` comes last."""

    def __init__(self, files: ConfigFiles, groups: list[str], hidden: str | None) -> None:
        super().__init__(files.delegate, files.loaded, files.only_files)
        self.groups = [group for group in OPTIONAL_GROUPS if group in groups]
        self.hidden = hidden

    def group_exists(self, config_path: str) -> bool:
        return config_path != self.hidden and super().group_exists(config_path)

    def load_config(self, config_path: str) -> Any:
        found = super().load_config(config_path=config_path)
        defaults = found.defaults_list if found and found.defaults_list else []
        for group in self.groups:
            names = [getattr(default, "group", None) for default in defaults]
            if "experiment" in names and group not in names:
                defaults.insert(
                    len(names) if group == "debug" else names.index("experiment"), GroupDefault(group=group, value=None)
                )
        if found and "logger" in self.groups and config_path.startswith("logger/"):
            _mark_targets(found.config)  # A project in which `logger` means something else lists that group itself.
        return found


def _mark_targets(option: Any) -> None:
    if isinstance(option, DictConfig):
        for node in [option] if "_target_" in option else [option._get_node(key) for key in option]:
            if isinstance(node, DictConfig) and "_target_" in node:
                node[LOGGER_MARK] = True
