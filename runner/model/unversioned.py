"""Warning that a stored model uses a changed file or class which is no part of its run's version.

The run has recorded these for its dataset and callbacks too. Only those that the model really uses get a warning.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from runner.errors import list_first_few
from runner.hazards.open_watch import OpenWatch
from runner.hazards.unnamed_code import edited_code_of
from runner.model.origin import Origin
from runner.rundir.version import changed_in_both
from runner.user_code.snapshot import CodeSnapshot

log = logging.getLogger(__name__)


class Unversioned:
    """`path` is the model's run or its export. Each name gets one warning, however often the model is used."""

    def __init__(self, path: Path, origin: Origin | None) -> None:
        self._path, self._origin = path, origin
        self._warned_of: set[str] = set()
        self._new_data: set[str] = set()

    def exempt_new_data(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """Never warn of these files. The user has named them as new data, which may well have replaced the run's."""
        self._new_data.update(os.path.abspath(path) for path in paths)

    @property
    def has_changes(self) -> bool:
        return bool(self._warned_of)

    @contextlib.contextmanager
    def warning_of_changed_files(self, code: Callable[[], CodeSnapshot]) -> Iterator[None]:
        """Warn of those that the `code` reads in this block, or has kept from its import. They may explain an error."""
        if not self._origin or not self._origin.opened_files:
            yield
            return
        watch = OpenWatch(code(), only=self._origin.opened_files)
        try:
            with watch.watching():
                yield
        finally:
            changed = changed_in_both(self._origin.opened_files, watch.hashes())
            changed = {path for path in changed if os.path.abspath(path) not in self._new_data}
            advice = "Undo the change. A module that has read the file at its import must then be imported again."
            self._warn(f"What your code has read is not what %s was trained with: %s. {advice}", changed)

    def warn_of_edited_classes(self, objects: Iterable[object]) -> None:
        message = "The code is not what trained %s: %s. The run has no copy of it, as its config does not lead there."
        self._warn(message, edited_code_of(objects, self._origin.unnamed_code if self._origin else {}))

    def _warn(self, message: str, names: set[str]) -> None:
        if new := sorted(names - self._warned_of):
            self._warned_of.update(new)
            log.warning(message, self._path, list_first_few([f"{name} has changed" for name in new]))
