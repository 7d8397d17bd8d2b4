"""Where a run lives, and its config and result."""

import itertools
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from runner import atomic
from runner.errors import UsageError
from runner.rundir.identity import escape, unescape
from runner.rundir.json_files import AnyPath, read_json, write_json, writing
from runner.rundir.lock import RunLock
from runner.rundir.relaunch import current_launch, is_relaunch

log = logging.getLogger(__name__)

RESULT_FORMAT = 1
RUN_NAME = re.compile(r"[^.].*-[0-9a-f]{12}")
SET_ASIDE = re.compile(r"\.old-\d+$")
"""How the name of a directory ends once `restart` has moved it."""


def _inside(name: str) -> Any:
    return property(lambda self: self.path / name)


class RunDirectory:
    checkpoints: Path = _inside("checkpoints")
    weights: Path = _inside("weights")
    tensorboard: Path = _inside("tensorboard")
    metrics: Path = _inside("metrics.jsonl")
    log: Path = _inside("run.log")
    model: Path = _inside("model.json")
    config: Path = _inside("config.yaml")
    result: Path = _inside("result.json")
    provenance: Path = _inside("provenance.json")
    fingerprints: Path = _inside("fingerprints.json")
    _config_copy: Path = _inside(".config.json")
    _launch: Path = _inside(".launch.json")

    def __init__(self, path: AnyPath) -> None:
        self.path = Path(path)

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    @classmethod
    def find(cls, root: AnyPath, name: object, id: str) -> Self:
        """The directory of the run with this id, whatever name it was given, or else where it will be."""
        try:
            names = sorted(each for each in os.listdir(root) if each.endswith(f"-{id}") and not each.startswith("."))
        except OSError:
            names = []  # Whatever is wrong with the root is reported by the first write.
        found = (path for each in names if (path := Path(root, each)).is_dir())
        label = re.sub(r"[^\w.-]+", "_", str(name or ""))[:48].strip("._-") or "run"
        return cls(next(found, Path(root, f"{label}-{id}")))

    def has_checkpoint(self) -> bool:
        return any(self.checkpoints.glob("step-*"))

    def write_config(self, config: Mapping[str, Any]) -> None:
        with writing(self.config):
            atomic.write_text(self.config, config_yaml(_map_text(config, escape)))
            atomic.write_text(self._config_copy, json.dumps(config, default=str))

    def read_config(self) -> dict[str, Any]:
        import yaml

        try:
            config = yaml.load(self.config.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except (OSError, ValueError, yaml.YAMLError) as error:
            reason = getattr(error, "strerror", None) or " ".join(str(error).split())
            raise UsageError(f"Cannot read {self.config}: {reason}. Is {self} a run's directory?") from error
        if not isinstance(config, dict):
            raise UsageError(f"{self.config} does not hold a config. Is {self} a run's directory?")
        return _map_text(config, unescape)

    def skim_config(self) -> dict[str, Any] | None:
        """The config for comparing many runs, from a copy that is far quicker to read. None if there is none."""
        try:
            return read_json(self._config_copy) or json.loads(json.dumps(self.read_config(), default=str))
        except (UsageError, TypeError):
            return None

    def read_result(self) -> dict[str, Any] | None:
        """None if result.json is absent or damaged."""
        result = read_json(self.result)
        return result if result and isinstance(result.get("status"), str) else None

    def write_result(self, result: Mapping[str, Any]) -> None:
        write_json(self.result, result)

    def restart(self) -> Path | None:
        """Move the run aside and return where to, unless this job has done so already. Call it before locking."""
        launch, aside = current_launch(), None
        with RunLock(self) as lock, writing(self):
            if is_relaunch(read_json(self._launch) or {}, launch):
                log.info("run.resume=restart: the launcher has restarted this job, so it goes on where it was.")
            elif not lock.fresh:
                names = (self.path.with_name(f"{self.path.name}.old-{number}") for number in itertools.count(1))
                aside = self.path.rename(next(name for name in names if not os.path.lexists(name)))
                # TensorBoard reads every file, in any folder, that has "tfevents" in its name.
                for events in list(RunDirectory(aside).tensorboard.rglob("*tfevents*")):
                    events.rename(events.with_name(events.name.replace("tfevents", "old-events")))
                log.info("run.resume=restart: moved the old run to %s.", aside)
            self.path.mkdir(exist_ok=True)
            write_json(self._launch, launch)
        return aside

    def discard(self, lock: RunLock) -> bool:
        """Remove the directory and release `lock`, if it was new when locked and still holds no training."""
        stored = any(self.checkpoints.glob("*")) or any(self.weights.glob("*"))
        if not lock.fresh or stored or (self.metrics.exists() and self.metrics.stat().st_size):
            return False
        try:
            # One step, under the lock: a process that starts now finds all of the directory or none of it.
            doomed = self.path.rename(self.path.with_name(f".discarded-{uuid.uuid4().hex}"))
        except OSError:
            return False  # The mistake that led here matters more to the user than a leftover directory.
        lock.release()  # NFS cannot remove a directory that holds an open file.
        shutil.rmtree(doomed, ignore_errors=True)
        return True


def config_yaml(config: Mapping[str, Any]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        def represent_data(self, data: Any) -> yaml.Node:
            # OmegaConf takes more for a number than PyYAML does (1e3), so PyYAML cannot be left to choose.
            if isinstance(data, str) and not re.fullmatch(r"[A-Za-z_/][\w./ -]*", data):
                return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
            return super().represent_data(data)

    return yaml.dump(_map_text(config, str), Dumper=Dumper, sort_keys=False, allow_unicode=True, width=10**6)


def _map_text(node: Any, change: Callable[[str], str]) -> Any:
    if isinstance(node, Mapping):
        return {key: _map_text(value, change) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_map_text(item, change) for item in node]
    return change(os.fspath(node)) if isinstance(node, str | os.PathLike) else node
