"""What `runner.run` and `runner.multirun` both do around their work."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig

from runner.cli.composing import Composer
from runner.cli.output import show_logs
from runner.cli.streams import outliving_the_terminal

_SWEEP_ADVICE = "To sweep over them, call runner.multirun."


@contextlib.contextmanager
def python_call(overrides: Sequence[str], **objects: Any) -> Iterator[Composer]:
    """Check the overrides and set up logging. The composer's configs hold those `objects` that are not None."""
    if isinstance(overrides, str):
        raise TypeError(f"overrides must be a list, such as {overrides.split()}.")
    if not logging.getLogger().handlers:
        show_logs()
    if not (passed := {argument: value for argument, value in objects.items() if value is not None}):
        with outliving_the_terminal(), _restoring_hydra_config():
            yield Composer(sweep_advice=_SWEEP_ADVICE)
        return
    from runner.cli.passed_objects import ObjectComposer  # This imports torch, which a finished run does not need.

    composer = ObjectComposer(passed, _SWEEP_ADVICE)
    with outliving_the_terminal(), _restoring_hydra_config(), composer.offering_objects():
        yield composer


@contextlib.contextmanager
def _restoring_hydra_config() -> Iterator[None]:
    """The caller may be a Hydra application itself, and a job sets the one `HydraConfig` that a process has."""
    before = HydraConfig.instance().cfg
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before
