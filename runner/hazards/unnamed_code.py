"""Code that a model is made of although the config does not lead to it, as when a script has filled a registry."""

import logging
from collections.abc import Iterable

from runner.user_code.import_hook import add_imported_modules
from runner.user_code.snapshot import CodeSnapshot

log = logging.getLogger(__name__)


def record_classes_of(objects: Iterable[object], code: CodeSnapshot) -> None:
    """Add the project's files that define these objects' classes to the code, so that an edit to them is noticed."""
    classes = {base for kind in set(map(type, objects)) for base in kind.__mro__}
    known = {file.module for file in (code.files | code.late_files).values()}
    modules = {str(kind.__module__) for kind in classes} - known - {"builtins", "__main__"}
    if others := sorted(name for name in modules if name.partition(".")[0] not in ("torch", "runner")):
        add_imported_modules(code, others)
    in_main = {kind.__qualname__.partition(".")[0] for kind in classes if kind.__module__ == "__main__"}
    if unseen := sorted(in_main - code.main_hashes.keys()):
        log.warning(
            "The config does not lead to %s in this script, so an edit there will not be noticed, and a rerun would "
            "print this run's score. Move that code into a module, or name it in a _target_.",
            ", ".join(unseen),
        )
