"""Composes a config with Hydra and validates it into a `Job`."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from runner import output_dir
from runner.cli import hydra_compat
from runner.cli.interpolations import check_interpolations, referenced_words, with_placeholders, without_runtime_paths
from runner.cli.own_keys import check_own_keys, warn_of_own_overrides
from runner.cli.shorthands import ShorthandLoader
from runner.config import NEEDS_PACKAGE_LINE, Job
from runner.datasets.options import FOLD_KEYS
from runner.errors import UsageError, suggest
from runner.imports import add_cwd_to_path
from runner.overrides import override_key
from runner.rundir.directory import RunDirectory
from runner.rundir.identity import flatten

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[1]
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_HYDRA_RUN_DIR = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"
_NO_RUN_DIR = ("hydra.run.dir=.", "hydra.job.chdir=false")
_OWN_DIRECTORY = "a run's directory follows from its config. To move all runs, set run.root."

QUIET_HYDRA = (
    # Hydra would write its own files and logs before a run is locked. As overrides, these hold for any primary config.
    "hydra/help=runner",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.output_subdir=null",
    *_NO_RUN_DIR,
    "hydra.sweep.dir=${run.root}/.sweeps",
    "hydra.sweep.subdir=.",
)

_LAUNCHERS: dict[str, tuple[str, dict[str, int]]] = {
    # The extra that installs each launcher, and our defaults for it. Runs resume, so a time limit must not fail them.
    "joblib": ("joblib", {}),
    "submitit_local": ("slurm", {"timeout_min": 60 * 24 * 365}),
    "submitit_slurm": ("slurm", {"max_num_timeout": 100, "array_parallelism": 16}),
}


class Composer:
    """Finds configs in `folders`, then in ./conf, then among the built-in ones, and leaves Hydra's globals alone."""

    def __init__(self, folders: Sequence[str] = (), config_name: str = "config", sweep_advice: str = "") -> None:
        """`sweep_advice` says what to do about an override with several values, if not to add --multirun."""
        add_cwd_to_path()
        hydra_compat.set_version_base()
        hydra_compat.skip_unused_interpolation_maps()
        path = create_config_search_path(f"file://{BUILT_IN}")
        for name, (_, defaults) in _LAUNCHERS.items():
            # A YAML file cannot shadow a plugin's config, so our defaults are merged into Hydra's config store.
            if stored := ConfigStore.instance().repo["hydra"]["launcher"].get(f"{name}.yaml"):
                stored.node.merge_with(defaults)
        for folder in folders:
            if not os.path.isdir(folder):
                raise UsageError(f"There is no config directory {folder}.")
            run = RunDirectory(folder)
            if config_name in ("config", "config.yaml") and run.provenance.exists() and not run.config.exists():
                # Hydra would go on to the next folder, and train its default job in this run's place.
                raise UsageError(f"{run} has lost its config.yaml. Give the overrides in its provenance.json instead.")
        for found in map(Path, [*folders, "conf"]):
            if found.is_dir() and found.resolve() != BUILT_IN:
                path.prepend("user", f"file://{found.resolve()}", anchor=SearchPathQuery(provider="main"))
        self.loader = ShorthandLoader(config_search_path=path)
        self.hydra = Hydra(task_name="runner", config_loader=self.loader)
        self.config_name = config_name
        self._sweep_advice = sweep_advice or "To sweep over them, add --multirun."
        self._noted_run_dir = False

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """The config with its `hydra` node."""
        for override in overrides:
            key, value = override_key(override), override.partition("=")[2].strip().lower()
            if key == "hydra.run.dir" or (key == "hydra.job.chdir" and value not in ("false", "null")):
                raise UsageError(f"{key}: {_OWN_DIRECTORY}")
        quiet = [override for override in QUIET_HYDRA if override not in _NO_RUN_DIR]
        with self.translating_errors(overrides):
            config = self.hydra.compose_config(self.config_name, [*quiet, *overrides], mode)
        self._overrule_run_dir(config)
        return config

    def _overrule_run_dir(self, config: DictConfig) -> None:
        """Apply `_NO_RUN_DIR` after composing, so that what the user's files ask for can be seen."""
        hydra = config.hydra
        has_own_dir = _to_dict(hydra.run, resolve=False)["dir"] not in (_HYDRA_RUN_DIR, ".")
        key = "hydra.run.dir" if has_own_dir else "hydra.job.chdir" if hydra.job.chdir else None
        if key and not self._noted_run_dir:
            self._noted_run_dir = True
            log.info("%s has no effect: %s", key, _OWN_DIRECTORY)
        hydra.run.dir, hydra.job.chdir = ".", False
        hydra.overrides.hydra.extend(_NO_RUN_DIR)  # A launcher composes each trial again with these.

    def job(self, overrides: Sequence[str]) -> Job:
        return as_job(self.compose(overrides))

    @contextlib.contextmanager
    def translating_errors(self, overrides: Sequence[str]) -> Iterator[None]:
        """Re-raise Hydra's, OmegaConf's and YAML's exceptions as a `UsageError` with a short message."""
        try:
            yield
        except (UsageError, BrokenPipeError):
            raise
        except RecursionError as error:
            raise UsageError("The config is nested too deeply, or holds itself. The limit is 64 levels.") from error
        except MissingConfigException as error:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            if not group:
                raise UsageError(str(error).partition("\n")[0]) from error
            if group == "hydra/launcher" and option in _LAUNCHERS:
                extra = _LAUNCHERS[option][0]
                advice = f"Install runner's '{extra}' extra: in its checkout, pip install '.[{extra}]'"
                raise UsageError(f"{group}={option} needs a plugin. {advice}") from error
            options = self.hydra.config_loader.get_group_options(group)
            raise UsageError(f"{group}: there is no option {option!r}. {suggest(option, options)}") from error
        except HydraException as error:
            if found := re.match(r"[^@]+@([\w/]+)\.", hydra_compat.missing_group(error)):
                raise UsageError(f"{found[1]}: {NEEDS_PACKAGE_LINE}") from error
            if found := re.match(r"Could not override '([^']+)'", str(error)):
                raise UsageError(self._unknown_key(found[1], overrides)) from error
            if found := re.match(r"(?:Ambiguous value for argument|Sweep parameters) '(.*)'", str(error)):
                one_value = "A list is written key=[a,b], and text with a comma 'key=\"a,b\"'."
                raise UsageError(f"{found[1]} gives several values. {self._sweep_advice} {one_value}") from error
            if override := getattr(error, "override", None):
                advice = "An override is key=value; put odd text in quotes: 'key=\"a (b)\"'."
                if os.path.exists(override):
                    advice = "It is a path, and an override is key=value. If a pattern has matched several, name one."
                raise UsageError(f"Hydra cannot read {override!r}. {advice}") from error
            lines = [line for line in f"{error}\n{error.__cause__ or ''}".splitlines() if not line.startswith("See ")]
            raise UsageError("\n".join(dict.fromkeys(filter(None, lines)))) from error
        except (YAMLError, ValueError, OSError, OmegaConfBaseException) as error:
            raise UsageError(f"The config cannot be read: {' '.join(str(error).split())}") from error

    def _unknown_key(self, key: str, overrides: Sequence[str]) -> str:
        """The message for an override of a key that does not exist, with our best guess at what was meant."""
        groups, group = self.hydra.list_all_config_groups(), key.partition(".")[0]
        if key in groups:
            advice = f"Add the group with +{key}=..."
            with contextlib.suppress(HydraException):
                if self.hydra.compose_config(self.config_name, [], RunMode.RUN).get(key):
                    advice = f"Set the keys under {key}."  # An added option would be merged with those that are there.
            return f"{key}: this config has no such group, as a run's config.yaml has none. {advice}"
        if group == "loss":
            return f"{key}: there is no such key. To give the loss an argument, write +{key}=..."
        choices = [override for override in overrides if override_key(override) in groups and "," not in override]
        if group == "callbacks" and key != group:
            return f"{key}: there is no such key. To add a callback or an argument, write +{key}=..."
        keys: list[str] = []
        with contextlib.suppress(HydraException):
            config = self.hydra.compose_config(self.config_name, choices, RunMode.RUN)
            keys = [*flatten(_to_dict(config, resolve=False)), *FOLD_KEYS]
            keys = [known for known in keys if not known.startswith("hydra.") or key.startswith("hydra")]
        if any(known.startswith(f"{key}.") for known in keys):
            return f"{key}: this mapping has keys that its option does not list. To add them, write +{key}=..."
        parent, _, last = key.rpartition(".")
        candidates = [known for known in keys if known.rpartition(".")[2] == last] or [*keys, *groups]
        if last == "_target_":
            candidates = [known for known in candidates if known.startswith(f"{group}.")] or candidates
        siblings = [known for known in keys if parent and known.rpartition(".")[0] == parent]
        hint = f"Did you mean {candidates[0]!r}?" if len(candidates) == 1 else suggest(key, siblings or candidates)
        with contextlib.suppress(HydraException, YAMLError, ValueError, OSError):  # Any of these files may be broken.
            options = self.loader.get_group_options(group) if group in groups else []
            if owners := [option for option in options if key in flatten({group: self.loader.keys_of(group, option)})]:
                hint = f"It belongs to {' or '.join(f'{group}={option}' for option in owners)}."
        return f"{key}: there is no such key. {hint} To add a key that its option does not list, write +{key}=..."


