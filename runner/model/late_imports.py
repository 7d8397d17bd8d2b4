"""The project's modules that a loaded model has yet to import, and that may then not be what trained it."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from runner.errors import list_first_few
from runner.user_code.snapshot import CodeReader
from runner.user_code.source_file import SourceFile, read_if_there

log = logging.getLogger(__name__)


@dataclass
class LateImports:
    """Each is looked at once, after the first use of the model by which it has been imported."""

    unchanged: dict[str, SourceFile] = field(default_factory=dict)
    """By module, the files that were as in training when the model was loaded."""
    not_stored: dict[str, str] = field(default_factory=dict)
    """By module, the labels of the files that the run's stored code may import from the project."""

    def await_unchanged(self, files: Mapping[str, SourceFile], trained: Mapping[str, str]) -> None:
        same = (file for label, file in files.items() if trained.get(label) in (file.syntax_hash, file.byte_hash))
        self.unchanged = {file.module: file for file in same if file.module not in sys.modules}

    def warn_of_imported(self, model: Path) -> bool:
        """Returns whether it has warned."""
        imported = [self.unchanged.pop(name) for name in sorted(self.unchanged.keys() & sys.modules.keys())]
        if edited := [file.label for file in imported if _was_edited(file)]:
            log.warning(
                "The code is not what trained %s: %s was edited after the model was loaded, and before its import.",
                *(model, list_first_few(edited)),
            )
        if new := [self.not_stored.pop(name) for name in sorted(self.not_stored.keys() & sys.modules.keys())]:
            log.warning(
                "The stored code of %s imports %s from the project, since the run has no copy. "
                "If the run was trained without that, move it away.",
                *(model, list_first_few(new)),
            )
        return bool(edited or new)


def _was_edited(file: SourceFile) -> bool:
    if read_if_there(file.path) == file.source:
        return False
    imported = CodeReader().read(file.module, file.path)
    return imported is not None and imported.syntax_hash != file.syntax_hash
