"""What `evaluate` and `predict` are to read: a FILE, or overrides of the user's dataset, as `data.test.split=dev`."""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from runner.data.schema import abbreviate
from runner.datasets.new_data import NewDataset, with_arguments
from runner.datasets.options import parse_data
from runner.errors import UsageError

_OVERRIDE = re.compile(r"\+*data(\.\w+)+=")


def new_data(arguments: list[str], description: dict[str, Any]) -> str | NewDataset | None:
    """`description` is the stored model's."""
    overrides = [argument for argument in arguments if _OVERRIDE.match(argument)]
    if not overrides and len(arguments) <= 1:
        return next(iter(arguments), None)
    if overrides != arguments:
        given, hint = abbreviate(arguments), "" if overrides else " Put a glob in quotes."
        raise UsageError(f"Give one FILE, or else overrides such as data.test.path=new.txt, not {given}.{hint}")
    values: dict[str, Any] = {}
    for line in overrides:
        try:
            override = OverridesParser.create().parse_override(line)
        except HydraException as error:
            raise UsageError(f"Hydra cannot read {line!r}. Put odd text in quotes: 'key=\"a (b)\"'.") from error
        key, value = override.key_or_group, override.value()
        if override.is_sweep_override():
            raise UsageError(f"{key}: give one value. Put text with a comma in quotes: 'key=\"a,b\"'.")
        if key == "data.test" and isinstance(value, dict):
            values |= value
        elif key.startswith("data.test."):
            values[key.removeprefix("data.test.")] = value
        else:
            raise UsageError(f"{key}: only the arguments of data.test can be set here, as in data.test.path=new.txt.")
    return with_arguments(parse_data(description["data"]), values)
