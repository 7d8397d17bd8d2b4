"""The config nodes that stand for passed objects. Reading them needs neither the objects nor torch.

    model:
      _target_: runner.objects.registry.lookup
      _recursive_: false
      argument: model
      type: Net
      hash: 5c0f2d6e81a9b347
      weights: 9be1c40a77d2f6e3
      code: [{_target_: __main__.Net}]

So the run's id covers an object's content, and its code is fingerprinted like that of any other `_target_`.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from runner.overrides import shell_command

LOOKUP = "runner.objects.registry.lookup"
"""Run ids depend on this name."""

NOT_STORED = "was passed to runner.run as an object, and a run stores no objects"


def make_node(argument: str, value: Any, hashes: Mapping[str, str], code: Iterable[str]) -> dict[str, Any]:
    node = {"_target_": LOOKUP, "_recursive_": False, "argument": argument, "type": type(value).__name__}
    return {**node, **hashes, "code": [{"_target_": name} for name in sorted(code)]}


def passed_keys(values: Mapping[str, Any]) -> list[str]:
    """Of a config's values by dotted key, the nodes that are passed objects, such as `model` and `data.train`."""
    return [key.removesuffix("._target_") for key, value in values.items() if value == LOOKUP]


def without_bookkeeping(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values by dotted key, with only the type and the hashes of each passed object, which are what a reader needs."""
    hidden = {
        f"{key}.{part}" for key in passed_keys(values) for part in ("_target_", "_recursive_", "argument", "code")
    }
    return {key: value for key, value in values.items() if key not in hidden}


def seeding_advice(differing: Collection[str], values: Mapping[str, Any]) -> str | None:
    """For a new run that differs from an earlier one only in what an unseeded generator may have drawn."""
    drawn = {"model.weights" if key == "model" else f"{key}.hash" for key in passed_keys(values)}
    if not drawn.issuperset(differing):
        return None
    what = "The module has the same structure, but other first weights" if "model.weights" in differing else ""
    return (
        f"{what or 'The datasets are of the same kind, but have other content'}. If you meant to find that run, call "
        "torch.manual_seed(0) before you build the module or split the data, and seed any other generator."
    )


def rerun_command(overrides: Sequence[str], values: Mapping[str, Any]) -> str:
    """What starts a run with these overrides: a shell command, or a Python call if its config needs a script."""
    objects = dict.fromkeys(f", {values.get(f'{key}.argument')}=..." for key in passed_keys(values))
    has_flags = any(override.startswith("--") for override in overrides)  # `runner.run` takes none.
    if objects or (not has_flags and any(re.search(r"(^|')__main__\.", str(value)) for value in values.values())):
        return f"runner.run({list(overrides)!r}{''.join(objects)})"
    return shell_command(overrides)
