"""The project's modules that a loaded model has yet to import, and that may then not be what trained it."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from runner.errors import list_first_few
from runner.user_code.source_file import SourceFile, SourceLoader, read_if_there
from runner.user_code.syntax import read_syntax

log = logging.getLogger(__name__)

T = TypeVar("T")

_imported_by_models: dict[str, tuple[object, bytes | None]] = {}
"""By module, its spec and its source as a loaded model imported it. Other loaded models then use that module too."""


@dataclass
class LateImports:
    """Each is warned of at most once."""

    unchanged: dict[str, SourceFile] = field(default_factory=dict)
    """By module, the files that were as in training when the model was loaded."""
    not_stored: dict[str, str] = field(default_factory=dict)
    """By module, the labels of the files that the run's stored code may import from the project."""

    def await_unchanged(self, files: Mapping[str, SourceFile], trained: Mapping[str, str]) -> None:
        same = (file for label, file in files.items() if trained.get(label) in (file.syntax_hash, file.byte_hash))
        self.unchanged = {file.module: file for file in same}

    def forget_imported(self) -> None:
        """Call this before the model runs. Of a module that the caller has imported, the version cannot be told."""
        for name in list(self.unchanged):
            if name in sys.modules and not _was_imported_by_a_model(name):
                self.unchanged.pop(name, None)

    def warn_of_imported(self, model: Path) -> bool:
        """Call this after the model has run. Returns whether it has warned."""
        if edited := [file.label for file in _take_imported(self.unchanged) if _was_edited(file)]:
            log.warning(
                "The code is not what trained %s: %s was edited after the model was loaded, and before its import.",
                *(model, list_first_few(edited)),
            )
        if new := _take_imported(self.not_stored):
            log.warning(
                "The stored code of %s can import %s from the project, since the run has no copy. "
                "If that changes the model, move it away.",
                *(model, list_first_few(new)),
            )
        return bool(edited or new)


def _take_imported(by_module: dict[str, T]) -> list[T]:
    """Remove the entries of the modules that are imported, and return them. Another thread may be doing so too."""
    taken = (by_module.pop(name, None) for name in sorted(by_module) if name in sys.modules)
    return [value for value in taken if value is not None]


def _spec(module: str) -> object:
    """Each import or reload gives a module another."""
    return getattr(sys.modules.get(module), "__spec__", None)


def _was_imported_by_a_model(module: str) -> bool:
    return module in _imported_by_models and _imported_by_models[module][0] is _spec(module)


def _was_edited(file: SourceFile) -> bool:
    """Whether the module that was imported has other code than `file`."""
    if not _was_imported_by_a_model(file.module):
        # Inside a run, a module gets the source that the run has recorded, whatever the disk holds.
        loader = getattr(sys.modules.get(file.module), "__loader__", None)
        imported = loader.source if isinstance(loader, SourceLoader) else read_if_there(file.path)
        _imported_by_models[file.module] = _spec(file.module), imported
    _, source = _imported_by_models[file.module]
    return bool(source and file.source and source != file.source and read_syntax(source).hash != file.syntax_hash)
