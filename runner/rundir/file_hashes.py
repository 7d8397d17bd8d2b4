"""Hashes of data files and folders. Those of large data are cached."""

import contextlib
import errno
import hashlib
import logging
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from runner.errors import RunError, UsageError
from runner.rundir.json_files import AnyPath, read_json, write_json
from runner.rundir.lock import LOCK_FILE
from runner.user_code.cache import cache_path

log = logging.getLogger(__name__)

MANY_FILES = 1000
"""A folder of more files than this gets a single hash instead of one per file."""
MANY_BYTES = 64 * 2**20
"""The hash of data above either limit is cached on disk, so that a later start need not read the data."""
MIN_CACHE_AGE_SECONDS = 2.0
"""A file younger than this could change again without its timestamps changing, so its hash is not cached."""

FindParts: TypeAlias = Callable[[str], tuple[Path, list[str], Any] | None]
"""For a path that stands for several files, their folder and their paths from it."""

_IGNORED_NAMES = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
_memory_cache: dict[str, Any] = {}


def fingerprint_data(paths: Iterable[AnyPath], find_parts: FindParts | None = None) -> dict[str, Any]:
    """By path as the config gives it: a file's hash, a folder's hashes by relative path, or None if it is missing."""
    try:
        return {os.path.normpath(path): _fingerprint(os.path.expanduser(path), find_parts) for path in paths}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or 'the data'}: {error.strerror}.") from error


def fingerprint_files(paths: Sequence[str]) -> str:
    """One hash for these files, wherever they lie. Those that are missing are left out."""
    files = {}
    for path in paths:
        with contextlib.suppress(OSError):
            files[path] = os.stat(path)
    try:
        return single_hash(_hash_files("", files, cache_path("files-", paths[0]))) if files else single_hash({})
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _fingerprint(path: str, find_parts: FindParts | None) -> Any:
    if find_parts and (parts := find_parts(path)):
        root, names, _ = parts
        files = {name: os.stat(root / name) for name in sorted(names)}
        return _hash_files(str(root), files, cache_path("parts-", path)) if files else None
    is_folder = os.path.isdir(path)
    if not is_folder and not os.path.isfile(path):
        return None  # A pipe counts as missing too, because hashing it would consume it.
    if not is_folder:
        return _hash_files(path, {"": os.stat(path)}, cache_path("", path))
    return _hash_files(path, {name: status for name, status in walk(path) if status}, cache_path("", path))


def _hash_files(root: str, files: Mapping[str, os.stat_result], cache_file: Path) -> Any:
    """The hashes of files by their paths from `root`; or a single hash, for many files or for `root` itself ("")."""
    # A cached hash is valid while these stay the same. They include ctime because, unlike mtime, it cannot be set back.
    stamps = [(name, info.st_size, info.st_mtime_ns, info.st_ctime_ns) for name, info in files.items()]
    stamp, size = _hash(ascii(stamps).encode()), sum(info.st_size for info in files.values())
    large = size > MANY_BYTES or len(files) > MANY_FILES
    for cached in (_memory_cache.get(cache_file.name), read_json(cache_file) if large else None):
        if cached and cached.get("stamp") == stamp:
            return cached.get("value")
    cacheable = are_old_enough_to_cache(files.values())
    if size > 16 * MANY_BYTES or len(files) > 50 * MANY_FILES:
        log.info("Reading %s (%.1f GB) once, to tell later whether it has changed.", root or "the images", size / 1e9)
    value: Any = _hash_file(root) if "" in files else {name: _hash_file(os.path.join(root, name)) for name in files}
    if len(files) > MANY_FILES:
        value = single_hash(value)
    if cacheable:
        _memory_cache[cache_file.name] = {"stamp": stamp, "value": value}
        if large:
            write_cache(cache_file, _memory_cache[cache_file.name])
    return value


def are_old_enough_to_cache(files: Iterable[os.stat_result]) -> bool:
    """Whether the files are old enough that another write would give them other times."""
    return all(abs(time.time() - info.st_ctime) >= MIN_CACHE_AGE_SECONDS for info in files)


def write_cache(path: Path, content: dict[str, Any]) -> None:
    with contextlib.suppress(OSError, RunError):  # Without the cache, the next start is only slower.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, content)


def single_hash(fingerprint: str | Mapping[str, str]) -> str:
    if isinstance(fingerprint, str):
        return fingerprint
    return _hash(os.fsencode("\0".join(f"{name}\0{digest}" for name, digest in fingerprint.items())))


def single_hashes(data: Mapping[str, Any]) -> dict[str, str]:
    """One hash for each path in what `fingerprint_data` gives. Those that were missing are left out."""
    return {path: single_hash(value) for path, value in data.items() if value is not None}


def walk(
    folder: str, prefix: str = "", ancestors: frozenset[str] = frozenset()
) -> Iterator[tuple[str, os.stat_result | None]]:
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
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            yield prefix + name, None  # A link that leads to no file.
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from walk(path, f"{prefix}{name}/", ancestors | {real})
        elif stat.S_ISREG(status.st_mode):
            yield prefix + name, status


def _hash_file(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
