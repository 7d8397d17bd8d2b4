"""JSON turns every key into a string, so only config.yaml can tell a model's `{2: cat}` from its `{"2": cat}`."""

import contextlib
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

from runner.config_nodes import walk_mappings
from runner.errors import UsageError, list_first_few
from runner.model.views import GROUPS
from runner.rundir.directory import RunDirectory

log = logging.getLogger(__name__)

_WAS_PERHAPS_NO_STRING = re.compile(r"-?\d[\d.]*|[Tt]rue|[Ff]alse|None|null")
"""model.json spells such keys as Python does, and .config.json as JSON does."""


def lost_keys(run: RunDirectory, config: Mapping[str, Any], groups: Iterable[str] = GROUPS) -> str:
    """The mappings whose keys may be wrong, in words. `config` has the exact keys that config.yaml could give it."""
    nodes = (found for group in groups for found in walk_mappings(config[group], group))
    doubtful = [where for where, node in nodes if any(map(_is_doubtful, node))]
    return list_first_few(doubtful) if doubtful and not _has_intact_config(run) else ""


def warn_of_lost_keys(run: RunDirectory, config: Mapping[str, Any], groups: Iterable[str] = GROUPS) -> None:
    if mappings := lost_keys(run, config, groups):
        log.warning(
            "%s is missing, damaged or edited, so the keys of %s are taken as strings, which may give another model. "
            "Run the run's own command to write the file again.",
            *(run.config, mappings),
        )


def _is_doubtful(key: object) -> bool:
    return isinstance(key, str) and bool(_WAS_PERHAPS_NO_STRING.fullmatch(key))


def _has_intact_config(run: RunDirectory) -> bool:
    with contextlib.suppress(UsageError):
        return run.correct_by_json_copy(config := run.read_config()) is config
    return False
