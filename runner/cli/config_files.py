"""Hydra's access to config files, with a check of each before it is read, and a cache for a sweep's trials."""

import copy
from importlib import resources
from pathlib import Path
from typing import Any, Self

from hydra._internal.config_repository import CachingConfigRepository

from runner.cli.expansion import check_aliases


class ConfigFiles(CachingConfigRepository):
    """Its base class hands every other call to `delegate`."""

    def __init__(self, delegate: Any, loaded: dict[str, Any] | None = None) -> None:
        """While `loaded` is not None, it keeps each config that was read."""
        self.delegate, self.loaded = delegate, loaded

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Each composition works on a copy, but only to replace its list of sources, so a shallow one will do."""
        return type(self)(copy.copy(self.delegate), self.loaded)

    def load_config(self, config_path: str) -> Any:
        loaded = {} if self.loaded is None else self.loaded
        key = repr([config_path.removesuffix(".yaml"), self.get_sources()])  # hydra.searchpath adds sources.
        if key not in loaded:
            self._check(config_path)
            loaded[key] = self.delegate.load_config(config_path=config_path)
        return loaded[key]

    def _check(self, config_path: str) -> None:
        source = next((source for source in self.get_sources() if source.is_config(config_path)), None)
        if source and source.scheme() in ("file", "pkg"):
            folder = Path(source.path) if source.scheme() == "file" else resources.files(source.path)
            file = folder / f"{config_path.removesuffix('.yaml')}.yaml"
            if file.is_file():
                check_aliases(file.read_text(encoding="utf-8"), str(file))
