"""Saving a sharded state: each rank writes its rows on a thread, and rank 0 commits once all of them are on the disk.

The threads use no process group. A rank tells rank 0 of its file, or of its failure, through the rendezvous store.
"""

import contextlib
import pickle
import sys
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.distributed.context import Distributed
from runner.errors import RunError, UsageError, explain_write_errors
from runner.fsdp.checkpoints import RetainedShardedCheckpoints, open_committed, write_shard
from runner.fsdp.refusals import refusal
from runner.state.checkpoints import Draft
from runner.state.manifest import FileEntry
from runner.state.saver import BackgroundSaver, Hook
from runner.train.checkpointer import Checkpointer

GRACE_SECONDS = 5.0
"""How long a failing rank 0 waits for the shards of the save in flight. The rank that owes one may be dead."""
VISIBLE_SECONDS = 65.0
"""How long a new file may take to show on another node. NFS remembers a directory for up to a minute."""


class _Abandoned(Exception):
    pass


class ShardedCheckpointer(Checkpointer):
    checkpoints: RetainedShardedCheckpoints

    def _build_saver(self) -> BackgroundSaver:
        self._writer = _ShardWriter(self)
        after = self.after_commit if self.distributed.is_rank_zero else None
        return _ShardSaver(self._writer, after)

    def save(self) -> None:
        state = self.state.state_dict()
        step = state["progress"]["step"]
        self.wait()
        self._writer.draft = self.distributed.run_on_rank_zero(lambda: self.checkpoints.begin(step))
        self.saver.save(step, state, read_only="best")

    def wait(self) -> None:
        """Rank 0's thread waits for the others', so rank 0 first makes sure that those have ended."""
        with self.distributed.run_on_all_ranks():
            if not self.distributed.is_rank_zero:
                self.saver.wait()
        super().wait()

    def after_commit(self, step: int, state: Mapping[str, Any]) -> None:
        """No rank has the whole weights, so they are copied from the checkpoint's files a piece at a time."""
        super().after_commit(step, open_committed(self.checkpoints.committed()[step], step))


class _ShardWriter:
    """Stands in for the `Checkpoints` of a `BackgroundSaver`."""

    def __init__(self, checkpointer: ShardedCheckpointer) -> None:
        assert checkpointer.distributed.groups
        self.checkpointer, self.distributed = checkpointer, checkpointer.distributed
        self.store: Any = checkpointer.distributed.groups.store
        self.draft: Draft
        self.give_up_at = float("inf")

    def save(self, step: int, state: Any) -> None:
        report = self._write(step, state)
        if not self.distributed.is_rank_zero:
            self.store.set(self._key(self.distributed.rank), pickle.dumps(report))
            return
        with self.checkpointer.checkpoints.cleaning_up():
            entries = []
            for files in (report, *self._other_reports()):
                if isinstance(files, Exception):
                    raise files
                entries += files
            if unseen := [entry.name for entry in entries if not _appears(self.draft.path / entry.name)]:
                raise RunError(f"{self.draft.path / unseen[0]} was written, but rank 0 cannot see it. Check the mount.")
            self.checkpointer.checkpoints.commit(self.draft, entries)

    def _write(self, step: int, state: Any) -> list[FileEntry] | Exception:
        """An error is handed to rank 0, which raises it once no rank is writing."""
        try:
            self.checkpointer.before_commit(step, state)
            return write_shard(self.draft, self.distributed.rank, state)
        except (RunError, UsageError) as error:
            return error
        except Exception as error:
            return RunError(f"Rank {self.distributed.rank} failed to save: {type(error).__name__}: {error}")

    def _other_reports(self) -> list[list[FileEntry] | Exception]:
        keys, began = [self._key(rank) for rank in range(1, self.distributed.world_size)], time.monotonic()
        while not self.store.check(keys):
            if time.monotonic() > self.give_up_at:
                raise _Abandoned
            time.sleep(min(0.05, 0.001 + (time.monotonic() - began) / 10))
        reports = [pickle.loads(self.store.get(key)) for key in keys]
        for key in keys:
            self.store.delete_key(key)
        return reports

    def _key(self, rank: int) -> str:
        return f"shard/{self.draft.path.name}/{rank}"


class _ShardSaver(BackgroundSaver):
    sharded = True

    def __init__(self, writer: _ShardWriter, after: Hook | None) -> None:
        super().__init__(writer, None, after)
        self._writer = writer

    def close(self) -> None:
        if sys.exception() is not None:
            self._writer.give_up_at = time.monotonic() + GRACE_SECONDS
        with contextlib.suppress(_Abandoned):
            super().close()


def check_shared_directory(directory: Path, distributed: Distributed) -> None:
    def leave_token() -> str:
        with explain_write_errors(directory):
            (token := directory / f".{uuid.uuid4().hex}.partial").touch()  # If it is left, the next attempt removes it.
        return token.name

    token = directory / distributed.run_on_rank_zero(leave_token)
    try:
        with distributed.run_on_all_ranks():
            # Ranks on one node have no cache between them.
            is_one_node = distributed.world.local_size == distributed.world_size
            if not (token.exists() if is_one_node else _appears(token)):
                problem = f"each rank saves its own shard, but rank {distributed.rank} does not see {directory}"
                raise refusal(f"{problem} as rank 0 does", "Set run.root to a directory that all nodes share")
    finally:
        if distributed.is_rank_zero:
            token.unlink(missing_ok=True)


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + VISIBLE_SECONDS
    while not (exists := path.exists()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return exists
