"""Config values as Hydra's command-line overrides, for the commands that runner prints and composes."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

_KEYWORDS = ("null", "true", "false", "inf", "nan")


def as_override(key: str, value: Any) -> str:
    """The command-line override from which Hydra reads back this value."""
    return f"{key}={format_value(value)}"


def format_value(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, Mapping):
        # The grammar has no quoted keys, only escaped characters.
        keys = (
            re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", key) if isinstance(key, str) else format_value(key)
            for key in value
        )
        pairs = (f"{key}:{format_value(item)}" for key, item in zip(keys, value.values(), strict=True))
        return "{" + ",".join(pairs) + "}"
    text = str(value)
    if re.fullmatch(r"([A-Za-z_/]|\.+/)[\w./-]*", text, re.ASCII) and text.lower() not in _KEYWORDS:
        return text
    # Inside quotes, backslashes are special only before a quote, the closing one included.
    return (
        '"'
        + re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + (found[2] and '\\"'), escape_interpolation(text))
        + '"'
    )


def escape_interpolation(text: str) -> str:
    """Escape `${`, so that OmegaConf does not take it for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unescape_interpolation(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def override_key(override: str) -> str:
    """`a.b` from `a.b=1`, `++a.b=1` or `~a.b`."""
    return override.partition("=")[0].lstrip("+~").strip()


def persistent_overrides(overrides: Iterable[str]) -> list[str]:
    """The overrides that belong in a command to be run later: not those for one attempt, or for Hydra's launchers."""
    transient = ("run.pause_at", "run.max_time", "run.resume", "hydra.", "hydra/")
    return [override for override in overrides if not override_key(override).startswith(transient)]


def shell_command(arguments: Iterable[str]) -> str:
    """A `python -m runner` command that can be pasted into a shell."""
    return shlex.join(["python", "-m", "runner", *arguments])
