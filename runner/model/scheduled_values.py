"""What a run's schedules had set beside its weights, and which of that a stored model can be given."""

import contextlib
import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from runner import typed
from runner.errors import UsageError
from runner.model.export_metadata import SCHEDULED_KEY, read_metadata
from runner.rundir.directory import RunDirectory
from runner.schedule.options import targets_in
from runner.state.raw_safetensors import MALFORMED

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScheduledValues:
    targets: dict[str, float | None] = field(default_factory=dict)
    """Each target in the model, the loss or the task, with its value if the run has recorded that."""
    setters: list[str] = field(default_factory=list)
    """The user's own setters. They may set anything, and a stored model does not call them."""

    def __bool__(self) -> bool:
        return bool(self.targets or self.setters)

    @classmethod
    def of_run(cls, run: RunDirectory) -> Self:
        """What the run's config schedules, as yet without values."""
        targets = targets_in(next(run.config_copies(), {}))
        named = [target for target in targets if isinstance(target, str) and not target.startswith("optimizer.")]
        setters = [str(target.get("_target_")) for target in targets if isinstance(target, Mapping)]
        return cls(dict.fromkeys(named), setters)

    @classmethod
    def of_export(cls, path: Path) -> Self:
        with contextlib.suppress(OSError, *MALFORMED):
            stored = read_metadata(path, SCHEDULED_KEY)
            return typed.parse(cls, {key: stored[key] for key in ("targets", "setters")}, "")
        return cls()

    @property
    def sets_model(self) -> bool:
        return any(target.startswith("model.") for target in self.targets)

    def with_values(self, recorded: Any, run: RunDirectory) -> Self:
        """`recorded` is what the run's result or checkpoint holds for the weights in question."""
        values = typed.check(dict[str, float | None] | None, recorded, f"{run.result}: scheduled") or {}
        return replace(self, targets=self.targets | values)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def apply(self, module: nn.Module, path: Path) -> None:
        """Set the module's attributes, and warn of any that cannot be set."""
        for setter in self.setters:
            log.warning("A schedule of %s called %s. A stored model lacks whatever that has set.", path, setter)
        for target, value in self.targets.items():
            if target.startswith("model.") and (problem := _set_attribute(module, target, value)):
                log.warning("%s was trained under a schedule of %s, which is not set here: %s", path, target, problem)


def _set_attribute(module: nn.Module, target: str, value: float | None) -> str | None:
    """Returns why the attribute could not be set, if it could not."""
    from runner.custom_schedules.attributes import ScheduledAttributes

    if ".__" in target:  # An export is not trusted, and such a path could lead out of the model.
        return "its path goes through a special attribute."
    try:
        attributes = ScheduledAttributes(module, {target: target})
    except UsageError as error:
        return str(error).removeprefix(f"{target}: ")
    if value is not None:
        attributes.load_state_dict({target: value})
    elif attributes.slots:
        return "the run has no record of its value."
    return None
