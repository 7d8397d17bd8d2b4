"""Checkpoints whose tensors several ranks write, each into a file of its own, under one manifest and one commit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.state.checkpoints import Checkpoints, Draft, decode_state, explain_save_errors, tree_as_json
from runner.state.codec import encode
from runner.state.frozen_files import folder_for
from runner.state.frozen_refs import with_frozen_tensors
from runner.state.manifest import SHARDED_FORMAT, FileEntry, read_manifest, write_file
from runner.state.tensor_file import serialize
from runner.train.retention import RetainedCheckpoints


class ShardedCheckpoints(Checkpoints):
    """Only rank 0 uses this. It calls `begin`, every rank calls `write_shard`, and then it calls `commit`."""

    def begin(self, step: int) -> Draft:
        with explain_save_errors(self.directory, step):
            return self._begin(step)

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """Remove the draft afterwards, unless it has been committed."""
        try:
            yield
        finally:
            self._remove_leftovers()

    def commit(self, draft: Draft, entries: list[FileEntry]) -> Path:
        """`entries` are those of all ranks, in rank order, which is also the order of their rows."""
        with explain_save_errors(self.directory, draft.step):
            decode_state(draft.path, entries, lazy=True)  # This checks that the shards add up to whole tensors.
            path = self._finish(draft, entries, SHARDED_FORMAT)
        self._prune()
        return path


class RetainedShardedCheckpoints(ShardedCheckpoints, RetainedCheckpoints):
    """A sharded run's checkpoints, which `keep_every` and `keep_best` keep as they do any others."""


def write_shard(draft: Draft, rank: int, state: Any) -> list[FileEntry]:
    """Write this rank's rows of the sharded tensors. Rank 0 also writes all the rest of the state."""
    tree, tensors = encode(state, sharded=True)
    with explain_save_errors(draft.path.parent, draft.step):
        if rank:
            entries, tensors = [], {name: tensors[name] for name in _shard_names(tree)}
        else:
            entries = [write_file(draft.state_file, "state", [tree_as_json(tree)])]
        return [*entries, write_file(draft.tensor_file(rank), "tensors", serialize(tensors))]


def open_committed(path: Path, step: int) -> Any:
    """The lazy state of a checkpoint that this process has just written or verified."""
    return with_frozen_tensors(decode_state(path, read_manifest(path, step), lazy=True), folder_for(path))


def _shard_names(tree: Any) -> Iterator[str]:
    """The names of the sharded tensors in a tree."""
    if type(tree) is dict and tree["type"] == "shard":
        yield tree["name"]
    for node in tree if type(tree) is list else tree.get("items", ()) if type(tree) is dict else ():
        yield from _shard_names(node)
