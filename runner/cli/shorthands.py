"""Rewrites convenient overrides, such as `model._target_=my.Net`, that Hydra would refuse or merge wrongly."""

import contextlib
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.cli import hydra_compat
from runner.cli.callback_group import load_with_callbacks
from runner.cli.config_files import ConfigFiles
from runner.cli.debug_group import load_with_debug_key
from runner.cli.pickle_cache import PickleCache, try_pickle
from runner.datasets.options import FOLD_KEYS
from runner.errors import UsageError
from runner.overrides import as_override, override_key

_DEFAULT_OPTIONS = {"model": "mlp", "task": "supervised", "optimizer": "adamw"}
"""The default option of each config group that also has a `custom` option for a user's own `_target_`."""

_NO_EXPERIMENT = "experiment=null"
_MERGED = PickleCache()
_RESOLVER_CALL = re.compile(rb"\$\{\s*(?!(?:now|hydra_\w+|oc\.select)\s*:)[\w.${}-]+\s*:")
"""A call such as `${oc.env:HOME}`, whose value the files do not decide and may be a mapping to merge into."""


@dataclass
class FileCache:
    loaded: PickleCache = field(default_factory=PickleCache)
    merged: PickleCache = field(default_factory=PickleCache)


class ShorthandLoader(ConfigLoaderImpl):
    """A run, a sweep's trials and `--cfg` all pass through this private method. Hydra 1.4 bypasses the public one."""

    _merged: PickleCache | None = None

    @property
    def repository(self) -> Any:
        return self._repository

    @repository.setter
    def repository(self, repository: Any) -> None:
        """Whichever repository is put in, each file is checked before Hydra reads it."""
        self._repository = repository if isinstance(repository, ConfigFiles) else ConfigFiles(repository)

    @contextlib.contextmanager
    def reusing_files(self, cache: FileCache | None = None) -> Iterator[None]:
        """Read each file once, and merge each choice of options once, whatever resolvers they call.

        Blocks that are given the same `cache` see the same version of each file.
        """
        cache = cache or FileCache()
        self._merged, self.repository.loaded = cache.merged, cache.loaded
        try:
            yield
        finally:
            self._merged = self.repository.loaded = None

    def with_files(self, cache: FileCache) -> Self:
        """A copy that always takes the files that `cache` holds from there. It can be sent to another process."""
        loader = copy.copy(self)
        loader.repository = ConfigFiles(self.repository.delegate, cache.loaded, only_files=True)
        return loader

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        """The same files are merged only once in a process. Overrides of values apply to a copy of the result."""
        files = [(entry, repo.load_config(entry.config_path)) for entry in defaults]
        key = try_pickle([(vars(entry), file.header, file.config) for entry, file in files])
        # Merging into an interpolation calls its resolver, and Hydra 1.3 applies a stored schema of a file's name.
        schemas = repo.get_schema_source()
        has_schema = any(not file.is_schema_source and schemas.is_config(entry.config_path) for entry, file in files)
        cache = self._merged if has_schema or _RESOLVER_CALL.search(key or b"") else _MERGED
        if key is None or cache is None:
            return super()._compose_config_from_defaults_list(defaults, repo)
        if (merged := cache.get(key)) is None:
            merged = super()._compose_config_from_defaults_list(defaults, repo)
            OmegaConf.clear_cache(merged)  # It may hold the time that ${now:...} gave.
            merged = cache.put(key, merged)
        return cast(DictConfig, merged)

    def _load_configuration_impl(self, *, overrides: list[str], **options: Any) -> DictConfig:  # type: ignore[override]
        lines = list(map(_normalize, _without_replaced_nulls(overrides)))
        experiments = [line for line in lines if override_key(line) == "experiment"]
        is_deleted = experiments[-1:] == [_NO_EXPERIMENT]
        lines = [line for line in lines if line not in (experiments if is_deleted else [_NO_EXPERIMENT])]
        config = self._compose(lines, options)
        if is_deleted and config.hydra.runtime.choices.get("experiment"):  # The primary config has a default one.
            config = self._compose(["~experiment", *lines], options)
        hydra_overrides = cast(list[str], OmegaConf.to_container(config.hydra.overrides.hydra))
        config.hydra.overrides.task = [line for line in overrides if line not in hydra_overrides]  # As they were typed.
        return config

    def _compose(self, lines: list[str], options: dict[str, Any]) -> DictConfig:
        def load_groups(lines: list[str]) -> DictConfig:
            return load_with_callbacks(self, lines, lambda given: hydra_compat.load_config(self, given, **options))

        def load(lines: list[str]) -> DictConfig:
            return load_with_debug_key(lines, lambda: self.get_group_options("debug"), load_groups)

        is_sweep = options["run_mode"] == RunMode.MULTIRUN
        if is_sweep:
            # A sweep's own config has a swept group's default option, which may lack a key that all its trials have.
            lines = _force_add(lines, [group for group in self.list_groups("") if group != "hydra"])
        if any(override_key(line) == "scheduler.lr._target_" or line == "scheduler=torch" for line in lines):
            lines = _force_add(lines, ["scheduler.lr"])
        lines = _force_add(lines, ["sampler"])  # The config may lack it, and its own check names a wrong key.
        keys = [override_key(line) for line in lines]
        if loss_arguments := [line for line, key in zip(lines, keys, strict=True) if key.startswith("loss.")]:
            # Hydra would replace a loss's bare name by the mapping of its arguments.
            rest = [line for line in lines if line not in loss_arguments]
            if isinstance(name := load(_force_add(rest, list(_DEFAULT_OPTIONS))).get("loss"), str):
                lines = [*rest, as_override("loss", {"loss_fn": name}), *loss_arguments]
        targeted = [group for group in _DEFAULT_OPTIONS if f"{group}._target_" in keys]
        try:
            config = load(_force_add(lines, targeted))
        except ConfigCompositionException:
            # `+model.dropout=0` clashes with the default option's key, though a file's `_target_` drops that option.
            added = [_force_add([line], list(_DEFAULT_OPTIONS))[0] if line.startswith("+") else line for line in lines]
            config = load(_force_add(added, targeted))
            if not any(self._is_custom(config, group) for group in _DEFAULT_OPTIONS):
                raise
        # A user's own class would reject the default option's keys, so its group is switched to `custom`.
        # A group in which the user deletes keys with `~` is left as it is.
        deleted = {line[1:].partition(".")[0] for line in lines if line.startswith("~")}
        custom = [group for group in _DEFAULT_OPTIONS if group not in deleted and self._is_custom(config, group)]
        if custom or targeted:
            # A sweep's own config has no value for a swept key, to which the learning rate may refer.
            lacks_lr = is_sweep and OmegaConf.select(config, "optimizer.lr", throw_on_resolution_failure=False) is None
            lr = [as_override("optimizer.lr", config.optimizer.lr)] if "optimizer" in custom and not lacks_lr else []
            config = load([*lr, *_force_add(lines, custom), *(f"{group}=custom" for group in custom)])
        return config

    def keys_of(self, group: str, option: str) -> dict[str, Any]:
        """What an option's own file sets in its group."""
        found = self.repository.load_config(f"{group}/{option}.yaml")
        node = OmegaConf.to_container(found.config) if found else None
        node = node.get(group) if found and isinstance(node, dict) and found.header["package"] == "_global_" else node
        return {str(key): value for key, value in node.items()} if isinstance(node, dict) else {}

    def _is_custom(self, config: DictConfig, group: str) -> bool:
        option = _DEFAULT_OPTIONS[group]
        target = OmegaConf.select(config, f"{group}._target_", throw_on_resolution_failure=False)
        is_default = config.hydra.runtime.choices.get(group) == option
        return bool(is_default and target and target != self.keys_of(group, option).get("_target_"))


