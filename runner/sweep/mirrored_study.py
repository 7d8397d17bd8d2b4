"""A search that machines share through `run.mirror`. The store has the study, and the local file is a copy of it."""

import contextlib
import copy
import json
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from runner.mirror.store import Conflict, Store, open_store
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import json_safe, read_json, write_json
from runner.rundir.launcher_restarts import current_launch, is_launcher_restart
from runner.rundir.lock import waiting_for_lock
from runner.state.manifest import json_with_checksum, matches_checksum
from runner.sweep.study import Study, Trials, parse_trials

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Stored(NamedTuple):
    content: dict[str, Any]
    version: Any
    trials: Trials


@dataclass
class MirroredStudy(Study):
    url: str

    def __str__(self) -> str:
        return f"{self.url}/{self._key}"

    def exists(self) -> bool:
        return super().exists() or self._ask(self._read).version is not None

    def trials(self) -> Trials:
        if (stored := self._ask(self._read)).trials != stored.content["trials"]:
            return self.update(lambda trials: trials)  # The search may have ended, and so make no update of its own.
        return stored.trials

    def update(self, change: Callable[[Trials], T]) -> T:
        return self._ask(lambda store: self._update(store, lambda stored: change(stored.trials)))

    def restart(self) -> None:
        def set_aside(stored: _Stored) -> None:
            if not is_launcher_restart(stored.content.get("launch") or {}, launch := current_launch()):
                if stored.trials:
                    key = f"{self._key}.old-{uuid.uuid4().hex[:8]}"
                    open_store(self.url).put(key, json.dumps(stored.content).encode())
                    log.info("run.resume=restart: the mirror keeps the old search as %s/%s.", self.url, key)
                stored.trials.clear()
                stored.content["restarts"] = stored.content.get("restarts", 0) + 1
            stored.content["launch"] = launch

        super().restart()
        self._ask(lambda store: self._update(store, set_aside))

    @property
    def _key(self) -> str:
        return "/".join(self.path.parts[-3:])

    def _ask(self, call: Callable[[Store], T]) -> T:
        return open_store(self.url).insisting("run.mirror", call)

    def _read(self, store: Store) -> _Stored:
        """If the local file has gone further without the mirror, its trials count."""
        found, content = store.read(self._key), self.content([])
        if found:
            content = json.loads(found.content) if matches_checksum(found.content) else {}
        trials, own = parse_trials(content, self), super().trials()
        is_same_search = (read_json(self.path) or {}).get("restarts") == content.get("restarts")
        if is_same_search and not _includes(trials, own) and _includes(own, trials):
            trials = own
        elif own and not (is_same_search and _includes(trials, own)):
            latest = store.read(self._key)  # Another process may have updated both since the first read.
            if (latest and latest.version) != (found and found.version):
                return self._read(store)
            with waiting_for_lock(self.path.parent):
                aside = RunDirectory(self.path.parent).move_aside(keep_lock=True)
            log.warning("%s has other trials than this machine's copy, which is now kept as %s.", self, aside)
        return _Stored(content, found and found.version, trials)

    def _update(self, store: Store, change: Callable[[_Stored], T]) -> T:
        store.check_writable()
        while True:
            stored = self._read(store)
            before = copy.deepcopy(stored.content)
            value = change(stored)
            if (content := json_safe(stored.content | {"trials": stored.trials})) == before:
                return value
            content = {key: item for key, item in content.items() if key != "crc32"} | {"nonce": uuid.uuid4().hex}
            with contextlib.suppress(Conflict):
                store.swap(self._key, json_with_checksum(content), stored.version)
                with waiting_for_lock(self.path.parent):
                    write_json(self.path, content)
                return value


def _includes(trials: Trials, other: Trials) -> bool:
    """Whether one version of a study has all the proposals, decisions and outcomes of another."""

    def has_all(trial: dict[str, Any], earlier: dict[str, Any]) -> bool:
        has_outcome = earlier["state"] not in ("finished", "pruned") or trial["state"] == earlier["state"]
        return trial["values"] == earlier["values"] and earlier["rungs"].keys() <= trial["rungs"].keys() and has_outcome

    return len(trials) >= len(other) and all(map(has_all, trials, other))
