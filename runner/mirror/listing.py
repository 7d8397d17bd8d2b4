"""All runs below a URL, for `list` and `board`."""

import logging
from pathlib import Path
from typing import NamedTuple

from runner import atomic
from runner.errors import RunError, explain_write_errors
from runner.mirror.address import check_url
from runner.mirror.reading import Need, cached_folder, copy_of
from runner.mirror.remote import RemoteRun, runs_below
from runner.mirror.store import Store, StoreError, open_store
from runner.mirror.threads import map_in_threads
from runner.rundir.directory import RUN_NAME
from runner.rundir.json_files import AnyPath

log = logging.getLogger(__name__)


class CopiedRun(NamedTuple):
    path: Path
    url: str
    is_leased: bool


def copy_runs(root: AnyPath, need: Need) -> list[CopiedRun]:
    """`root` may also be one run's URL."""
    url = check_url(root, "ROOT")
    parent, _, name = url.rpartition("/")
    is_run = bool(RUN_NAME.fullmatch(name)) and not parent.endswith(":/")

    def copy(run: RemoteRun) -> CopiedRun | None:
        try:
            stored = run.read()
            if stored and stored.head.files:
                return CopiedRun(copy_of(run, stored, need), run.url, run.is_leased(stored))
        except StoreError:
            raise
        except RunError as error:  # One run that is damaged must not hide the others.
            log.warning("%s", error)
        return None

    def copy_all(store: Store) -> list[CopiedRun]:
        return list(filter(None, map_in_threads(copy, [RemoteRun(store, name)] if is_run else runs_below(store))))

    return open_store(parent if is_run else url).insisting("ROOT", copy_all)


def copy_files(url: str, folder: str, suffix: str, need: Need) -> None:
    """Put the objects in `folder` that have this suffix beside the copies of the runs. They only ever grow."""
    store, local = open_store(url), cached_folder(url, need) / folder
    for key, size in store.insisting("ROOT", lambda _: store.sizes(folder)).items():
        name = key.removeprefix(f"{folder}/")
        is_there = (local / name).is_file() and (local / name).stat().st_size == size
        if name.endswith(suffix) and "/" not in name and not is_there:
            with explain_write_errors(local):
                local.mkdir(parents=True, exist_ok=True)
                atomic.write_text(local / name, (store.get(key) or b"").decode(errors="replace"))
