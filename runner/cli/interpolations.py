"""A config's `${...}` before they are resolved: keeping the run's id stable, and finding keys that nothing uses."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

from runner import output_dir
from runner.cli.expansion import check_references
from runner.config_nodes import walk_mappings
from runner.errors import UsageError, suggest
from runner.model.options import HYPERPARAMETERS
from runner.overrides import override_key
from runner.rundir.identity import flatten, hashed_config
from runner.schedule.curves import CURVES
from runner.schedule.options import VALUE_KEYS

log = logging.getLogger(__name__)

_RUNTIME_PATH = re.compile(r"(?<!\\)\$\{\s*hydra:\s*runtime\.(cwd|output_dir)\s*\}")
_UNSTABLE = re.compile(
    r"(?<!\\)\$\{\s*(?:oc\.select:\s*['\"]?)?(\.*)(?:now:|hydra\b(?!:\s*runtime\.choices\.)|(?:run|name|tags|notes)\b)"
)
_OUTPUT_DIR = "__runner_output_dir__"
"""It stands in for `output_dir.PLACEHOLDER` while OmegaConf resolves the config, which would resolve that too."""


def without_runtime_paths(unresolved: dict[str, Any]) -> dict[str, Any]:
    """A copy in which no key outside `name` and `run` gets an absolute path from Hydra's runtime.

    The working directory becomes ".", since runner never leaves it. The run's directory stays a placeholder.
    """

    def rewrite(text: str) -> str:
        return _RUNTIME_PATH.sub(lambda found: "." if found[1] == "cwd" else _OUTPUT_DIR, text)

    return {key: node if key in ("name", "run") else _rewrite_texts(node, rewrite) for key, node in unresolved.items()}


def with_placeholders(resolved: dict[str, Any]) -> dict[str, Any]:
    """The second half of `without_runtime_paths`, for after the config has been resolved."""
    return {
        key: _rewrite_texts(node, lambda text: text.replace(_OUTPUT_DIR, output_dir.PLACEHOLDER))
        for key, node in resolved.items()
    }


def _rewrite_texts(node: Any, rewrite: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: _rewrite_texts(value, rewrite) for key, value in node.items()}
    if isinstance(node, list):
        return [_rewrite_texts(item, rewrite) for item in node]
    return rewrite(node) if isinstance(node, str) else node


def check_interpolations(unresolved: dict[str, Any], overrides: list[str]) -> None:
    """Refuse interpolations that would make the run id unstable, and keys that seem to be mistakes."""
    check_references(unresolved)
    if _follows_clock("run.root", dict(_walk_interpolations(unresolved, ""))):
        log.warning("run.root depends on the clock, so this run cannot resume: each start looks in another folder.")
    interpolations = dict(_walk_interpolations(hashed_config(unresolved), ""))
    for key, text in interpolations.items():
        for dots in _UNSTABLE.findall(text):
            if len(dots) in (0, 1 + key.count(".") + key.count("[")):  # The path starts at the config's root.
                raise UsageError(
                    f"{key}: {text} may differ from one start to the next, so a rerun would not find its run. "
                    "Only `name`, `tags`, `notes` and keys under `run` may depend on the clock or on each other; a "
                    "callback can read them from run.config. "
                    "Of Hydra's values, any key may use ${hydra:runtime.cwd}, runtime.output_dir and runtime.choices."
                )
    _warn_of_scheduled_overrides(unresolved, overrides)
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


def _warn_of_scheduled_overrides(unresolved: dict[str, Any], overrides: list[str]) -> None:
    """A curve of plain numbers, as in a run's config.yaml, takes no notice of an override such as `optimizer.lr`."""
    schedules, optimizer = unresolved.get("scheduler"), unresolved.get("optimizer")
    if not isinstance(schedules, dict) or not isinstance(optimizer, dict):
        return
    given = {key: value for key, value in flatten(optimizer, "optimizer.").items() if isinstance(value, int | float)}
    given = {key: given[key] for key in map(override_key, overrides) if key in given}
    for name, node in schedules.items():
        if not isinstance(node, dict) or (target := str(node.get("target"))) not in given:
            continue
        values = [curve[key] for _, curve in walk_mappings(node, "") for key in VALUE_KEYS if key in curve]
        is_plain = str(node.get("type")) in CURVES and values and not referenced_words({name: values})
        if is_plain and given[target] not in values and "optimizer" not in referenced_words(node):
            log.warning(
                "%s: scheduler.%s sets it from values of its own, so the one given here is never used. "
                "Change those, such as scheduler.%s.%sinitial_value.",
                *(target, name, name, "curves.0." if "curves" in node else ""),
            )


def referenced_words(unresolved: dict[str, Any]) -> set[str]:
    """The first word of each dotted path in the interpolations, and so the top-level keys that they refer to."""
    texts = " ".join(text for _, text in _walk_interpolations(unresolved, ""))
    if re.search(r"\$\{[\s.]*\$\{", texts):  # Another key's value names the key, which could be any.
        return {*re.findall(r"[\w-]+", texts), *map(str, unresolved)}
    return set(re.findall(r"([\w-]+)(?:\.[\w-]+)*", texts))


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
