"""Telling the user's own top-level keys from misspellings of ours."""

import difflib
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runner.config import TOP_LEVEL_KEYS
from runner.errors import UsageError
from runner.imports import named_code
from runner.overrides import override_key

log = logging.getLogger(__name__)

_NEAR = 0.75
"""The least similarity of a near miss, as of `trian` and `train`."""


def check_own_keys(config: Mapping[str, Any], referenced: Collection[str]) -> None:
    """A key to which another refers is evidently meant. Any other can be read only by a callback."""
    unused = []
    for key in config:
        if key in TOP_LEVEL_KEYS or key in referenced:
            continue
        if near := _near_miss(str(key)):
            raise UsageError(
                f"{key}: there is no such key. Did you mean {near!r}? "
                f"If it is a value of your own, rename it, or refer to it with ${{{key}}}."
            )
        if key == "logger" and any(named_code(config[key])):
            log.info("logger is a value of your own here. To have runner log to it, choose it with logger=custom.")
        sections = ("train", "optimizer", "model", "data", "init", "run")
        if owners := [name for name in sections if isinstance(config.get(name), dict) and key in config[name]]:
            log.warning("%s: no key refers to it, so runner does not use it. Did you mean %s.%s?", key, owners[0], key)
        else:
            unused.append(str(key))
    if unused:
        log.info("No key refers to %s, so only callbacks can use that, through run.config.", ", ".join(unused))


def warn_of_own_overrides(config: Mapping[str, Any], overrides: Sequence[str], referenced: Collection[str]) -> None:
    """In a run's config.yaml, the keys that referred to one of the user's own have its old value in their place."""
    for key in (override_key(override) for override in overrides if not override.startswith(("+", "~"))):
        if (top := key.partition(".")[0]) in config and top not in TOP_LEVEL_KEYS and top not in referenced:
            log.warning("%s: a run's config.yaml has no references left, so no other key follows this one.", key)


def _near_miss(key: str) -> str | None:
    """A longer word that begins as one of ours does, such as `trainer` or `data_dir`, is none."""
    candidates = [name for name in (*TOP_LEVEL_KEYS, "experiment", "hydra") if abs(len(name) - len(key)) <= 1]
    return next((name for name in difflib.get_close_matches(key.casefold(), candidates, 1, _NEAR) if name != key), None)
