"""Noticing that the user's dataset gives a file's old content, from a cache of its own that has outlived a run."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from runner.data.devices import named_tensors
from runner.data.schema import FittedData
from runner.datasets.options import DataOptions
from runner.rundir.fingerprints import digest
from runner.state.codec import is_dense
from runner.state.tensor_file import checksum
from runner.task import Batch

log = logging.getLogger(__name__)

_reads: dict[str, tuple[dict[str, Any], str]] = {}
"""For each dataset of this process: the fingerprints of its paths, and a digest of the rows that it gave for them."""


def warn_if_stale(options: DataOptions, fingerprints: Mapping[str, Any], data: FittedData, example: Batch) -> None:
    """This runs none of the user's code. It sees only the number of rows and the first of them, so it can only warn."""
    tensors = [checksum(tensor) for _, tensor in named_tensors(example) if is_dense(tensor)]
    key, rows = repr([os.getcwd(), options]), digest([data.counts, tensors])
    before, rows_before = _reads.get(key, ({}, None))
    if rows != rows_before:
        _reads[key] = dict(fingerprints), rows
    elif changed := [path for path, now in fingerprints.items() if now and before.get(path) not in (now, None)]:
        log.warning(
            "%s has changed since this process read it, but your dataset has as many rows as before, and the same "
            "first ones. If your code caches what it reads, this run trains on the old data: run it again in a new "
            "process, with run.resume=restart.",
            ", ".join(changed),
        )
