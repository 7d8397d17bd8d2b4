"""A run's place in a store, and finding runs there."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from runner.mirror.head import HEAD, Head
from runner.mirror.store import Store
from runner.rundir.directory import OLD_RUN_SUFFIX, RUN_NAME

_LISTING_SECONDS = 5.0
_listings: dict[Store, tuple[float, list[str]]] = {}


class StoredHead(NamedTuple):
    head: Head
    version: Any
    expires: float
    """When its lease ends, by the store's clock."""


@dataclass(frozen=True)
class RemoteRun:
    store: Store
    folder: str
    old: str = ""
    """Such as `.old-1`, for the run that a restart has set aside. Its objects stay where they were."""

    @classmethod
    def at(cls, store: Store, path: str) -> Self:
        folder = OLD_RUN_SUFFIX.sub("", path)
        return cls(store, folder, path.removeprefix(folder))

    @property
    def url(self) -> str:
        return f"{self.store.url}/{self.folder}{self.old}"

    def key(self, name: str) -> str:
        return f"{self.folder}/{name}"

    @property
    def head_key(self) -> str:
        return self.key(HEAD + self.old)

    def read(self) -> StoredHead | None:
        if (found := self.store.read(self.head_key)) is None:
            return None
        head = Head.decode(found.content, self.url)
        return StoredHead(head, found.version, found.written + head.lease if head.lease else 0)

    def is_leased(self, stored: StoredHead | None) -> bool:
        return stored is not None and stored.expires > self.store.now()


def runs_with_id(store: Store, run_id: str, *, fresh: bool = False) -> list[RemoteRun]:
    """A run's name is no part of its id. A sweep asks for many ids, so a listing serves for a few seconds."""
    listed_at, names = _listings.get(store, (0.0, []))
    if fresh or time.monotonic() - listed_at > _LISTING_SECONDS:
        _listings[store] = time.monotonic(), (names := store.folders())
    return [RemoteRun(store, name) for name in names if name.endswith(f"-{run_id}") and RUN_NAME.fullmatch(name)]


def find_remote(store: Store, run_id: str, *, fresh: bool = False) -> tuple[RemoteRun, StoredHead] | None:
    """A start that came to nothing may have left an empty head under another name."""
    found = [(run, stored) for run in runs_with_id(store, run_id, fresh=fresh) if (stored := run.read())]
    return max(found, key=lambda pair: (bool(pair[1].head.files), pair[1].expires), default=None)


def runs_below(store: Store, folder: str = "") -> list[RemoteRun]:
    runs = []
    for name in store.folders(folder):
        if RUN_NAME.fullmatch(name):
            runs.append(RemoteRun(store, folder + name))
        elif not name.startswith("."):
            runs += runs_below(store, f"{folder}{name}/")
    return runs
