"""`run.loggers`, which the config group `logger` fills in, validated. It imports no heavy library."""

from dataclasses import asdict, dataclass
from typing import Any

from runner import imports, typed
from runner.errors import UsageError, suggest
from runner.loggers.redaction import without_credentials
from runner.rundir.identity import flatten
from runner.typed import Count

_Name = str | int | None


@dataclass(frozen=True)
class MLflowOptions:
    experiment: _Name = None


@dataclass(frozen=True)
class WandbOptions:
    project: _Name = None
    entity: _Name = None
    group: _Name = None


@dataclass(frozen=True)
class HistogramOptions:
    every: Count | None = None


_BUILT_IN: dict[str, Any] = {"mlflow": MLflowOptions, "wandb": WandbOptions, "histograms": HistogramOptions}


def parse_loggers(raw: Any) -> dict[str, dict[str, Any]]:
    """Each logger's options by its name. Those of a user's own have a `_target_`."""
    loggers = {}
    for name, node in typed.check(dict[str, dict[str, Any] | None], raw, "run.loggers").items():
        where = config_key(name)
        if node is None:
            continue
        if "_target_" in node:
            _check_own(node, where)
            loggers[name] = node
        elif name in _BUILT_IN:
            loggers[name] = asdict(typed.parse(_BUILT_IN[name], node, where))
        else:
            raise UsageError(f"{where}: there is no such logger, and it has no _target_. {suggest(name, _BUILT_IN)}")
    return loggers


def _check_own(node: dict[str, Any], where: str) -> None:
    if imports.check_dotted_name(node["_target_"], f"{where}._target_").startswith("__main__."):
        raise UsageError(f"{where}._target_: a logger runs in a process of its own, so move it into a module.")
    hidden = flatten(without_credentials(node))
    for key, value in flatten(node).items():
        if isinstance(value, str | list) and hidden[key] != value:
            raise UsageError(
                f"{where}.{key}: this looks like a credential, and the config is stored with the run. "
                "Have the logger read it from an environment variable."
            )


def config_key(name: str) -> str:
    """The key under which a command sets this logger's options."""
    return "logger" if name == "custom" else f"logger.{name}"


def is_histograms(name: str, options: dict[str, Any]) -> bool:
    """Any other logger is a tracker."""
    return name == "histograms" and "_target_" not in options
