"""Noticing that the user's dataset gives other rows on a resume. Only their number and the first ones are compared."""

import logging
from collections.abc import Mapping
from typing import Any

from runner.data.devices import named_tensors
from runner.data.schema import FittedData
from runner.rundir.fingerprints import digest
from runner.rundir.provenance import versions
from runner.state.codec import is_dense
from runner.state.tensor_file import checksum
from runner.task import Batch

log = logging.getLogger(__name__)


def digest_rows(data: FittedData, example: Batch) -> str:
    return digest([data.counts, [checksum(tensor) for _, tensor in named_tensors(example) if is_dense(tensor)]])


def warn_if_other_rows(last_attempt: Mapping[str, Any], hardware: str, rows: str) -> None:
    """`last_attempt` is from the run's provenance. Other hardware or libraries may round a row otherwise."""
    is_comparable = (last_attempt.get("hardware"), last_attempt.get("versions")) == (hardware, versions())
    if is_comparable and last_attempt.get("first_rows", rows) != rows:
        log.warning(
            "Your dataset does not give the rows that it gave before this resume, so the run will not end as an "
            "unbroken one would. It may read a file that the config does not name, or depend on the order of a set or "
            "of os.listdir. `python -m runner verify` with the same overrides may tell which."
        )
