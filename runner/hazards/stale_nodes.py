"""Nodes that have their own copies of a project, of which one may be out of date. Only rank 0's version is recorded.

Most differences get a warning, since they may be harmless: a value may come from the rank, and two archives of the
same rows need not have the same bytes.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from runner.distributed.context import Distributed
from runner.errors import UsageError, list_first_few
from runner.hazards.opened_files import hash_files
from runner.rundir.file_hashes import fingerprint_files
from runner.rundir.identity import config_diff
from runner.rundir.version import Version, changed_in_both, differences
from runner.user_code.snapshot import MAIN_FILE, CodeSnapshot
from runner.user_code.source_file import SourceLoader, read_if_there
from runner.user_code.syntax import read_syntax

log = logging.getLogger(__name__)

T = TypeVar("T")

_SHARED_GROUPS = ("train", "optimizer", "scheduler")
"""Ranks that differ in these would drift apart, or wait for each other for ever."""
_MAX_RECORDED = 100
_ADVICE = "Give all nodes the same command and the same copy of the project."


class Pace(NamedTuple):
    """It follows from the number of rows. Nodes that differ in it would wait for each other for ever."""

    steps: int
    eval_every: int


class _Copy(NamedTuple):
    config: Mapping[str, Any]
    data: dict[str, Any]
    """The fingerprints of the data that is there, by its path in the config."""


def compare_before_build(version: Version, is_own_dataset: bool, distributed: Distributed) -> list[str]:
    """Every rank calls this. It refuses some differences in the config, and returns the rest and those in the data."""
    found = []
    for node, first, other in _gather_by_node(lambda: _read_copy(version, is_own_dataset), distributed):
        keys = _differing_keys(first, other)
        if refused := [key for key in keys if key.partition(".")[0] in _SHARED_GROUPS]:
            error = UsageError(f"The nodes differ from rank 0 in {list_first_few(refused)} on {node}. {_ADVICE}")
            raise distributed.raised_on_all_ranks(error)
        on_both = first.data.keys() & other.data.keys()
        one, another = ({path: copy.data[path] for path in on_both} for copy in (first, other))
        files = [change.name for change in differences("data", one, another)]
        found += [f"{name} on {node}" for name in (*keys, *files)]
    return found[:_MAX_RECORDED]


def compare_after_build(pace: Pace, code: CodeSnapshot, images: Sequence[str], distributed: Distributed) -> list[str]:
    """Every rank calls this, with the images that its table names. It refuses another pace, and returns the rest.

    Ranks import what rank 0 has read. But a module that was imported before the run, or that is loaded by name, comes
    from the node's own disk.
    """

    def read() -> tuple[Pace, dict[str, str]]:
        of_images = {f"the table's images ({images[0]}, ...)": fingerprint_files(images)} if images else {}
        return pace, dict(_imported_hashes(code)) | of_images

    found = []
    for node, (first, first_hashes), (other, other_hashes) in _gather_by_node(read, distributed):
        if first != other:
            error = UsageError(
                f"The nodes have other numbers of rows: rank 0 would take {first.steps} steps and validate after each "
                f"{first.eval_every}, and {node} would take {other.steps} and validate after each {other.eval_every}. "
                f"{_ADVICE}"
            )
            raise distributed.raised_on_all_ranks(error)
        found += [f"{name} on {node}" for name in sorted(changed_in_both(first_hashes, other_hashes))]
    return found


def warn_if_nodes_differed(run: object, found: Sequence[str]) -> None:
    if found:
        log.warning(
            "The scores of %s may not be those of its config, code and data, as its nodes differed from rank 0 in "
            "%s. %s Then add run.resume=restart to train again.",
            *(run, list_first_few(found), _ADVICE),
        )


def _gather_by_node(read: Callable[[], T], distributed: Distributed) -> list[tuple[str, T, T]]:
    """For each other node: its name, what `read` gives on rank 0, and what it gives on that node's first rank."""
    world = distributed.world
    with distributed.run_on_all_ranks():
        is_first = world.is_rank_zero or world.local_rank == 0
        own = [(f"{os.uname().nodename} (rank {world.rank})", read())] if is_first else []
    (_, first), *others = (entry for entries in distributed.all_gather(own) for entry in entries)
    return [(node, first, value) for node, value in others]


def _read_copy(version: Version, is_own_dataset: bool) -> _Copy:
    if is_own_dataset:  # Its folders may hold each node's own downloads and caches, so only its files count.
        hashes = hash_files([os.path.expanduser(path) for path in version.data_paths])
        data = {path: hashes.get(os.path.expanduser(path)) for path in version.data_paths}
    else:
        data = {path: version.data[os.path.normpath(path)] for path in version.data_paths}
    return _Copy(version.config, {path: value for path, value in data.items() if value is not None})


def _differing_keys(first: _Copy, other: _Copy) -> list[str]:
    """Only rank 0 reads `init.source`, and a node may keep its copy of the data under another path."""

    def is_same_data(path: Any, other_path: Any) -> bool:
        return str(path) in first.data and first.data[str(path)] == other.data.get(str(other_path))

    differing = config_diff(first.config, other.config)
    return [key for key, values in differing.items() if key != "init.source" and not is_same_data(*values)]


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
