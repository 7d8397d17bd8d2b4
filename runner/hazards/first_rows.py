"""Noticing that the user's dataset gave other rows on a resume. Only their number and the first ones are compared."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

log = logging.getLogger(__name__)


def resume_with_other_rows(attempts: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    """`attempts` are those that have trained the run. Other hardware or libraries may round a row otherwise."""
    for before, after in itertools.pairwise(attempts):
        is_comparable = all(before.get(key) == after.get(key) for key in ("hardware", "versions"))
        rows = before.get("first_rows"), after.get("first_rows")
        if is_comparable and all(rows) and rows[0] != rows[1]:
            return after
    return None


def warn_if_rows_differ(run: object, attempts: Sequence[Mapping[str, Any]]) -> None:
    if attempt := resume_with_other_rows(attempts):
        log.warning(
            "When %s was resumed at step %s, your dataset gave other rows than before, so its scores are not those "
            "of an unbroken run. The dataset may read a file that the config does not name, or depend on the "
            "order of a set or of os.listdir. `python -m runner verify` with the same overrides may tell which.",
            *(run, attempt.get("step")),
        )
