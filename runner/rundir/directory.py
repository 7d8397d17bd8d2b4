"""A run's directory: the paths in it, its config and result files, and restarting or discarding it."""

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from runner import atomic
from runner.checkpoint_names import checkpoints_among
from runner.errors import UsageError, explain_write_errors
from runner.overrides import escape_interpolation, unescape_interpolation
from runner.rundir.identity import hashed_config
from runner.rundir.json_files import AnyPath, is_json_of, read_json, undo_json, write_json
from runner.rundir.launcher_restarts import current_launch, is_launcher_restart
from runner.rundir.lock import LOCK_FILE, RunLock

log = logging.getLogger(__name__)

NEWEST_RUN_FORMAT = 4
"""The newest format of a run's result.json and model.json, and of an export.

Each has the lowest that holds it: 2 if frozen tensors are stored apart, 4 for the schemas that `Schema.format` names,
and otherwise 1. Format 3, for sharded checkpoints, appears only in their manifests.
"""
ID_PATTERN = "[0-9a-f]{12}"
RUN_NAME = re.compile(rf"[^.].*-{ID_PATTERN}")
OLD_RUN_SUFFIX = re.compile(r"\.old-\d+$")
"""How the name of a directory ends once `restart` has moved it."""
_FORMAT_2 = {"format": 2, "frozen": "once"}


def _subpath(name: str) -> Any:
    return property(lambda self: self.path / name)


