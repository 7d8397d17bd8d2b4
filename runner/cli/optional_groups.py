"""Config groups that can be chosen although the primary config does not list them.

They cannot always be in the defaults list, because `+sampler=x` and `- /sampler: x` add them, and a user's copy of an
older config.yaml lacks them. So one is listed only once Hydra has missed it.
"""

from collections.abc import Callable
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.default_element import GroupDefault
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig

from runner.cli.hydra_compat import missing_group

OPTIONAL_GROUPS = ("callbacks", "sampler", "debug")


def load_with_optional_groups(loader: Any, load: Callable[[], DictConfig]) -> DictConfig:
    """Compose with `load`, which reads `loader.repository`."""
    repository, listed = loader.repository, []
    try:
        while True:
            try:
                return load()
            except ConfigCompositionException as error:
                if (group := missing_group(error)) not in OPTIONAL_GROUPS or group in listed:
                    raise
                listed.append(group)
                loader.repository = _ListingGroups(loader.config_search_path, listed)
    finally:
        loader.repository = repository


class _ListingGroups(ConfigRepository):
    """Reads the primary config as if its defaults list had `GROUP: null` before `experiment`; `debug` comes last."""

    def __init__(self, search_path: Any, groups: list[str]) -> None:
        super().__init__(search_path)
        self.groups = [group for group in OPTIONAL_GROUPS if group in groups]

    def load_config(self, config_path: str) -> Any:
        found = super().load_config(config_path=config_path)
        defaults = found.defaults_list if found and found.defaults_list else []
        for group in self.groups:
            names = [getattr(default, "group", None) for default in defaults]
            if "experiment" in names and group not in names:
                defaults.insert(
                    len(names) if group == "debug" else names.index("experiment"), GroupDefault(group=group, value=None)
                )
        return found
