"""Nodes that have their own copies of a project, of which one may be out of date. Only rank 0's version is recorded.

What may differ for a good reason, such as a value that comes from the rank, gets a warning. The rest is refused.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from runner.distributed.context import Distributed
from runner.errors import UsageError
from runner.hazards.opened_files import hash_files
from runner.rundir.file_hashes import single_hash
from runner.rundir.identity import config_diff
from runner.rundir.version import Version, changed_in_both, list_first_few
from runner.user_code.snapshot import MAIN_FILE, CodeSnapshot
from runner.user_code.source_file import SourceLoader, read_if_there
from runner.user_code.syntax import read_syntax

log = logging.getLogger(__name__)

T = TypeVar("T")

_SHARED_GROUPS = ("train", "optimizer", "scheduler")
"""Ranks that differ in these would drift apart, or wait for each other for ever."""
_ADVICE = "Give all nodes the same command and the same copy of the project."


def compare_config_and_data(version: Version, is_own_dataset: bool, distributed: Distributed) -> list[str]:
    """Every rank calls this before the run is built. Returns the differences that are not refused."""

    def read() -> tuple[Mapping[str, Any], dict[str, str]]:
        if is_own_dataset:  # Its folders may hold each node's own downloads and caches, so only its files count.
            return version.config, hash_files([os.path.expanduser(path) for path in version.data_paths])
        return version.config, {path: single_hash(value) for path, value in version.data.items() if value is not None}

    refused: list[str] = []
    tolerated: list[str] = []
    for node, (config, data), (other_config, other_data) in _beside_rank_zero(read, distributed):
        is_same_data = [*data.values()] == [*other_data.values()]
        for key, (value, _) in config_diff(config, other_config).items():
            if not (is_same_data and value in version.data_paths):  # A node may keep its copy under another path.
                (refused if key.partition(".")[0] in _SHARED_GROUPS else tolerated).append(f"{key} on {node}")
        for path in sorted(changed_in_both(data, other_data)):
            (tolerated if is_own_dataset else refused).append(f"{path} on {node}")
    if refused:
        error = UsageError(f"The nodes differ from rank 0 in {list_first_few(refused)}. {_ADVICE}")
        raise distributed.raised_on_all_ranks(error)
    return tolerated


def compare_code(code: CodeSnapshot, distributed: Distributed) -> list[str]:
    """Every rank calls this when the run is built.

    Ranks import what rank 0 has read. But a module that was imported before the run, or that is loaded by name, comes
    from the node's own disk.
    """
    pairs = _beside_rank_zero(lambda: dict(_imported_hashes(code)), distributed)
    return [f"{label} on {node}" for node, one, other in pairs for label in sorted(changed_in_both(one, other))]


def recorded_differences(attempts: Sequence[Mapping[str, Any]]) -> list[str]:
    """Those of these attempts, from a run's provenance."""
    return [*dict.fromkeys(name for attempt in attempts for name in attempt.get("node_differences", ()))]


def warn_if_nodes_differed(run: object, attempts: Sequence[Mapping[str, Any]]) -> None:
    if found := recorded_differences(attempts):
        log.warning(
            "The scores of %s may not be those of its config, code and data, as its nodes differed from rank 0 in "
            "%s. %s Then add run.resume=restart to train again.",
            *(run, list_first_few(found), _ADVICE),
        )


def _beside_rank_zero(read: Callable[[], T], distributed: Distributed) -> list[tuple[str, T, T]]:
    """For each other node: its name, what `read` gives on rank 0, and what it gives on that node's first rank."""
    world = distributed.world
    with distributed.run_on_all_ranks():
        is_first = world.is_rank_zero or world.local_rank == 0
        own = [(f"{os.uname().nodename} (rank {world.rank})", read())] if is_first else []
    (_, first), *others = (entry for entries in distributed.all_gather(own) for entry in entries)
    return [(node, first, value) for node, value in others]


def _imported_hashes(code: CodeSnapshot) -> Iterator[tuple[str, str]]:
    for label, file in (code.files | code.late_files).items():
        if file.source is not None and (source := _source_of(file.module)) is not None:
            yield label, file.syntax_hash if source == file.source else read_syntax(source).hash
    if code.main_names and (source := _source_of("__main__")) is not None:
        yield MAIN_FILE, read_syntax(source).hash  # A script's globals may hold the rank, so its text is compared.


def _source_of(name: str) -> bytes | None:
    module = sys.modules.get(name)
    if isinstance(loader := getattr(module, "__loader__", None), SourceLoader):
        return loader.source
    return read_if_there(path) if (path := getattr(module, "__file__", None)) else None
