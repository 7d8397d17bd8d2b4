"""Checks on a config's `${...}` before they are resolved."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from runner.errors import UsageError, suggest
from runner.model.options import HYPERPARAMETERS
from runner.rundir.identity import hashed_config
from runner.rundir.overrides import override_key

log = logging.getLogger(__name__)


def check_interpolations(unresolved: dict[str, Any], overrides: list[str]) -> None:
    """Refuse interpolations that would make the run id unstable, and `model` keys that no layer refers to."""
    if _follows_clock("run.root", dict(_walk_interpolations(unresolved, ""))):
        log.warning("run.root depends on the clock, so this run cannot resume: each start looks in another folder.")
    interpolations = dict(_walk_interpolations(hashed_config(unresolved), ""))
    for key, text in interpolations.items():
        for dots in re.findall(r"(?<!\\)\$\{\s*(?:oc\.select:\s*['\"]?)?(\.*)(?:now:|hydra\b|run\b|name\b)", text):
            if len(dots) in (0, 1 + key.count(".") + key.count("[")):  # The path starts at the config's root.
                raise UsageError(
                    f"{key}: {text} may differ from one start to the next, so a rerun would not find its run. "
                    "Only `name` and keys under `run` may depend on the clock, on Hydra's runtime or on each other."
                )
    model = unresolved.get("model")
    if isinstance(model, dict) and "layers" in model and "_target_" not in model:
        used = set(re.findall(r"\w+", " ".join(interpolations.values())))
        given = {override_key(override): override for override in overrides}
        for key in sorted(model.keys() - {"layers", "imports", "embedding", *used}, key=str):
            override = given.get(f"model.{key}", "")
            # A stored config.yaml has no interpolations left, and so cannot tell which keys its layers used.
            if override.startswith("+") or (interpolations and key not in HYPERPARAMETERS):
                raise UsageError(f"model.{key}: no layer uses this key. {suggest(key, model.keys() - {key})}")
            if override:
                log.warning("model.%s: no layer uses this key, so it changes only the run's id.", key)


def _walk_interpolations(node: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict | list):
        for name, item in node.items() if isinstance(node, dict) else enumerate(node):
            path = f"{key}.{name}".lstrip(".") if isinstance(node, dict) else f"{key}[{name}]"
            yield from _walk_interpolations(item, path)
    elif isinstance(node, str) and "${" in node:
        yield key, node


def _follows_clock(key: str, interpolations: dict[str, str]) -> bool:
    """Whether a key's value has `${now:...}` in it, directly or through other keys."""
    others = {name: text for name, text in interpolations.items() if name != key}
    for dots, name in re.findall(r"(?<!\\)\$\{\s*(\.*)([\w.]+:?)", interpolations.get(key, "")):
        parents = key.split(".")[: -len(dots)] if dots else []
        if name == "now:" or _follows_clock(".".join([*parents, name]), others):
            return True
    return False
