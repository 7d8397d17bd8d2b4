"""Committing a snapshot to the store: first the objects that are new, then the head, and then the pruning."""

import contextlib
import hashlib
import itertools
import logging
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection

from runner.checkpoint_names import MANIFEST, checkpoint_name
from runner.mirror.download import is_log
from runner.mirror.head import PART_BYTES, Files, Part, checkpoint_steps, keys_of, step_of
from runner.mirror.lease import Lease
from runner.mirror.snapshot import Snapshot, Stamp
from runner.mirror.store import StoreError
from runner.mirror.threads import map_in_threads

log = logging.getLogger(__name__)

_OBJECT = re.compile(r"files-\d+/(\d+)-")


class Uploader:
    """An object is never overwritten, and its name holds its writer's epoch. So no two writers' objects mix."""

    def __init__(self, lease: Lease, keep: int, damaged: Collection[str]) -> None:
        self.lease, self.run, self.keep = lease, lease.run, keep
        self._folder = f"files-{len(lease.head.restarts)}"
        self._files, self._damaged = lease.head.files, damaged
        """What the last commit listed."""
        self._stamps: dict[str, Stamp] = {}
        """What the local files were when `_files` got their parts."""
        self._stored: dict[str, Part] = {}
        self._storing: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._unpruned: set[str] | None = None
        """The objects that this writer may delete once no head lists them, or None until it has listed them."""
        self._serial = itertools.count()
        self.progressed_at = 0.0

    def commit(self, snapshot: Snapshot, only: Collection[str] | None = None) -> None:
        """With `only`, all other files stay as the store has them."""
        self._take_stock()
        if only is None:
            files, names = self._plan(snapshot)
        else:
            files, names = self.lease.head.files, set(only) & snapshot.files.keys()
        files = files | self._upload(snapshot, sorted(names))
        if files != self.lease.head.files or self._files != files:
            before = self._files
            self.lease.write(files=files)
            self._files, self._stamps = files, {name: snapshot.files[name] for name in names}
            self.prune(sparing=before)  # A reader may be in the middle of downloading those.

    def prune(self, sparing: Files) -> None:
        """A later writer starts from the last head that this one has committed, so it needs none of these objects."""
        with contextlib.suppress(StoreError):  # That costs only space, and the next writer deletes what is left.
            unused = (unpruned := self._take_stock()) - keys_of(self.lease.head.files) - keys_of(sparing)
            self._stored = {sha256: part for sha256, part in self._stored.items() if part.key not in unused}
            if unused:
                self.run.store.delete([self.run.key(key) for key in sorted(unused)])
            unpruned -= unused

    def _take_stock(self) -> set[str]:
        """List the store, once. A file whose objects are damaged, or have been deleted, is then uploaded again."""
        if self._unpruned is None:
            there = {key.removeprefix(self.run.key("")) for key in self.run.store.sizes(self.run.key(self._folder))}
            intact = there - keys_of({name: self._files.get(name, []) for name in self._damaged})
            lost = {name for name, parts in self._files.items() if any(part.key not in intact for part in parts)}
            steps = set(map(step_of, lost)) - {None}
            self._files = {n: parts for n, parts in self._files.items() if n not in lost and step_of(n) not in steps}
            self._stored = {part.sha256: part for parts in self._files.values() for part in parts}
            matches = filter(None, map(_OBJECT.match, there))
            self._unpruned = {match.string for match in matches if int(match[1]) <= self.lease.head.epoch}
        return self._unpruned

    def _plan(self, snapshot: Snapshot) -> tuple[Files, set[str]]:
        """What is taken over from the last head as it is, and the names of the local files to look at.

        The store keeps as many checkpoints as the run does. But after a skip, the older ones are those that it has.
        """
        stored, local = set(checkpoint_steps(self._files)), set(snapshot.steps)
        older = sorted((step for step in stored | local if local and step < max(local)), key=lambda s: (s in stored, s))
        retained = {step for step in stored | local if str(step) in snapshot.retained}
        wanted = {*snapshot.steps[-1:], *retained, *older[::-1][: self.keep - 1]} if local else stored
        # These files never change, so a local copy that differs from the store's has been damaged.
        unchanged = {step for step in wanted & stored if step not in local or self._has_same_manifest(snapshot, step)}
        kept = {
            name: parts
            for name, parts in self._files.items()
            if step_of(name) in unchanged or (name.startswith("frozen/") and name in snapshot.files)
        }
        uploaded = {None, *(wanted - unchanged)}
        return kept, {name for name in snapshot.files if name not in kept and step_of(name) in uploaded}

    def _has_same_manifest(self, snapshot: Snapshot, step: int) -> bool:
        name = f"checkpoints/{checkpoint_name(step)}/{MANIFEST}"
        try:
            content = snapshot.read(name, 0, snapshot.files[name].size)
        except (KeyError, OSError):
            return True
        return [part.matches(content) for part in self._files.get(name, ())] == [True]

    def _upload(self, snapshot: Snapshot, names: list[str]) -> Files:
        """A file that has gone or changed since the snapshot is left for the next one, with its whole checkpoint."""
        files, gone = {name: self._parts_to_keep(snapshot, name) for name in names}, set()

        def upload(job: tuple[str, int]) -> Part | None:
            name, offset = job
            try:
                return self._store(
                    name, snapshot.read(name, offset, min(PART_BYTES, snapshot.files[name].size - offset))
                )
            except (FileNotFoundError, PermissionError):
                gone.add(name)
                return None

        done = {name: sum(part.size for part in parts) for name, parts in files.items()}
        jobs = [(name, at) for name in names for at in range(done[name], snapshot.files[name].size, PART_BYTES)]
        for (name, _), part in zip(jobs, map_in_threads(upload, jobs), strict=True):
            files[name] += [part] if part else []
        steps = {step_of(name) for name in gone} - {None}
        earlier = {name: self._files[name] for name in gone if name in self._files and step_of(name) is None}
        for name in gone:
            snapshot.files[name] = Stamp(0, 0, 0)
        return {
            name: parts for name, parts in files.items() if name not in gone and step_of(name) not in steps
        } | earlier

    def _parts_to_keep(self, snapshot: Snapshot, name: str) -> list[Part]:
        """All parts of a file that has not changed, and the first ones of a log that has grown."""
        parts, now, before = list(self._files.get(name, ())), snapshot.files[name], self._stamps.get(name)
        if before == now:
            return parts
        if not is_log(name):
            return []
        if before is None or before.inode != now.inode or before.size > now.size:
            parts = _matching_beginning(parts, lambda offset, size: snapshot.read(name, offset, size))
        # Small parts are merged as in a binary counter, so a log has few parts, and a byte is sent only a few times.
        tail = now.size - sum(part.size for part in parts)
        while tail and parts and parts[-1].size < PART_BYTES and parts[-1].size <= max(tail, 2**16):
            tail += parts.pop().size
        return parts

    def _store(self, name: str, content: bytes) -> Part:
        """Equal contents are stored once, such as the best weights while they are the last."""
        sha256 = hashlib.sha256(content).hexdigest()
        with self._storing[sha256]:
            if sha256 not in self._stored:
                head, label = self.lease.head, re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[-100:]
                key = f"{self._folder}/{head.epoch}-{head.token}-{next(self._serial)}-{label}"
                self._take_stock().add(key)  # Even a request that fails may leave the object.
                self.run.store.put(self.run.key(key), content)
                self._stored[sha256], self.progressed_at = Part(key, len(content), sha256), time.monotonic()
            self._storing.pop(sha256, None)
        return self._stored[sha256]


def _matching_beginning(parts: list[Part], read: Callable[[int, int], bytes]) -> list[Part]:
    offset = 0
    for count, part in enumerate(parts):
        try:
            if not part.matches(read(offset, part.size)):
                return parts[:count]
        except OSError:
            return parts[:count]
        offset += part.size
    return parts
