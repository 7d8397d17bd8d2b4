"""One tracker for one run: making its logger, and the note of how much it has been sent."""

import contextlib
import fcntl
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runner import imports, output_dir
from runner.errors import RunError, UsageError
from runner.loggers.logger import Logger, RunInfo
from runner.loggers.options import config_key
from runner.loggers.redaction import hide_credentials
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import digest
from runner.rundir.json_files import json_safe, read_json, write_json
from runner.trackers.run_info import NOTES
from runner.trackers.tracker import Position

BUILT_IN = {
    "mlflow": "runner.trackers.mlflow_tracker.MLflowTracker",
    "wandb": "runner.trackers.wandb_tracker.WandbTracker",
}
_ADDRESS_VARIABLES = {
    "mlflow": ["MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"],
    "wandb": ["WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT"],
}


class Busy(Exception):
    """Another process is sending the run to the same place."""


@dataclass(frozen=True)
class Destination:
    directory: RunDirectory
    name: str
    options: dict[str, Any]

    def __str__(self) -> str:
        return str(self.options.get("_target_", self.name))

    def check_installed(self) -> None:
        """This imports nothing. The folder `wandb` that W&B makes would pass for a package, but it has no origin."""
        if "_target_" not in self.options and not getattr(importlib.util.find_spec(self.name), "origin", None):
            raise UsageError(
                f"logger={self.name} needs {self.name}, which is not installed. "
                f"Install runner's '{self.name}' extra: in its checkout, pip install '.[{self.name}]'"
            )

    def check_target(self) -> None:
        """This imports the user's code, if the logger is their own."""
        if "_target_" not in self.options:
            return
        where = config_key(self.name)
        try:
            target = imports.locate(self.options["_target_"], f"{where}._target_")
        except (SyntaxError, ImportError) as error:
            raise UsageError(f"{where}._target_: importing {self} failed: {error}.") from error
        if not (issubclass(target, Logger) if isinstance(target, type) else callable(target)):
            raise UsageError(f"{where}._target_: {self} is not a subclass of runner.Logger.")
        positional = len(self.options.get("_args_", []))
        given = [key for key in self.options if key not in ("_target_", "_args_", "_partial_")]
        given += ["run"] if "run" in list(imports.parameters(target) or ())[positional:] else []
        imports.check_arguments(target, given, where, positional)

    def build(self, run: RunInfo) -> Logger:
        logger: Logger
        if "_target_" not in self.options:
            logger = imports.locate(BUILT_IN[self.name], f"logger={self.name}")(run, **self.options)
            return logger
        with output_dir.set_to(self.directory):
            logger = imports.instantiate(self.options, config_key(self.name), run=run)
        if not isinstance(logger, Logger):
            raise UsageError(f"{config_key(self.name)}._target_: {self} does not give a runner.Logger.")
        return logger

    def read_note(self) -> Position:
        return Position.parse(read_json(self._path(".json")))

    def write_note(self, position: Position) -> None:
        """A built-in tracker does without it, so that a read-only run can be sent."""
        if json_safe(asdict(position)) != asdict(self.read_note()):
            with contextlib.nullcontext() if "_target_" in self.options else contextlib.suppress(RunError):
                write_json(self._path(".json"), asdict(position))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as cleanup:
            try:
                fcntl.flock(cleanup.enter_context(self._path(".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy from None
            except OSError:
                pass  # The directory is read-only, or its file system has no locks.
            yield

    def _path(self, suffix: str) -> Path:
        """Another server or project has a note of its own."""
        variables = [] if "_target_" in self.options else _ADDRESS_VARIABLES[self.name]
        address = [hide_credentials(os.environ.get(name, "")) for name in variables]
        return self.directory.path / NOTES / f"{digest([self.name, self.options, address])}{suffix}"