class RunDirectory:
    checkpoints: Path = _subpath("checkpoints")
    weights: Path = _subpath("weights")
    frozen: Path = _subpath("frozen")
    tensorboard: Path = _subpath("tensorboard")
    metrics: Path = _subpath("metrics.jsonl")
    log: Path = _subpath("run.log")
    model: Path = _subpath("model.json")
    config: Path = _subpath("config.yaml")
    result: Path = _subpath("result.json")
    provenance: Path = _subpath("provenance.json")
    fingerprints: Path = _subpath("fingerprints.json")
    code: Path = _subpath("code")
    image_list: Path = _subpath(".images.json")
    _config_json: Path = _subpath(".config.json")
    _launch_file: Path = _subpath(".launch.json")

    def __init__(self, path: AnyPath) -> None:
        self.path = Path(path)
        self._model_format = 1

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    @classmethod
    def find(cls, root: AnyPath, name: object, id: str) -> Self:
        """The directory of the run with this id, whatever name it was given, or else where it will be."""
        try:
            names = sorted(entry for entry in os.listdir(root) if entry.endswith(f"-{id}") and entry[0] != ".")
        except OSError:
            names = []  # Whatever is wrong with the root is reported by the first write.
        label = re.sub(r"[^\w.-]+", "_", str(name or ""))[:48].strip("._-") or "run"
        names.sort(key=lambda entry: entry != f"{label}-{id}")  # Any other may be a copy that the user keeps.
        found = (path for entry in names if (path := Path(root, entry)).is_dir())
        return cls(next(found, Path(root, f"{label}-{id}")))

    @property
    def id(self) -> str:
        """The id of a directory that `find` gave."""
        return self.path.name.rpartition("-")[2]

    @property
    def format(self) -> int:
        """1, or 2 if frozen tensors are stored apart. Release 1 then refuses the run, whose weights/ lack them."""
        return 2 if any(self.frozen.glob("[0-9a-f]" * 64 + ".safetensors")) else 1

    def code_until(self, step: int) -> Path:
        """The copy of the code that trained the run until it was resumed, at this step, across a change."""
        return self.path / f"code-until-{step}"

    def write_description(self, description: Mapping[str, Any]) -> None:
        """Write model.json. It is marked with the run's format, since release 1 checks no other file of a model."""
        write_json(self.model, {**description, **(_FORMAT_2 if self.format > description["format"] else {})})
        self._model_format = self.format

    def read_description(self) -> dict[str, Any] | None:
        """What `write_description` was given, or None if model.json is absent or damaged."""
        stored = read_json(self.model)
        if stored and _FORMAT_2.items() <= stored.items():
            return {key: value for key, value in stored.items() if key != "frozen"} | {"format": 1}
        return stored

    def update_format(self) -> None:
        """Write model.json again if frozen/ has come or gone since it was written."""
        if self._model_format != self.format and (description := self.read_description()):
            self.write_description(description)

    def checkpoints_with_steps(self) -> list[tuple[int, Path]]:
        """Oldest first. A step appears twice if the user has copied its checkpoint."""
        return checkpoints_among(self.checkpoints.glob("step-*"))

    def checkpoints_newest_first(self) -> list[Path]:
        return [path for _, path in reversed(self.checkpoints_with_steps())]

    def event_sizes(self) -> dict[str, int]:
        """By name, the size of each of TensorBoard's files. A hidden one is what a killed write has left."""
        with contextlib.suppress(OSError), os.scandir(self.tensorboard) as files:
            return {file.name: file.stat().st_size for file in files if "tfevents" in file.name and file.name[0] != "."}
        return {}

    def has_checkpoint(self) -> bool:
        return bool(self.checkpoints_with_steps())

    def has_weights(self) -> bool:
        return any(self.weights.glob("*.safetensors"))

    def has_saved(self) -> bool:
        """Weights count too, since the checkpoints may have been deleted to save space."""
        return self.has_checkpoint() or self.has_weights()

    def has_trained(self) -> bool:
        """Whether there is work here that a new start would lose or a rerun would report."""
        return self.has_saved() or is_final(self.read_result() or {})

    def write_config(self, config: Mapping[str, Any]) -> None:
        with explain_write_errors(self.config):
            atomic.write_text(self.config, stored_config_yaml(config))
            atomic.write_text(self._config_json, json.dumps(config, default=str))

    def read_config(self) -> dict[str, Any]:
        import yaml  # `list` starts sooner without it.

        try:
            stored = yaml.load(self.config.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            config = _map_strings(stored, unescape_interpolation)
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            reason = getattr(error, "strerror", None) or " ".join(str(error).split())
            raise UsageError(f"Cannot read {self.config}: {reason}. Is {self} a run's directory?") from error
        if not isinstance(config, dict):
            raise UsageError(f"{self.config} does not hold a config. Is {self} a run's directory?")
        return config

    def read_config_fast(self) -> dict[str, Any] | None:
        """The config for comparing many runs, from a JSON copy that is far quicker to read. None if there is none.

        All of its keys are text, so it may not give the run's id.
        """
        try:
            return read_json(self._config_json) or json.loads(json.dumps(self.read_config(), default=str))
        except (UsageError, TypeError):
            return None

    def config_copies(self) -> Iterator[dict[str, Any]]:
        """The copies of the run's config that can be read: first the quick one, and then config.yaml."""
        if config := self.read_config_fast():
            yield config
        with contextlib.suppress(UsageError):
            yield self.read_config()

    def read_any_config(self) -> dict[str, Any]:
        """config.yaml, or its JSON copy if that is damaged. It is empty if both are lost."""
        try:
            return self.correct_by_json_copy(self.read_config())
        except UsageError:
            return read_json(self._config_json) or {}

    def correct_by_json_copy(self, config: dict[str, Any]) -> dict[str, Any]:
        """YAML that has been cut short or edited may still parse, so the copy decides if their hashed keys differ."""
        copy = read_json(self._config_json)
        if not copy or is_json_of(hashed_config(copy), hashed_config(config)):
            return config
        return dict(undo_json(copy, config))

    def read_result(self) -> dict[str, Any] | None:
        """None if result.json is absent or damaged."""
        result = read_json(self.result)
        return result if result and isinstance(result.get("status"), str) else None

    def write_result(self, result: Mapping[str, Any]) -> None:
        write_json(self.result, result)

    def prepare_restart(self) -> Path | None:
        """Move the run aside and return where to, unless a launcher restarted this job. Call it before locking."""
        launch, aside = current_launch(), None
        with RunLock(self) as lock, explain_write_errors(self):
            if is_launcher_restart(read_json(self._launch_file) or {}, launch):
                log.info("run.resume=restart: the launcher has restarted this job, so it goes on where it was.")
            elif not lock.fresh:
                aside = self.move_aside()
                log.info("run.resume=restart: moved the old run to %s.", aside)
            self.path.mkdir(exist_ok=True)
            write_json(self._launch_file, launch)
        return aside

    def move_aside(self, *, keep_lock: bool = False) -> Path:
        """Give the run a name that ends in `.old-N`. With `keep_lock`, an empty directory stays, and stays locked."""
        names = (self.path.with_name(f"{self.path.name}.old-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        with explain_write_errors(self):
            if keep_lock or not atomic.try_rename(self.path, aside):
                self._move_contents(aside)
            # TensorBoard reads every file, in any folder, that has "tfevents" in its name.
            for events in list(RunDirectory(aside).tensorboard.rglob("*tfevents*")):
                events.rename(events.with_name(events.name.replace("tfevents", "old-events")))
        return aside

    def discard(self, lock: RunLock) -> bool:
        """Remove the directory and release `lock`, if it was new when locked and has no training output yet."""
        has_files = any(self.checkpoints.glob("*")) or any(self.weights.glob("*"))
        if not lock.fresh or has_files or (self.metrics.exists() and self.metrics.stat().st_size):
            return False
        discarded = self.path.with_name(f".discarded-{uuid.uuid4().hex}")
        try:
            # Rename before deleting, so that a process that starts now finds all of the directory or none of it.
            if not (renamed := atomic.try_rename(self.path, discarded)):
                self._move_contents(discarded)
                lock.path.unlink()
        except OSError:
            return False  # The mistake that led here matters more to the user than a leftover directory.
        lock.release()  # NFS cannot remove a directory that holds an open file.
        shutil.rmtree(discarded, ignore_errors=True)
        if not renamed:
            with contextlib.suppress(OSError):  # Another process may have started in it.
                self.path.rmdir()
        return True

    def _move_contents(self, target: Path) -> None:
        """Move all but the lock, on a mount that cannot rename the directory.

        The result and the checkpoints go first, so that what a crash leaves behind never passes for a finished run.
        """
        target.mkdir()
        for path in sorted(self.path.iterdir(), key=lambda path: (path != self.result, path != self.checkpoints)):
            if path.name != LOCK_FILE:
                atomic.move(path, target / path.name)


def is_final(result: Mapping[str, Any]) -> bool:
    """Whether the run has finished or diverged, so that a rerun only reports this result."""
    return result.get("status") == "finished" or result.get("reason") == "diverged"


def same_command(resume: str) -> str:
    """The words for the command that continues a run, which under `restart` is not the one that was typed."""
    return "the same command" + " without run.resume=restart" * (resume == "restart")


def config_yaml(config: Mapping[str, Any]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        def represent_data(self, data: Any) -> yaml.Node:
            # PyYAML leaves strings such as 1e3 unquoted, which OmegaConf would read back as numbers.
            if isinstance(data, str) and not re.fullmatch(r"[A-Za-z_/][\w./ -]*", data):
                return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
            return super().represent_data(data)

    return yaml.dump(_map_strings(config, str), Dumper=Dumper, sort_keys=False, allow_unicode=True, width=10**6)


def stored_config_yaml(config: Mapping[str, Any]) -> str:
    return config_yaml(_map_strings(config, escape_interpolation))


def _map_strings(node: Any, transform: Callable[[str], str]) -> Any:
    if isinstance(node, Mapping):
        return {key: _map_strings(value, transform) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_map_strings(item, transform) for item in node]
    return transform(os.fspath(node)) if isinstance(node, str | os.PathLike) else node


def owning_run(source: Path) -> Path:
    """The run that a checkpoint or a weights file lies in, or else the source itself."""
    return source.parent.parent if source.parent.name in ("checkpoints", "weights") else source
