"""Reading by URL. What is needed of a run is copied to the user's cache, and is then read as any directory is."""

import contextlib
import fnmatch
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runner import atomic
from runner.checkpoint_names import MANIFEST
from runner.errors import RunError, UsageError, explain_write_errors, suggest
from runner.mirror.address import check_url, split_url
from runner.mirror.download import SUMMARY, Superseded, download, is_log
from runner.mirror.head import LOCAL_PREFIX, Files, checkpoint_steps, step_of
from runner.mirror.remote import RemoteRun, StoredHead
from runner.mirror.store import Store, open_store
from runner.rundir.directory import OLD_RUN_SUFFIX, RUN_NAME
from runner.rundir.fingerprints import digest
from runner.rundir.json_files import AnyPath, read_json, write_json
from runner.rundir.lock import waiting_for_lock
from runner.rundir.trust import mark_as_downloaded
from runner.urls import is_url
from runner.user_code.cache import cache_folder

log = logging.getLogger(__name__)

_RECORD = f"{LOCAL_PREFIX}-files.json"
_MAX_TRIES = 10


@dataclass(frozen=True)
class Need:
    """What a reader wants of a run, besides its small files."""

    name: str
    """That of the folder in the cache. Needs that share one share their downloads."""
    files: Callable[[str], bool]
    steps: Callable[[list[int]], list[int]] = lambda steps: []


def _is_for_a_model(name: str) -> bool:
    return name in ("model.json", "metrics.jsonl") or name.startswith(("code/", "code-until-", "frozen/"))


MANIFESTS = Need("summary", lambda name: name == "model.json" or name.endswith((f"/{MANIFEST}", "/fingerprints.json")))
RECORDS = Need("summary", lambda name: False)
CODE = Need("summary", lambda name: name.startswith("code/"))
CURVES = Need("curves", lambda name: name == "metrics.jsonl" or name.startswith("tensorboard/"))
BEST_WEIGHTS = Need("runs", lambda name: _is_for_a_model(name) or name == "weights/best.safetensors")
LAST_STATE = Need("runs", _is_for_a_model, lambda steps: steps[-1:])


def state_at(step: int | None) -> Need:
    """A step that was not saved is replayed from the checkpoint before it, and may be checked against the next."""

    def around(steps: list[int]) -> list[int]:
        before = [saved for saved in steps if step is not None and saved <= step]
        return [step] if step in steps else [*before[-1:], *steps[len(before) :][:1]]

    return LAST_STATE if step is None else Need("runs", _is_for_a_model, around)


def local_path(source: AnyPath, need: Need, where: str) -> Path:
    """A path as it is, or the copy of what a URL names: a run, a checkpoint or file in one, or a plain object."""
    if not is_url(source):
        return Path(os.path.expanduser(source))
    url = check_url(source, where)
    return open_store(split_url(url)[0]).insisting(where, lambda _: _fetch(url, need, where))


def copy_of(run: RemoteRun, stored: StoredHead, need: Need) -> Path:
    folder = cached_folder(run.url, need)
    with waiting_for_lock(folder.with_name(f".{folder.name}")):
        for _ in range(_MAX_TRIES):
            with contextlib.suppress(Superseded):
                _update(run, stored.head.files, folder, need)
                return folder
            stored = run.read() or stored
    raise RunError(f"{run.url} is replaced faster than it can be downloaded. Try again once the run has paused.")


def cached_folder(url: str, need: Need) -> Path:
    return cache_folder().joinpath("mirrors", need.name, *filter(None, url.replace(":", "", 1).split("/")))


def _fetch(url: str, need: Need, where: str) -> Path:
    bucket, prefix = split_url(url)
    parts = prefix.split("/")
    for depth, name in reversed(list(enumerate(parts))):
        if RUN_NAME.fullmatch(OLD_RUN_SUFFIX.sub("", name)) or "*" in name:
            store, inside = open_store("/".join([bucket, *parts[:depth]])), "/".join(parts[depth + 1 :])
            run = RemoteRun.at(store, _only_match(store, name, where) if "*" in name else name)
            if (stored := run.read()) and stored.head.files:
                return copy_of(run, stored, _with_path(need, inside, stored.head.files, url, where)) / inside
    store = open_store("/".join([bucket, *parts[:-1]]))
    if prefix and (path := _copy_of_object(store, parts[-1], need)):
        return path
    runs = [name for name in store.folders() if RUN_NAME.fullmatch(name)]
    advice = suggest(parts[-1], runs) if runs else f"`python -m runner list {url}` shows any runs below it."
    raise UsageError(f"{where}: {url} is neither a mirrored run nor a file. {advice}")


