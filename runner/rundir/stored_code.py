"""RUN/code/: a copy of the user's source files that a run imported. Only `running_stored_code` executes it."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from runner.errors import UsageError, explain_write_errors
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.user_code.importing import SourceFinder
from runner.user_code.source_file import SourceFile, read_if_there
from runner.user_code.syntax import hash_bytes


def store_code(directory: RunDirectory, sources: Mapping[str, bytes], recorded: Mapping[str, str]) -> None:
    """Bring the copy to the `recorded` hashes, as far as `sources` has those bytes. This also repairs it."""
    with explain_write_errors(directory.code):
        for label, source in sources.items():
            path = directory.code / label
            if hash_bytes(source) == recorded.get(label) and read_if_there(str(path)) != source:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(source)


def read_stored_code(directory: RunDirectory) -> dict[str, bytes | None]:
    """The run's source files by label. One that is missing, or is not what the run recorded, is None."""
    recorded = (Fingerprints.read(directory) or Fingerprints({}, {})).code
    labels = [label for label in recorded if label.endswith(".py") and not Path(label).is_absolute()]
    sources = {label: None if ".." in label else read_if_there(str(directory.code / label)) for label in labels}
    return {label: text if hash_bytes(text or b"") == recorded[label] else None for label, text in sources.items()}


@contextlib.contextmanager
def running_stored_code(directory: RunDirectory) -> Iterator[None]:
    """In this block, the run's modules come from its copy, even those that the process has already imported."""
    if Fingerprints.read(directory) is None:
        raise UsageError(f"--stored-code: {directory.fingerprints} is missing or damaged, so the code is not known.")
    sources = read_stored_code(directory)
    if lost := [label for label, source in sources.items() if source is None]:
        raise UsageError(
            f"--stored-code: {directory.code} has no intact copy of {', '.join(lost)}. "
            "To make one, restore the code that trained the run, and run its command again."
        )
    folder = directory.code.resolve()
    files = {label: SourceFile(label, str(folder / label), source, "", "") for label, source in sources.items()}
    finder = SourceFinder(files, cache_bytecode=False)  # Bytecode in a run could differ from the source beside it.
    names = {*finder.files, *finder.packages}
    displaced = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    try:
        with finder.installed():
            if "__main__" in names:  # Libraries count on this module being there at all times.
                importlib.import_module("__main__")
            yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(displaced)
