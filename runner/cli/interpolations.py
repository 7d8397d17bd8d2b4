"""A config's `${...}` before they are resolved: keeping the run's id stable, and finding keys that nothing uses."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf

from runner import output_dir
from runner.cli.own_keys import check_own_keys
from runner.errors import UsageError, suggest
from runner.model.options import HYPERPARAMETERS
from runner.rundir.identity import hashed_config
from runner.rundir.overrides import override_key

log = logging.getLogger(__name__)

_RUNTIME_PATH = re.compile(r"(?<!\\)\$\{\s*hydra:\s*runtime\.(cwd|output_dir)\s*\}")
_UNSTABLE = re.compile(
    r"(?<!\\)\$\{\s*(?:oc\.select:\s*['\"]?)?(\.*)(?:now:|hydra\b(?!:\s*runtime\.choices\.)|run\b|name\b)"
)

OmegaConf.register_new_resolver("runner.output_dir", lambda: output_dir.PLACEHOLDER, replace=True)


def without_runtime_paths(unresolved: dict[str, Any]) -> dict[str, Any]:
    """A copy in which the keys that decide the id get no absolute path from Hydra's runtime.

    The working directory becomes ".", since runner never leaves it. The run's directory stays a placeholder.
    """

    def rewrite(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: rewrite(value) for key, value in node.items()}
        if isinstance(node, str):
            return _RUNTIME_PATH.sub(lambda found: "." if found[1] == "cwd" else "${runner.output_dir:}", node)
        return list(map(rewrite, node)) if isinstance(node, list) else node

    return unresolved | rewrite(hashed_config(unresolved))


def check_interpolations(unresolved: dict[str, Any], overrides: list[str]) -> None:
    """Refuse interpolations that would make the run id unstable, and keys that seem to be mistakes."""
    if _follows_clock("run.root", dict(_walk_interpolations(unresolved, ""))):
        log.warning("run.root depends on the clock, so this run cannot resume: each start looks in another folder.")
    interpolations = dict(_walk_interpolations(hashed_config(unresolved), ""))
    for key, text in interpolations.items():
        for dots in _UNSTABLE.findall(text):
            if len(dots) in (0, 1 + key.count(".") + key.count("[")):  # The path starts at the config's root.
                raise UsageError(
                    f"{key}: {text} may differ from one start to the next, so a rerun would not find its run. "
                    "Only `name`, `tags`, `notes` and keys under `run` may depend on the clock, on `name` or on `run`. "
                    "Of Hydra's values, any key may use ${hydra:runtime.cwd}, runtime.output_dir and runtime.choices."
                )
    words = set(re.findall(r"[\w-]+", " ".join(text for _, text in _walk_interpolations(unresolved, ""))))
    check_own_keys(unresolved, words, {override_key(override).partition(".")[0] for override in overrides})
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