def _without_replaced_nulls(overrides: list[str]) -> list[str]:
    """`scheduler=null` becomes `~scheduler`, which in Hydra wins even over a later `scheduler=cosine`."""
    kept: list[str] = []
    for line in overrides:
        if re.fullmatch(r"scheduler=[\w./-]+", line):
            kept = [earlier for earlier in kept if earlier != "scheduler=null"]
        kept.append(line)
    return kept


def _normalize(override: str) -> str:
    """Rewrite `group=null` and `+experiment=name` for Hydra."""
    key, value = override_key(override), override.partition("=")[2].strip()
    if key in ("data", "model", "optimizer") and value == "null":
        raise UsageError(f"{key}: a run cannot do without it. `python -m runner --help` lists the options.")
    if key in ("scheduler", "task") and value == "null":
        return f"~{key}"
    if key in ("tags", "notes", *FOLD_KEYS) and not override.startswith("~"):
        return "++" + override.lstrip("+")  # The config may lack these keys.
    if key == "sampler" and value == "null":
        return "sampler=shuffle"
    if key == "experiment":
        return _NO_EXPERIMENT if value == "null" else override.lstrip("+")
    return override


def _force_add(overrides: list[str], groups: list[str]) -> list[str]:
    """Prefix the overrides of these groups' keys with `++`, which sets a key whether or not it exists."""
    prefixes = tuple(f"{group}." for group in groups)
    return [f"++{line.lstrip('+')}" if line.lstrip("+").startswith(prefixes) else line for line in overrides]
