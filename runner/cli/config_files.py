"""Hydra's access to config files, with a check of each before it is parsed, and a cache keyed by each file's text."""

import copy
from importlib import resources
from pathlib import Path
from typing import Any, Self

from hydra._internal.config_repository import CachingConfigRepository

from runner.cli.expansion import check_aliases
from runner.cli.pickle_cache import PickleCache

_PARSED = PickleCache()


class ConfigFiles(CachingConfigRepository):
    """Its base class hands every other call to `delegate`."""

    def __init__(self, delegate: Any, loaded: PickleCache | None = None, only_files: bool = False) -> None:
        """While `loaded` is not None, it keeps each config that was read.

        With `only_files` it is not asked for structured configs, whose classes another process may not find by name.
        """
        self.delegate, self.loaded, self.only_files = delegate, loaded, only_files

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Each composition works on a copy, but only to replace its list of sources, so a shallow one will do."""
        files = copy.copy(self)
        files.delegate = copy.copy(self.delegate)
        return files

    def load_config(self, config_path: str) -> Any:
        source = self._source_of(config_path) if self.only_files else None
        if self.loaded is None or (source and source.scheme() == "structured"):
            return self._load(config_path)
        key = repr([config_path.removesuffix(".yaml"), self.get_sources()])  # hydra.searchpath adds sources.
        return self.loaded.get(key) or self.loaded.put(key, self._load(config_path))

    def _load(self, config_path: str) -> Any:
        source = self._source_of(config_path)
        if not source or source.scheme() not in ("file", "pkg"):
            return self.delegate.load_config(config_path=config_path)
        repository: Any = copy.copy(self.delegate)
        repository.sources = [source]
        return _parse(repository, config_path)

    def _source_of(self, config_path: str) -> Any:
        return next((source for source in self.get_sources() if source.is_config(config_path)), None)


def _parse(repository: Any, config_path: str) -> Any:
    """The config in the repository's one source. The file is read each time, so an edit is seen, but parsed once."""
    (source,) = repository.sources
    folder = Path(source.path) if source.scheme() == "file" else resources.files(source.path)
    file = folder / f"{config_path.removesuffix('.yaml')}.yaml"
    if not file.is_file():
        return repository.load_config(config_path)
    text = file.read_text(encoding="utf-8")
    key = (source.provider, source.full_path(), text)
    if parsed := _PARSED.get(key):
        return parsed
    check_aliases(text, str(file))
    parsed = repository.load_config(config_path)
    is_unchanged = file.read_text(encoding="utf-8") == text  # Otherwise Hydra may have parsed another text.
    return _PARSED.put(key, parsed) if is_unchanged else parsed