def _to_dict(config: DictConfig, **options: bool) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, **options))  # type: ignore[arg-type]


def as_job(config: DictConfig) -> Job:
    """Resolve and check a composed config: one with its `hydra` node, or the one that Hydra hands a task."""
    if "hydra" in config:
        HydraConfig.instance().set_config(config)
    hydra = HydraConfig.get()
    unresolved = {key: node for key, node in _to_dict(config, resolve=False).items() if key != "hydra"}
    overrides = _to_dict(cast(DictConfig, hydra.overrides))["task"]
    unresolved = without_runtime_paths(unresolved)
    check_interpolations(unresolved, overrides)
    try:
        raw = _to_dict(OmegaConf.create(unresolved), resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        key = error.full_key
        raise UsageError(f"{key}: this key needs a value. Add {key}=... to the command.") from error
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    raw = with_placeholders(raw)
    choices = {group: option for group, option in hydra.runtime.choices.items() if not group.startswith("hydra/")}
    if _is_stored(hydra):
        warn_of_own_overrides(raw, overrides, referenced_words(unresolved))
    elif not ("experiment" in raw and choices.get("experiment")):  # `Job.parse` refuses that.
        check_own_keys(raw, referenced_words(unresolved))
    job = Job.parse(raw, overrides, choices)
    if output_dir.PLACEHOLDER in job.config.run.root:
        raise UsageError(f"run.root: it cannot depend on {output_dir.PLACEHOLDER}, which is a folder inside it.")
    return replace(job, verbose=_verbose_loggers(hydra.verbose), config_flags=_config_flags(hydra))


def _is_stored(hydra: Any) -> bool:
    """Whether the config is a run's config.yaml, which no longer shows which keys were referred to."""
    return any(RunDirectory(folder).provenance.exists() for folder in _user_folders(hydra))


def _user_folders(hydra: Any) -> list[Path]:
    return [Path(source.path) for source in hydra.runtime.config_sources if source.provider == "user"]


def _config_flags(hydra: Any) -> tuple[str, ...]:
    """Those that make a later command search the same folders, in the same order, for the same primary config."""
    folders = _user_folders(hydra)
    given = folders[:-1] if folders[-1:] == [Path("conf").resolve()] else folders
    flags = dict(zip(["--config-dir", "--config-path"], map(str, reversed(given)), strict=False))
    flags |= {} if hydra.job.config_name == "config" else {"--config-name": hydra.job.config_name}
    search_path = [override for override in hydra.overrides.hydra if override_key(override) == "hydra.searchpath"]
    return (*(word for pair in flags.items() for word in pair), *search_path)


def _verbose_loggers(verbose: Any) -> tuple[str, ...]:
    if isinstance(verbose, bool):
        return ("",) if verbose else ()
    return tuple(map(str, verbose)) if OmegaConf.is_list(verbose) else (str(verbose),)
