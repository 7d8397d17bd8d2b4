"""A run that goes on from steps of its `init.source` which no single version of the code and data has trained."""

import logging

log = logging.getLogger(__name__)

MIXED_SOURCE_KEY = "mixed_source"
"""In provenance.json, the changes that those steps were resumed across, in words."""


def warn_if_source_was_mixed(source: object, changes: str | None) -> None:
    if changes:
        log.warning(
            "init.source: the steps that this run takes from %s belong to no single version of its code and data: %s.",
            *(source, changes),
        )
