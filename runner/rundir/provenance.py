"""provenance.json: the command, host, library versions and git state of each attempt (start or resume) of a run."""

import functools
import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from runner.errors import explain_write_errors
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import AnyPath, read_json, write_json

log = logging.getLogger(__name__)

_LIBRARIES = ("runner", "torch", "numpy", "hydra-core", "pyarrow")


def record_attempt(directory: AnyPath, details: Mapping[str, Any]) -> None:
    path, attempts = RunDirectory(directory).provenance, read_attempts(directory)
    if not attempts and path.exists():
        with explain_write_errors(path):
            aside = path.replace(path.with_suffix(".damaged"))
        log.warning("%s cannot be read. It is kept as %s, and a new one is begun.", path, aside.name)
    system = os.uname()
    attempt = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(sys.orig_argv),
        "host": system.nodename,
        "platform": f"{system.sysname} {system.release} {system.machine}",
        "versions": versions(),
        "git": _git_state(os.getcwd()),
    }
    write_json(path, {"attempts": [*attempts, attempt | dict(details)]})


def read_attempts(directory: AnyPath) -> list[dict[str, Any]]:
    """Oldest first; none if the file is absent or damaged."""
    return attempts_in(read_json(RunDirectory(directory).provenance) or {})


def attempts_in(provenance: Mapping[str, Any]) -> list[dict[str, Any]]:
    attempts = provenance.get("attempts")
    return [attempt for attempt in attempts if isinstance(attempt, dict)] if isinstance(attempts, list) else []


def last_recorded(attempts: Sequence[Mapping[str, Any]], key: str) -> Any:
    """The value of a key that only some attempts record, such as those that began the run. None if none has it."""
    return next((attempt[key] for attempt in reversed(attempts) if key in attempt), None)


@functools.cache
def versions() -> dict[str, str | None]:
    from importlib import metadata

    found: dict[str, str | None] = {"python": sys.version.split()[0]}
    for name in _LIBRARIES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found


@functools.cache
def _git_state(folder: str) -> dict[str, Any] | None:
    """None outside a repository, without git, or where git is too slow to wait for."""
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        output = subprocess.run(
            status, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=2, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = output.stdout.decode(errors="replace").splitlines()
    headers = dict(line[2:].partition(" ")[::2] for line in lines if line.startswith("# "))
    dirty = any(not line.startswith("# ") for line in lines)
    return {"commit": headers.get("branch.oid"), "branch": headers.get("branch.head"), "dirty": dirty}