def _only_match(store: Store, pattern: str, where: str) -> str:
    """A shell cannot expand a pattern in a URL."""
    names = [name for name in fnmatch.filter(store.folders(), pattern) if RUN_NAME.fullmatch(name)]
    if len(names) != 1:
        raise UsageError(f"{where}: {len(names)} runs in {store.url} match {pattern}. {suggest('', names)}")
    return names[0]


def _with_path(need: Need, inside: str, files: Files, url: str, where: str) -> Need:
    def is_inside(name: str) -> bool:
        return f"{name}/".startswith(f"{inside}/")

    if inside and not any(map(is_inside, files)):
        saved = ", ".join(map(str, checkpoint_steps(files))) or "none"
        raise UsageError(f"{where}: the mirror has no {url}. The steps of its checkpoints are: {saved}.")
    if not inside or need is MANIFESTS:
        return need
    return Need(need.name, lambda name: _is_for_a_model(name) or is_inside(name))


def _update(run: RemoteRun, files: Files, folder: Path, need: Need) -> None:
    versions = {name: digest([part.sha256 for part in parts]) for name, parts in files.items()}
    with explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        mark_as_downloaded(folder, run.url)
        known = read_json(folder / _RECORD) or {}
        present = {name: version for name, version in known.items() if versions.get(name) == version}
        write_json(folder / _RECORD, present)
        for path in sorted(folder.rglob("*"), reverse=True):
            name = path.relative_to(folder).as_posix()
            is_updated = name in files and (is_log(name) or name in SUMMARY)  # A reader may be following these.
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
            elif path.is_file() and not (name in present or is_updated or name.startswith(LOCAL_PREFIX)):
                path.unlink()

    def fetch(is_wanted: Callable[[str], bool]) -> set[str]:
        missing = {name for name in filter(is_wanted, files) if name not in present or not (folder / name).exists()}
        damaged = download(run, {name: files[name] for name in sorted(missing)}, folder)
        present.update({name: versions[name] for name in missing - damaged})
        write_json(folder / _RECORD, present)
        return damaged

    steps = need.steps(checkpoint_steps(files))
    damaged = fetch(lambda name: name in SUMMARY or need.files(name) or step_of(name) in steps)
    if need.name == "runs" and (damaged or _needs_checkpoints(need, files, folder)):
        fetch(lambda name: name not in damaged and name.startswith(("checkpoints/", "weights/")))


def _needs_checkpoints(need: Need, files: Files, folder: Path) -> bool:
    """Release 1's weights have no checksum, so a checkpoint vouches for them. Either may also have been deleted."""
    if need is BEST_WEIGHTS:
        return (
            "syntax" not in (read_json(folder / "fingerprints.json") or {}) or "weights/best.safetensors" not in files
        )
    return not checkpoint_steps(files)


def _copy_of_object(store: Store, key: str, need: Need) -> Path | None:
    """An export has a checksum of its own."""
    if (meta := store.describe(key)) is None:
        return None
    version = digest([meta["e_tag"], meta["size"], str(meta["last_modified"])])
    path = cached_folder(f"{store.url}/{key}", Need("files", bool)) / version / key
    if not path.exists():
        with waiting_for_lock(path.parents[1]), explain_write_errors(path):
            for old in path.parents[1].glob("[0-9a-f]*"):
                if old != path.parent:
                    shutil.rmtree(old, ignore_errors=True)
            path.parent.mkdir(exist_ok=True)
            mark_as_downloaded(path.parents[1], f"{store.url}/{key}")  # Whatever it is, Python must not import it.
            with atomic.replacing(path) as temporary, open(temporary, "wb") as file:
                file.writelines(store.stream(key))
    return path
