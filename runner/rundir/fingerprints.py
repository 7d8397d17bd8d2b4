"""Hashes of a run's data and of the user's code, and the check that they have not changed when it resumes."""

import contextlib
import hashlib
import logging
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.errors import RunError, UsageError
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import AnyPath, read_json, write_json
from runner.rundir.lock import LOCK_FILE
from runner.rundir.user_code import user_sources

log = logging.getLogger(__name__)

MANY_FILES = 1000
"""A folder of more files than this gets a single hash instead of one per file."""
MANY_BYTES = 64 * 2**20
"""The hash of data above either limit is cached on disk, so that a later start need not read the data."""
MIN_CACHE_AGE_SECONDS = 2.0
"""A file younger than this could change again without its timestamps changing, so its hash is not cached."""

_IGNORED_NAMES = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
_memory_cache: dict[str, Any] = {}


def fingerprint_data(paths: Iterable[AnyPath]) -> dict[str, Any]:
    """By path as the config gives it: a file's hash, a folder's hashes by relative path, or None if it is missing."""
    try:
        return {os.path.normpath(path): _fingerprint(os.path.expanduser(path)) for path in paths}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or 'the data'}: {error.strerror}.") from error


def fingerprint_code(names: Iterable[str]) -> dict[str, str]:
    """A hash for each of the user's source files that these dotted names lead to. Line endings do not count."""
    return {label: _hash(file.read_bytes().replace(b"\r\n", b"\n")) for label, file in user_sources(names).items()}


def check_fingerprints(
    directory: AnyPath, data: Mapping[str, Any], code: Mapping[str, str], *, finished: bool, force: bool
) -> None:
    """Refuse a run whose data or code has changed in a way that matters; otherwise store the new fingerprints."""
    run = RunDirectory(directory)
    stored = read_json(run.fingerprints) or {}
    old_data, old_code = stored.get("data"), stored.get("code")
    if not finished and not run.has_checkpoint():
        pass  # Training starts from scratch, so the old data and code do not matter.
    elif not isinstance(old_data, dict) or not isinstance(old_code, dict):
        log.warning("%s is missing or damaged, so changes to the data or code cannot be seen.", run.fingerprints)
    else:
        # A path that was missing at first is one that the run's own dataset went on to download.
        old_data = {path: value for path, value in old_data.items() if value is not None}
        new_data = {path: data[path] for path in old_data if path in data}
        _check_unchanged(run, "data", old_data, new_data, finished, force)
        _check_unchanged(run, "code", old_code, code, finished, force)
        data = old_data | {path: value for path, value in data.items() if value is not None}
        code = old_code if finished and not force else code
    if stored != {"data": data, "code": code} and run.path.is_dir():
        # A finished run prints its result even from a directory that is read-only.
        with contextlib.suppress(RunError) if finished else contextlib.nullcontext():
            write_json(run.fingerprints, {"data": data, "code": code})


def _check_unchanged(
    run: RunDirectory, kind: str, old: Mapping[str, Any], new: Mapping[str, Any], finished: bool, force: bool
) -> None:
    """If the data or the code (`kind`) has changed, warn when the run may go on, and raise when it may not."""
    changes = list(_describe_changes(old, new))
    if not changes:
        return
    more = f" and {len(changes) - 5} more" if len(changes) > 5 else ""
    message = f"The {kind} of {run} is not what it was: {', '.join(changes[:5])}{more}."
    restart = "run.resume=restart moves the run aside and trains afresh"
    only_deleted = all(new.get(path) in (None, old.get(path)) for path in {*old, *new})
    if force:
        log.warning("%s Going on, because of run.resume=force.", message)
    elif finished and only_deleted:
        log.warning("%s The result is from when it was there.", message)
    elif kind == "code" and not finished:
        log.warning("%s Resuming with the new code, as run.resume=force would; %s.", message, restart)
    else:
        keep = "keeps the result" if finished else "resumes"
        raise UsageError(f"{message} Undo the change, or choose: run.resume=force {keep} all the same; {restart}.")


def _describe_changes(old: Mapping[str, Any], new: Mapping[str, Any], folder: str = "") -> Iterator[str]:
    for name in sorted({*old, *new}):
        path, before, now = os.path.join(folder, name), old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from _describe_changes(before, now, path)
        elif before != now:
            yield f"{path} {'is gone' if now is None else 'is new' if before is None else 'has changed'}"


def _fingerprint(path: str) -> Any:
    is_folder = os.path.isdir(path)
    if not is_folder and not os.path.isfile(path):
        return None  # A pipe counts as missing too, because hashing it would consume it.
    files = dict(_walk(path, "", frozenset())) if is_folder else {"": os.stat(path)}
    # A cached hash is valid while these stay the same. They include ctime because, unlike mtime, it cannot be set back.
    stamps = [(name, info.st_size, info.st_mtime_ns, info.st_ctime_ns) for name, info in files.items()]
    cache_key, stamp = _hash(os.fsencode(os.path.realpath(path))), _hash(ascii(stamps).encode())
    size = sum(info.st_size for info in files.values())
    large = size > MANY_BYTES or len(files) > MANY_FILES
    cache_file = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "runner", f"{cache_key}.json")
    for cached in (_memory_cache.get(cache_key), read_json(cache_file) if large else None):
        if cached and cached.get("stamp") == stamp:
            return cached.get("value")
    cacheable = all(abs(time.time() - info.st_ctime) >= MIN_CACHE_AGE_SECONDS for info in files.values())
    if size > 16 * MANY_BYTES or len(files) > 50 * MANY_FILES:
        log.info("Reading %s (%.1f GB) once, to tell later whether it has changed.", path, size / 1e9)
    value: Any = {name: _hash_file(os.path.join(path, name)) for name in files} if is_folder else _hash_file(path)
    if len(files) > MANY_FILES:
        value = _hash(os.fsencode("\0".join(f"{name}\0{digest}" for name, digest in value.items())))
    if cacheable:
        _memory_cache[cache_key] = {"stamp": stamp, "value": value}
        if large:
            with contextlib.suppress(OSError, RunError):  # Without the cache, the next start is only slower.
                cache_file.parent.mkdir(parents=True, exist_ok=True)
                write_json(cache_file, _memory_cache[cache_key])
    return value


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[tuple[str, os.stat_result]]:
    """The files below a folder, in a fixed order. Symlinks are followed, except those that form a cycle."""
    real = os.path.realpath(folder)
    if real in ancestors or (prefix and os.path.exists(os.path.join(folder, LOCK_FILE))):
        return  # Run directories that lie among the data are not data.
    for name in sorted(os.listdir(folder)):
        if name.startswith(".") or name in _IGNORED_NAMES:
            continue
        path = os.path.join(folder, name)
        try:
            status = os.stat(path)
        except FileNotFoundError:
            continue  # A link to nothing.
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(path, f"{prefix}{name}/", ancestors | {real})
        elif stat.S_ISREG(status.st_mode):
            yield prefix + name, status


def _hash_file(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
