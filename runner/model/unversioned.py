"""Warning that a stored model uses a changed file or class which is no part of its run's version.

The run has recorded these for its dataset and callbacks too. Only those that the model really uses get a warning.
"""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.errors import list_first_few
from runner.hazards.open_watch import noting_opens
from runner.hazards.opened_files import hash_files
from runner.hazards.unnamed_code import find_unnamed_code
from runner.model.origin import Origin
from runner.rundir.version import changed_in_both
from runner.user_code.snapshot import CodeSnapshot

log = logging.getLogger(__name__)


class Unversioned:
    """`path` is the model's run or its export."""

    def __init__(self, path: Path, origin: Origin | None) -> None:
        self._path = path
        self._files, self._code = (origin.opened_files, origin.unnamed_code) if origin else ({}, {})
        self._warned_of: set[str] = set()

    @functools.cached_property
    def _changed_files(self) -> set[str]:
        return changed_in_both(self._files, hash_files([*self._files]))

    @contextlib.contextmanager
    def warning_of_changed_files(self) -> Iterator[None]:
        """Warn of the changed files that this block opens. If the block fails, that may be why."""
        changed = self._changed_files - self._warned_of
        with noting_opens(changed) if changed else contextlib.nullcontext(set[str]()) as opened:
            try:
                yield
            finally:
                self._warn("The files are not what %s was trained with: %s. Your code has read them.", opened)

    def warn_of_edited_classes(self, objects: Iterable[object]) -> None:
        now = find_unnamed_code(objects, CodeSnapshot()) if self._code else {}
        message = "The code is not what trained %s: %s. The run has no copy of it, as its config does not lead there."
        self._warn(message, changed_in_both(self._code, now))

    def _warn(self, message: str, names: set[str]) -> None:
        if new := sorted(names - self._warned_of):
            self._warned_of.update(new)
            log.warning(message, self._path, list_first_few([f"{name} has changed" for name in new]))
